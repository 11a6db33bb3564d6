"""Sorting runs into what may be compared.

A *setting* holds the runs that differ only in objective, seed and tuning. Within it, a *group*
holds the runs of one objective.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pdlm import losses, registry
from pdlm.losses import KL, Estimator, Family
from pdlm.study import points, scores
from pdlm.study.fair import Yardstick
from pdlm.study.report import contests
from pdlm.study.report.contests import Entry
from pdlm.study.report.runs import Run
from pdlm.study.scores import Result
from pdlm.study.statistics import Estimate, estimate

Measure = Callable[[Result], float]  # picks a figure from a result

IN_SETTING = ("loss.estimator", *contests.IN_CONTEST)  # the fields that vary within a setting


class Variant(NamedTuple):
    """A family at one second power, so that only its power is left to vary."""

    family: str
    second_power: float = 0.0

    @property
    def label(self) -> str:
        if Family.named(self.family).has_second_power:
            return f"{self.family}, second power {self.second_power:g}"
        return self.family


class Objective(NamedTuple):
    estimator: str
    family: str
    power: float
    second_power: float = 0.0

    @classmethod
    def of(cls, run: Run) -> "Objective":
        loss = run.config.loss
        has_second_power = Family.named(loss.divergence).has_second_power
        second_power = loss.second_power if has_second_power else 0.0
        return cls(loss.estimator, loss.divergence, loss.power, second_power)

    @property
    def label(self) -> str:
        """The family and its powers, such as "gamma 1.5"."""
        return points.objective_label(self.family, self.power, self.second_power)

    @property
    def variant(self) -> Variant:
        return Variant(self.family, self.second_power)

    @property
    def is_kl(self) -> bool:
        return Family.named(self.family).is_kl

    @property
    def samples(self) -> bool:
        """Whether the estimator draws noise samples."""
        return Estimator.named(self.estimator).samples


@dataclasses.dataclass
class Group:
    """The runs of one objective in one setting."""

    objective: Objective
    entries: list[Entry]  # one for each tuning
    chosen: Entry  # the best of them on validation
    counted: list[Run]  # its runs whose results are averaged

    @property
    def runs(self) -> list[Run]:
        """All runs at the best tuning."""
        return self.chosen.runs

    def by_seed(self, measure: Measure, split: str = "valid") -> dict[int, float]:
        """Returns each counted run's figure, by its seed."""
        results = {run.config.seed: getattr(run, split) for run in self.counted}
        return {seed: measure(result) for seed, result in results.items() if result}

    def over_seeds(self, measure: Measure, split: str = "valid") -> Estimate:
        """Returns the mean of a figure over the counted runs."""
        return estimate(self.by_seed(measure, split).values())

    def minus(self, other: "Group", measure: Measure, split: str = "valid") -> Estimate:
        """Returns the mean difference from `other`, on the seeds that both have."""
        ours, theirs = self.by_seed(measure, split), other.by_seed(measure, split)
        return estimate(ours[seed] - theirs[seed] for seed in ours if seed in theirs)


@dataclasses.dataclass
class Setting:
    """Runs that differ only in objective, seed and tuning."""

    title: str  # the fields that tell it from the other settings
    groups: dict[Objective, Group]
    provisional: bool  # No run has finished, so each counts with its best result so far.
    fair: Yardstick  # picks each group's tuning, and the best group

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups.values() for entry in group.entries]

    @property
    def runs(self) -> list[Run]:
        """All runs, at every tuning."""
        return [run for entry in self.entries for run in entry.runs]

    @property
    def tuned(self) -> list[str]:
        """The fields of tuning that vary, other than the learning rate."""
        return [name for name in contests.tuned_fields(self.entries) if name != points.RATE]

    @property
    def example(self) -> Run:
        """A run that stands for what all share. It has results if any run has."""
        return next((run for run in self.runs if run.valid), self.runs[0])

    @property
    def splits(self) -> list[str]:
        """The splits that have been scored."""
        return ["valid", "test"] if any(run.test for run in self.runs) else ["valid"]

    @property
    def buckets(self) -> list[int]:
        """The indices of the buckets that have validation tokens."""
        return scores.filled_buckets(self.example.valid) if self.example.valid else []

    @property
    def estimators(self) -> list[str]:
        return list(dict.fromkeys(objective.estimator for objective in self.groups))

    @property
    def has_powers(self) -> bool:
        """Whether any objective is not kl."""
        return not all(objective.is_kl for objective in self.groups)

    @property
    def best(self) -> Group | None:
        """The group that is best on validation, by the fair figure."""
        judged = [
            group
            for group in self.groups.values()
            if group.counted and self.fair.can_judge(group.chosen.config)
        ]
        return min(judged, key=lambda group: group.over_seeds(self.fair.loss).mean, default=None)

    def groups_of(self, estimator: str) -> list[Group]:
        """Returns the groups of an estimator."""
        return [group for group in self.groups.values() if group.objective.estimator == estimator]

    def with_results(self, estimator: str) -> list[Group]:
        """Returns the groups of an estimator that have results."""
        return [group for group in self.groups_of(estimator) if group.counted]

    def challengers(self, estimator: str) -> list[Group]:
        """Returns the groups of an estimator other than kl."""
        return [group for group in self.groups_of(estimator) if not group.objective.is_kl]

    def baselines(self, estimator: str) -> list[Group]:
        """Returns an estimator's kl group, with results or without, if there is one."""
        return [group for group in self.groups_of(estimator) if group.objective.is_kl]

    def powers(self, estimator: str) -> list[float]:
        """Returns the powers of an estimator's challengers."""
        return [group.objective.power for group in self.challengers(estimator)]

    def kl(self, estimator: str) -> Group | None:
        """Returns an estimator's kl group, if it has results."""
        return next((group for group in self.baselines(estimator) if group.counted), None)


def variants(groups: Iterable[Group]) -> list[Variant]:
    """Returns the variants other than kl among the groups, or else just kl."""
    present = {group.objective.variant for group in groups if not group.objective.is_kl}
    order = registry.names(Family.field)
    return sorted(present, key=lambda x: (order.index(x.family), x)) or [Variant(KL.name)]


def settings(runs: Iterable[Run]) -> list[Setting]:
    """Sorts runs into settings."""
    alike = contests.by_shared_config(runs, lambda run: run.config, IN_SETTING)
    return [_setting(title, members) for title, members in alike]


def _setting(title: str, runs: list[Run]) -> Setting:
    provisional = not any(run.status == "finished" for run in runs)
    statuses = ("started", "pruned") if provisional else ("finished",)

    def counted(runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if run.status in statuses and run.valid]

    fair = contests.fair_figure(runs[0].config, counted(runs))
    by_objective: dict[Objective, list[Run]] = {}
    for run in sorted(runs, key=_table_order):
        by_objective.setdefault(Objective.of(run), []).append(run)
    groups = {}
    for objective, own in by_objective.items():
        entries = contests.entries_of(own)
        chosen = contests.best(entries, fair) or max(entries, key=_validations)
        groups[objective] = Group(objective, entries, chosen, counted(chosen.runs))
    return Setting(title, groups, provisional, fair)


def _validations(entry: Entry) -> int:
    return sum(len(run.rows) for run in entry.runs)


def _table_order(run: Run) -> tuple[float, ...]:
    objective = Objective.of(run)
    return (
        losses.ESTIMATORS.index(objective.estimator),
        registry.names(Family.field).index(objective.family),
        objective.second_power,
        objective.power,
        run.config.optimizer.learning_rate,
        run.config.seed,
    )


def rate_scores(entries: Sequence[Entry], fair: Yardstick) -> dict[float, float]:
    """Returns the mean validation figure of entries that differ in their rate, on shared seeds.

    Rates without a seed in common cannot be compared. So only those count that have ended on the
    seed which most rates have ended on.
    """
    ended = {entry.value(points.RATE): _ended_by_seed(entry, fair) for entry in entries}
    rates_per_seed = collections.Counter(seed for by_seed in ended.values() for seed in by_seed)
    if not rates_per_seed:
        return {}
    commonest = max(sorted(rates_per_seed), key=lambda seed: rates_per_seed[seed])
    comparable = {rate: by_seed for rate, by_seed in ended.items() if commonest in by_seed}
    shared_seeds = set.intersection(*map(set, comparable.values()))
    return {
        rate: estimate(by_seed[seed] for seed in shared_seeds).mean
        for rate, by_seed in comparable.items()
    }


def _ended_by_seed(entry: Entry, fair: Yardstick) -> dict[int, float]:
    """Returns the validation figure of each run that has ended. It is infinite if diverged."""
    by_seed = {}
    for run in entry.runs:
        if run.status == "finished" and run.valid:
            by_seed[run.config.seed] = fair.value(run.valid)
        elif run.status in ("finished", "diverged"):
            by_seed[run.config.seed] = math.inf
    return by_seed
