"""The options of a search, and their checks."""

import dataclasses
import json
import numbers
import sys
from collections.abc import Sequence

from pdlm import limits, registry
from pdlm.config import NOT_NEGATIVE, POSITIVE, Rule, require
from pdlm.errors import UserError, did_you_mean
from pdlm.losses import Family, allows_power, power_rule

FAMILIES = ("alpha", "beta", "gamma")
_MAY_GROW = ("budget", "seeds")
_LARGEST_SEED = 2**32 - 1
_MOST_SEEDS = limits.GRID_POINTS // 2  # Each takes two runs.
_BUDGET = Rule(lambda x: 2 <= x <= sys.float_info.max, "finite, and 2 runs or more")


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `search`, which its folder keeps."""

    budget: float = 10
    families: Sequence[str] = FAMILIES
    powers: Sequence[float] = (0.5, 2.0)
    bucket: int | None = None
    cap: float = 0.02
    seeds: int = 5
    round_size: int = 1  # trials that are chosen at once: `together` at the first launch

    def check(self, first_seed: int, stored: "Options | None") -> None:
        """Refuses options that are not valid.

        Args:
            first_seed: The seed of the trials. The fresh seeds count on from it.
            stored: The folder's options. Its `seeds` pass, since they cannot be lowered.
        """
        require("budget", self.budget, _BUDGET)
        require("cap", self.cap, NOT_NEGATIVE)
        most = min(_LARGEST_SEED - first_seed, _MOST_SEEDS)

        def is_allowed(seeds: object) -> bool:
            return isinstance(seeds, numbers.Integral) and 2 <= int(seeds) <= most

        if stored is None or self.seeds != stored.seeds:
            require("seeds", self.seeds, Rule(is_allowed, f"a whole number from 2 to {most:,}"))
        is_range = len(self.powers) == 2 and self.powers[0] < self.powers[1]
        if not is_range or not all(map(POSITIVE.holds, self.powers)):
            raise UserError(
                f"powers={','.join(map(str, self.powers))} is not valid: give the lowest and the "
                "highest, above 0, such as 0.5,2."
            )
        for name in self.families or [""]:  # An empty list is refused as an empty name is.
            self._check_family(name)

    def check_extends(self, stored: "Options", where: str) -> None:
        """Refuses options that would replace the trials and the verdict of a stored search."""
        # A round trip through JSON makes a tuple equal to the stored list.
        new = json.loads(json.dumps(dataclasses.asdict(self)))
        old = json.loads(json.dumps(dataclasses.asdict(stored)))
        changes = [
            f"{name}={new[name]} (was {old[name]})"
            for name in new
            if (new[name] < old[name] if name in _MAY_GROW else new[name] != old[name])
        ]
        if changes:
            raise UserError(
                f"The search in {where} was started with other options: {', '.join(changes)}. "
                "Choose a new --workdir; only budget and seeds may grow."
            )

    def _check_family(self, name: str) -> None:
        registered = map(Family.named, registry.names(Family.field))
        searchable = {family.name: family for family in registered if family.has_power}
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
