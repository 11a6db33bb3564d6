"""What a search minimises."""

import dataclasses
import math
from collections.abc import Sequence

from pdlm import kinds
from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.study import scores, temperature
from pdlm.study.fair import Yardstick
from pdlm.study.scores import Result
from pdlm.study.search.options import Options
from pdlm.study.statistics import Estimate


@dataclasses.dataclass(frozen=True)
class Target:
    """A figure of the whole validation text, or one bucket's raw cross-entropy."""

    config: Config
    yardstick: Yardstick  # gives the overall loss
    bucket: int | None
    cap: float  # how far the overall cross-entropy may exceed kl's

    @classmethod
    def of(cls, config: Config, options: Options, tokens: Sequence[int]) -> "Target":
        """Returns the target for these options. `tokens` counts each bucket's validation tokens."""
        fair = Yardstick.fair(config)
        bucket = options.bucket
        if bucket is None:
            return cls(config, fair, None, math.inf)
        if not kinds.has_perplexity(config):
            raise UserError(
                f"bucket={bucket} is for language models, not for model.kind={config.model.kind}. "
                "Drop --bucket."
            )
        filled = [index for index, count in enumerate(tokens) if count]
        index = filled[-1] if bucket == -1 and filled else bucket
        if index not in filled:
            raise UserError(
                f"bucket={bucket} has no validation tokens. Use one of "
                f"{', '.join(map(str, filled))}, or -1 for the rarest; eval.buckets sets them."
            )
        # Calibration would undo the very shift towards a bucket that is being sought.
        return cls(config, fair._replace(key=scores.RAW), index, options.cap)

    def after(self, first: Result, untrained_unk: bool) -> "Target":
        """Returns the target for runs like the first trial, which had this result."""
        if self.bucket is None:
            yardstick = Yardstick.fair(self.config, [first], untrained_unk)
        else:
            yardstick = self.yardstick._replace(known_only=untrained_unk)
        return dataclasses.replace(self, yardstick=yardstick)

    def so_far(self) -> "Target":
        """Returns the target for runs that have not ended, and so have no temperature."""
        if not self.yardstick.is_tempered:
            return self
        untempered = Yardstick.untempered(self.config, self.yardstick.known_only)
        return dataclasses.replace(self, yardstick=untempered)

    @property
    def name(self) -> str:
        """What the target is called in messages and tables."""
        if self.bucket is not None:
            return f"cross-entropy on bucket {self.bucket}"
        return self.yardstick.name

    def overall(self, result: Result) -> float:
        """Returns the loss of all tokens, which the cap limits."""
        return self.yardstick.loss(result)

    def value(self, result: Result) -> float:
        """Returns the loss that is minimised."""
        return self.overall(result) if self.bucket is None else scores.bucket(result, self.bucket)

    def shown(self, result: Result) -> float:
        """Returns the value as users see it: the figure itself, or a bucket's cross-entropy."""
        return self.yardstick.value(result) if self.bucket is None else self.value(result)

    def along(self, curve: temperature.Curve) -> temperature.Curve:
        """Returns a curve whose perplexities are of the words that the cap counts."""
        return [{**result, scores.RAW: self.yardstick.value(result)} for result in curve]

    def amount(self, difference: Estimate) -> str:
        """Returns a difference of values as text, with its interval."""
        if self.bucket is None:
            return self.yardstick.amount(difference)
        in_nats = self.yardstick.figure._replace(describe_change="{:+.3f} nats".format)
        return self.yardstick._replace(figure=in_nats).amount(difference)
