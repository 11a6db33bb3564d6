"""What a search minimises."""

import dataclasses
import math
from collections.abc import Sequence

from pdlm import kinds
from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.study import scores
from pdlm.study.fair import Yardstick
from pdlm.study.scores import Result
from pdlm.study.search.options import Options
from pdlm.study.statistics import Estimate


@dataclasses.dataclass(frozen=True)
class Target:
    """A figure of the whole validation text, or one bucket's raw cross-entropy."""

    at_pause: Yardstick  # gives the overall loss during training
    at_end: Yardstick  # gives that of a finished run
    bucket: int | None
    cap: float  # how far the overall cross-entropy may exceed kl's

    @classmethod
    def of(cls, config: Config, options: Options, tokens: Sequence[int]) -> "Target":
        """Returns the target for these options. `tokens` counts each bucket's validation tokens."""
        monitored, bucket = Yardstick.monitored(config), options.bucket
        if bucket is None:
            return cls(
                monitored, Yardstick.fair(config) if options.tunes else monitored, None, math.inf
            )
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
        raw = monitored._replace(key=scores.RAW)
        return cls(raw, raw, index, options.cap)

    @property
    def name(self) -> str:
        """What the target is called in messages and tables."""
        if self.bucket is not None:
            return f"cross-entropy on bucket {self.bucket}"
        return self.at_end.name

    def overall(self, result: Result) -> float:
        """Returns the loss of all tokens, which the cap limits."""
        return self._yardstick(result).loss(result)

    def value(self, result: Result) -> float:
        """Returns the loss that is minimised."""
        return self.overall(result) if self.bucket is None else scores.bucket(result, self.bucket)

    def shown(self, result: Result) -> float:
        """Returns the value as users see it: the figure itself, or a bucket's cross-entropy."""
        return self._yardstick(result).value(result) if self.bucket is None else self.value(result)

    def amount(self, difference: Estimate) -> str:
        """Returns a difference of values as text, with its interval."""
        if self.bucket is None:
            return self.at_end.amount(difference)
        in_nats = self.at_end.figure._replace(describe_change="{:+.3f} nats".format)
        return self.at_end._replace(figure=in_nats).amount(difference)

    def _yardstick(self, result: Result) -> Yardstick:
        return self.at_end if self.at_end.key in result else self.at_pause
