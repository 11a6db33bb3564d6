"""The built-in kinds of model, and what can be done with a config of any kind."""

import os
from typing import Any

from pdlm import registry
from pdlm.config import Config
from pdlm.encoders import ENCODER_KINDS
from pdlm.errors import UserError
from pdlm.language import LOG_BILINEAR, LSTM, LanguageKind
from pdlm.training import Kind, Results, corpus_for, resolved
from pdlm.vectors import VECTOR_KINDS

for _kind in (LSTM, LOG_BILINEAR, *VECTOR_KINDS, *ENCODER_KINDS):
    registry.register(_kind)


def prepare(config: Config | str) -> dict[str, Any]:
    """Fetches and encodes a config's corpus into the cache, for machines without a network.

    A tagger's published encoder is fetched too.

    Returns:
        The corpus's `checksum` and `vocabulary` size, its `tokens` and `unknown` tokens
        by split, and the `folder` that holds it.
    """
    corpus = corpus_for(resolved(config))
    return corpus.summary() | {"folder": str(corpus.folder)}


def train(config: Config, workdir: str | os.PathLike[str]) -> Results:
    """Trains a model of any kind, as its own command would."""
    return Kind.of(config).train(config, workdir)


def has_perplexity(config: Config) -> bool:
    """Returns whether a run's results are perplexities."""
    return isinstance(Kind.of(config), LanguageKind)


def require_perplexity(config: Config, needer: str) -> None:
    """Refuses a kind without perplexities. `needer`, such as "A search", starts the message."""
    if has_perplexity(config):
        return
    kind = Kind.of(config)
    then = "" if kind.figure else f", then `pdlm {kind.commands.read}` of its folder"
    raise UserError(
        f"{needer} needs validation perplexities, and model.kind={kind.name} has none. "
        f"Compare such runs with `pdlm sweep --grid`{then}."
    )
