"""Sorting runs into what may be compared. The verdict, the tables and the figures all read this.

- A `Setting` holds the runs that differ only in estimator, family, powers, tuning and seed.
- A `Contest` holds a setting's runs of one estimator: kl and its challengers.
- A `Group` holds a contest's runs of one objective at one tuning, which differ only in seed.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from pdlm import losses, registry
from pdlm.config import Config, all_fields, find
from pdlm.losses import KL, Estimator, Family
from pdlm.objective import objective_label
from pdlm.study import points, scores
from pdlm.study.report.runs import Run
from pdlm.study.scores import PERPLEXITY, TERMS, TUNING, Metric, Result, metric_name
from pdlm.study.statistics import Estimate, estimate

Measure = Callable[[Result], float]  # picks a figure from a result
_Item = TypeVar("_Item")

# The fields that vary within a contest, and within a setting.
IN_CONTEST = ("loss.divergence", "loss.power", "loss.second_power", *TUNING, "seed")
IN_SETTING = ("loss.estimator", *IN_CONTEST)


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
    """An estimator, and a family at its powers."""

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
        return objective_label(self.family, self.power, self.second_power)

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


@dataclasses.dataclass(eq=False)
class Group:
    """The seeds of one objective at one tuning."""

    objective: Objective
    runs: list[Run]
    counted: list[Run]  # those whose results are averaged

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.counted if run.status == "finished"]

    @property
    def diverged(self) -> list[Run]:
        return [run for run in self.runs if run.status == "diverged"]

    @property
    def config(self) -> Config:
        return (self.finished or self.runs)[0].as_trained

    @functools.cached_property
    def start(self) -> "StartingModel | None":
        """The model that its finished runs began with, if they are fine-tunings."""
        starts = [run.start for run in self.finished if run.start]
        return StartingModel(self.objective, starts, starts) if starts else None

    def value(self, field: str) -> points.Value:
        return find(self.config, field).value

    @property
    def terms(self) -> tuple[str, ...]:
        """The fields of the terms that it adds to its objective."""
        return tuple(name for name in TERMS if self.value(name))

    def label(self, fields: Sequence[str] = ()) -> str:
        """Returns its objective, its values of these fields, and any terms that it adds."""
        names = [*(name for name in fields if name not in TERMS), *self.terms]
        tuning = ", ".join(f"{name.partition('.')[2]}={self.value(name):g}" for name in names)
        return f"{self.objective.label} ({tuning})" if tuning else self.objective.label

    def by_seed(self, measure: Measure, split: str = "valid") -> dict[int, float]:
        """Returns each counted run's figure, by its seed."""
        results = {run.config.seed: getattr(run, split) for run in self.counted}
        return {seed: measure(result) for seed, result in results.items() if result}

    def over_seeds(self, measure: Measure, split: str = "valid") -> Estimate:
        """Returns the mean of a figure over the counted runs."""
        return estimate(self.by_seed(measure, split).values())

    def differences(self, other: "Group", measure: Measure, split: str = "valid") -> list[float]:
        """Returns its figure minus that of `other`, on each seed that both have."""
        ours = self.by_seed(measure, split)
        theirs = other.by_seed(measure, split)
        return [ours[seed] - theirs[seed] for seed in ours if seed in theirs]

    def minus(self, other: "Group", measure: Measure, split: str = "valid") -> Estimate:
        """Returns the mean of those differences."""
        return estimate(self.differences(other, measure, split))


class StartingModel(Group):
    """A group's runs before they were trained. It has each seed, so that the two can be paired."""

    def label(self, fields: Sequence[str] = ()) -> str:
        return "starting model"

    def over_seeds(self, measure: Measure, split: str = "valid") -> Estimate:
        """Returns its one figure, without a spread."""
        return estimate([super().over_seeds(measure, split).mean])


@dataclasses.dataclass
class Contest:
    """Kl and its challengers, with one estimator and all else equal."""

    estimator: str
    groups: list[Group]  # every objective at every tuning
    chosen: list[Group]  # every objective at its best tuning

    @property
    def with_results(self) -> list[Group]:
        """The chosen groups that have results."""
        return [group for group in self.chosen if group.counted]

    @property
    def challengers(self) -> list[Group]:
        """The chosen groups other than kl's."""
        return [group for group in self.chosen if not group.objective.is_kl]

    @property
    def kl(self) -> Group | None:
        """Kl's chosen group, if it has results."""
        return next((group for group in self.with_results if group.objective.is_kl), None)


@dataclasses.dataclass(eq=False)
class Setting:
    """Runs that differ only in estimator, family, powers, tuning and seed."""

    title: str  # the fields that tell it from the other settings
    contests: list[Contest]
    provisional: bool  # No run has finished, so each counts with its best result so far.
    metric: Metric  # picks each objective's tuning, and the best objective
    asked: str | None  # the name of the verdict's metric, unless it is the runs' default

    @property
    def groups(self) -> list[Group]:
        """Every objective at every tuning."""
        return [group for contest in self.contests for group in contest.groups]

    @property
    def chosen(self) -> list[Group]:
        """Every objective at its best tuning."""
        return [group for contest in self.contests for group in contest.chosen]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def tuned(self) -> list[str]:
        """The fields of tuning that vary, other than the learning rate."""
        return [name for name in tuned_fields(self.groups) if name != points.RATE]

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
    def best(self) -> Group | None:
        """The chosen group that is best on validation."""
        metric = self.metric
        judged = [
            group for group in self.chosen if group.counted and metric.can_judge(group.config)
        ]
        return min(judged, key=lambda group: group.over_seeds(metric.loss).mean, default=None)


def settings(runs: Iterable[Run], asked: str | None = None) -> list[Setting]:
    """Sorts runs into settings, which come in the order of their first runs.

    `asked` names the metric by which their tunings are chosen, if not the default one.
    """
    by_title = by_shared_fields(runs, lambda run: run.config, IN_SETTING)
    return [
        _setting(title, sorted(members, key=_table_order), asked) for title, members in by_title
    ]


def _setting(title: str, runs: list[Run], asked: str | None) -> Setting:
    provisional = not any(run.status == "finished" for run in runs)
    statuses = ("started", "pruned") if provisional else ("finished",)

    def counted(runs: list[Run]) -> list[Run]:
        return [run for run in runs if run.status in statuses and run.valid]

    def choose_tuning(groups: list[Group]) -> Group:
        furthest = max(groups, key=lambda group: sum(len(run.rows) for run in group.runs))
        return best(groups, metric) or furthest

    metric = fair_metric(runs[0].config, counted(runs), asked)
    if provisional and not all(metric.is_in(run.valid or {}) for run in counted(runs)):
        # A validation during training has only some of the final figures.
        metric = fair_metric(runs[0].config, counted(runs), PERPLEXITY)
    by_tuning = split_by(runs, lambda run: (Objective.of(run), _tuning(run)))
    groups = [Group(Objective.of(seeds[0]), seeds, counted(seeds)) for seeds in by_tuning]
    contests = []
    for own in split_by(groups, lambda group: group.objective.estimator):
        chosen = [choose_tuning(tunings) for tunings in by_objective(own)]
        contests.append(Contest(own[0].objective.estimator, own, chosen))
    return Setting(title, contests, provisional, metric, asked)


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


def _tuning(run: Run) -> tuple[points.Value, ...]:
    return tuple(find(run.config, name).value for name in TUNING)


def tuned_fields(groups: Iterable[Group]) -> list[str]:
    """Returns the fields of tuning that vary among the groups."""
    tunings = [_tuning(group.runs[0]) for group in groups]
    return [name for i, name in enumerate(TUNING) if len({tuning[i] for tuning in tunings}) > 1]


def fair_metric(config: Config, runs: Sequence[Run], asked: str | None) -> Metric:
    """Returns the metric by which these runs are compared."""
    results = [result for run in runs for result in (run.valid, run.test) if result]
    untrained_unk = any(run.untrained_unk for run in runs)
    return Metric.fair(config, results, untrained_unk, metric_name(config, asked))


def best(groups: Iterable[Group], metric: Metric) -> Group | None:
    """Returns the finished group that is best on validation, on the seeds that all of them have.

    Of one objective's groups, only those with the most seeds count: the rest only tried a rate.
    """
    judged = [group for group in groups if group.finished and metric.can_judge(group.config)]
    most_seeds: dict[Objective, int] = {}
    for group in judged:
        most_seeds[group.objective] = max(most_seeds.get(group.objective, 0), len(group.finished))
    candidates = [group for group in judged if len(group.finished) == most_seeds[group.objective]]
    if not candidates:
        return None
    shared = set.intersection(*(set(group.by_seed(metric.loss)) for group in candidates))

    def mean_loss(group: Group) -> float:
        by_seed = group.by_seed(metric.loss)
        return estimate(by_seed[seed] for seed in shared or by_seed).mean

    return min(candidates, key=mean_loss)


def variants(groups: Iterable[Group]) -> list[Variant]:
    """Returns the variants other than kl among the groups, or else just kl."""
    present = {group.objective.variant for group in groups if not group.objective.is_kl}
    order = registry.names(Family.field)
    return sorted(present, key=lambda x: (order.index(x.family), x)) or [Variant(KL.name)]


def by_objective(groups: Iterable[Group]) -> list[list[Group]]:
    """Returns each objective's groups: one for each tuning that it tried."""
    return split_by(groups, lambda group: group.objective)


def by_terms(groups: Iterable[Group]) -> list[list[Group]]:
    """Returns each objective's groups, with those that add smoothing or an anchor set apart."""
    return [
        tunings
        for own in by_objective(groups)
        for tunings in split_by(own, lambda group: group.terms)
    ]


def split_by(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Returns the items that share each key, in the order of their first items."""
    parts: dict[Hashable, list[_Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def by_shared_fields(
    items: Iterable[_Item], config_of: Callable[[_Item], Config], ignored: Collection[str]
) -> list[tuple[str, list[_Item]]]:
    """Returns the items whose configs differ only in the `ignored` fields, with their title."""
    parts = split_by(items, lambda item: repr(_fields(config_of(item), ignored)))
    return list(zip(titles([config_of(part[0]) for part in parts], ignored), parts, strict=True))


def titles(among: Sequence[Config], ignored: Collection[str]) -> list[str]:
    """Returns, for each config, its values of the fields that tell it from the others."""
    values = [_fields(config, ignored) for config in among]
    varied = dict.fromkeys(
        name for fields in values for name in fields if fields[name] != values[0][name]
    )
    sources = {config.data.source for config in among}
    if len({PurePath(source).name for source in sources}) == len(sources):
        for fields in values:
            fields["data.source"] = PurePath(fields["data.source"]).name
    return [", ".join(f"{name}={fields[name]}" for name in varied) for fields in values]


def _fields(config: Config, ignored: Collection[str]) -> dict[str, points.Value]:
    return {field.name: field.value for field in all_fields(config) if field.name not in ignored}
