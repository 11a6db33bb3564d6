"""What a search minimises."""

import dataclasses
import math
from collections.abc import Sequence

from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.study import scores
from pdlm.study.scores import Result
from pdlm.training import monitored_key


@dataclasses.dataclass(frozen=True)
class Target:
    """The monitored perplexity, or one bucket's raw cross-entropy. Both are compared in nats."""

    kind: str  # the key of the perplexity that gives the overall cross-entropy
    bucket: int | None
    cap: float  # how far the overall cross-entropy may exceed kl's

    @classmethod
    def of(cls, config: Config, bucket: int | None, cap: float, tokens: Sequence[int]) -> "Target":
        """Returns the target for these options. `tokens` counts each bucket's validation tokens."""
        if bucket is None:
            return cls(monitored_key(config), None, math.inf)
        filled = [index for index, count in enumerate(tokens) if count]
        index = filled[-1] if bucket == -1 and filled else bucket
        if index not in filled:
            raise UserError(
                f"bucket={bucket} has no validation tokens. Use one of "
                f"{', '.join(map(str, filled))}, or -1 for the rarest; eval.buckets sets them."
            )
        # Calibration would undo the very shift towards a bucket that is being sought.
        return cls(scores.RAW, index, cap)

    @property
    def name(self) -> str:
        """What the target is called in messages and tables."""
        if self.bucket is not None:
            return f"cross-entropy on bucket {self.bucket}"
        return "raw perplexity" if self.kind == scores.RAW else "calibrated perplexity"

    def overall(self, result: Result) -> float:
        """Returns the cross-entropy of all tokens, which the cap limits."""
        return scores.overall(result, self.kind)

    def value(self, result: Result) -> float:
        """Returns the cross-entropy that is minimised."""
        return self.overall(result) if self.bucket is None else scores.bucket(result, self.bucket)

    def shown(self, result: Result) -> float:
        """Returns the value as users see it: a perplexity, or a bucket's cross-entropy."""
        return scores.perplexity(result, self.kind) if self.bucket is None else self.value(result)
