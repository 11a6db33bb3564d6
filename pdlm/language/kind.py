"""The class of the kinds that are causal language models."""

import dataclasses
import math
from collections.abc import Callable

from pdlm.config import Config
from pdlm.models import CausalModel
from pdlm.training import Commands, Figure, Kind


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageKind(Kind):
    """A kind that has perplexities, and that `pdlm.load` opens."""

    commands = Commands("a language model", "train", "evaluate", "quick or lbl")
    figure = Figure("perplexity", math.log, can_calibrate=True)

    model: Callable[[Config], CausalModel]
