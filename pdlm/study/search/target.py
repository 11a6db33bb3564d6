"""What a search minimises, and within which limits."""

import dataclasses
import math
from collections.abc import Sequence

from pdlm import registry
from pdlm.config import NOT_NEGATIVE, POSITIVE, Config, Rule, require
from pdlm.errors import UserError, did_you_mean
from pdlm.losses import Family, allows_power, power_rule
from pdlm.study import scores
from pdlm.study.scores import Result
from pdlm.training import monitored_key

FAMILIES = ("alpha", "beta", "gamma")


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `search`, which a folder keeps."""

    budget: float = 10
    families: Sequence[str] = FAMILIES
    powers: Sequence[float] = (0.5, 2.0)
    bucket: int | None = None
    cap: float = 0.02
    seeds: int = 5

    def check(self, config: Config) -> None:
        require("budget", self.budget, Rule(lambda x: 2 <= x < math.inf, "2 runs or more"))
        require("cap", self.cap, NOT_NEGATIVE)
        most = 2**32 - 1 - config.seed
        require("seeds", self.seeds, Rule(lambda x: 2 <= x <= most, f"from 2 to {most}"))
        is_range = len(self.powers) == 2 and self.powers[0] < self.powers[1]
        if not is_range or not all(map(POSITIVE.holds, self.powers)):
            raise UserError(
                f"powers={','.join(map(str, self.powers))} is not valid: give the lowest and the "
                "highest, above 0, such as 0.5,2."
            )
        for name in self.families or [""]:
            self._check_family(name)

    def _check_family(self, name: str) -> None:
        every = map(Family.named, registry.names(Family.field))
        searchable = {family.name: family for family in every if family.has_power}
        if name not in searchable:
            raise UserError(
                f"families={name!r} is no family with a power. {did_you_mean(name, searchable)} "
                "If a plug-in registers it, add --plugin=FILE."
            )
        if not all(allows_power(searchable[name], power) for power in self.powers):
            raise UserError(
                f"powers={','.join(map(str, self.powers))} is not valid for {name}, whose power "
                f"must be {power_rule(searchable[name])}. Give a narrower --powers."
            )


@dataclasses.dataclass(frozen=True)
class Target:
    """The monitored perplexity, or one bucket's raw cross-entropy. Both are in nats here."""

    kind: str
    bucket: int | None
    cap: float  # how far the overall cross-entropy may exceed kl's

    @classmethod
    def of(cls, config: Config, bucket: int | None, cap: float, tokens: Sequence[int]) -> "Target":
        """`tokens` are the validation tokens in each bucket."""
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

    def overall(self, result: Result) -> float:
        return scores.overall(result, self.kind)

    def value(self, result: Result) -> float:
        return self.overall(result) if self.bucket is None else scores.bucket(result, self.bucket)

    def shown(self, result: Result) -> float:
        """`value` in the unit of `name`."""
        return scores.perplexity(result, self.kind) if self.bucket is None else self.value(result)

    @property
    def name(self) -> str:
        if self.bucket is not None:
            return f"cross-entropy on bucket {self.bucket}"
        return "raw perplexity" if self.kind == scores.RAW else "calibrated perplexity"
