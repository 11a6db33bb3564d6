"""Sorting runs into what may be compared: settings, and in each the seeds of each objective."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from pdlm import losses
from pdlm.config import Config, find
from pdlm.losses import KL, Estimator, Family
from pdlm.objective import family_label
from pdlm.study import points, scores
from pdlm.study.report.runs import Run
from pdlm.study.scores import Result
from pdlm.study.statistics import Estimate, estimate
from pdlm.training import monitored_key

Measure = Callable[[Result], float]
_Item = TypeVar("_Item")

ANY_OBJECTIVE = dict(zip(points.OBJECTIVE, ("exact", "kl", 1), strict=True))
ANY_OBJECTIVE |= {"seed": 0, points.RATE: 1}
_ENDED = ("finished", "diverged")


class Objective(NamedTuple):
    estimator: str
    family: str
    power: float

    @property
    def label(self) -> str:
        return family_label(self.family, self.power)

    @property
    def is_kl(self) -> bool:
        return Family.named(self.family).is_kl

    @property
    def samples(self) -> bool:
        return Estimator.named(self.estimator).samples


@dataclasses.dataclass
class Group:
    """One objective in one setting."""

    objective: Objective
    by_rate: dict[float, list[Run]]
    rate: float  # the best on validation
    counted: list[Run]  # the runs at that rate whose results are averaged

    @property
    def runs(self) -> list[Run]:
        return self.by_rate[self.rate]

    def over_seeds(self, measure: Measure, split: str = "valid") -> Estimate:
        return estimate(self.by_seed(measure, split).values())

    def by_seed(self, measure: Measure, split: str = "valid") -> dict[int, float]:
        results = {run.config.seed: getattr(run, split) for run in self.counted}
        return {seed: measure(result) for seed, result in results.items() if result}

    def minus(self, other: "Group", measure: Measure, split: str = "valid") -> Estimate:
        """The differences from `other`, on the seeds that both have."""
        ours, theirs = self.by_seed(measure, split), other.by_seed(measure, split)
        return estimate(ours[seed] - theirs[seed] for seed in ours if seed in theirs)


@dataclasses.dataclass
class Setting:
    """Runs that differ only in objective, seed and learning rate."""

    title: str  # what tells it from the others
    groups: dict[Objective, Group]
    provisional: bool  # no run has finished, so each counts with its best so far

    @property
    def runs(self) -> list[Run]:
        return [run for g in self.groups.values() for runs in g.by_rate.values() for run in runs]

    @property
    def example(self) -> Run:
        """A run with results, if there is one."""
        return next((run for run in self.runs if run.valid), self.runs[0])

    @property
    def buckets(self) -> list[int]:
        """Those that have validation tokens."""
        return scores.filled(self.example.valid) if self.example.valid else []

    @property
    def estimators(self) -> list[str]:
        return list(dict.fromkeys(objective.estimator for objective in self.groups))

    @property
    def has_powers(self) -> bool:
        return not all(objective.is_kl for objective in self.groups)

    @property
    def best(self) -> Group | None:
        """The objective with the lowest mean of the monitored perplexity."""
        monitored = partial(scores.perplexity, kind=monitored_key(self.example.config))
        counted = [group for group in self.groups.values() if group.counted]
        return min(counted, key=lambda group: group.over_seeds(monitored).mean, default=None)

    def of(self, estimator: str, family: str | None = None) -> list[Group]:
        return [
            group
            for (its_estimator, its_family, _), group in self.groups.items()
            if its_estimator == estimator and family in (None, its_family)
        ]

    def challengers(self, estimator: str) -> list[Group]:
        """Returns the groups of that estimator other than kl."""
        return [group for group in self.of(estimator) if not group.objective.is_kl]

    def baselines(self, estimator: str) -> list[Group]:
        """Returns that estimator's kl group, with results or without, if there is one."""
        return [group for group in self.of(estimator) if group.objective.is_kl]

    def powers(self, estimator: str) -> list[float]:
        return [group.objective.power for group in self.challengers(estimator)]

    def kl(self, estimator: str) -> Group | None:
        """The baseline for that estimator, if it has results."""
        return next((group for group in self.baselines(estimator) if group.counted), None)


def families(groups: Iterable[Group]) -> list[str]:
    """Returns the families other than kl among the groups, or else just kl."""
    present = {group.objective.family for group in groups if not group.objective.is_kl}
    return sorted(present, key=losses.DIVERGENCES.index) or [KL.name]


def settings(runs: Iterable[Run]) -> list[Setting]:
    alike = sharing(runs, lambda run: run.config, ANY_OBJECTIVE)
    return [_setting(title, own) for title, own in alike]


def sharing(
    items: Iterable[_Item], config_of: Callable[[_Item], Config], ignored: points.Fields
) -> list[tuple[str, list[_Item]]]:
    """Items whose configs differ only in `ignored`, under the fields that tell them from others."""
    found: dict[str, tuple[Config, list[_Item]]] = {}
    for item in items:
        shared = points.changed(config_of(item), ignored)
        found.setdefault(repr(shared), (shared, []))[1].append(item)
    configs = [config for config, _ in found.values()]
    varied = {name: None for config in configs for name in points.differences(configs[0], config)}
    return [(", ".join(_named(c, varied, configs)), own) for c, own in found.values()]


def _named(config: Config, names: Iterable[str], configs: list[Config]) -> Iterator[str]:
    sources = {other.data.source for other in configs}
    short = len({PurePath(source).name for source in sources}) == len(sources)
    for name in names:
        value = find(config, name).value
        yield f"{name}={PurePath(value).name if name == 'data.source' and short else value}"


def _setting(title: str, runs: list[Run]) -> Setting:
    provisional = not any(run.status == "finished" for run in runs)
    counts = ("started", "pruned") if provisional else ("finished",)
    sorted_runs: dict[Objective, dict[float, list[Run]]] = {}
    for run in sorted(runs, key=_order):
        loss, rate = run.config.loss, run.config.optimizer.learning_rate
        objective = Objective(loss.estimator, loss.divergence, loss.power)
        sorted_runs.setdefault(objective, {}).setdefault(rate, []).append(run)
    groups = {}
    for objective, by_rate in sorted_runs.items():
        rate = _best_rate(by_rate)
        counted = [run for run in by_rate[rate] if run.status in counts and run.valid]
        groups[objective] = Group(objective, by_rate, rate, counted)
    return Setting(title, groups, provisional)


def _order(run: Run) -> tuple[float, ...]:
    loss = run.config.loss
    family, estimator = (
        losses.DIVERGENCES.index(loss.divergence),
        losses.ESTIMATORS.index(loss.estimator),
    )
    return estimator, family, loss.power, run.config.optimizer.learning_rate, run.config.seed


def rate_scores(by_rate: dict[float, list[Run]]) -> dict[float, float]:
    """The mean monitored perplexity of each rate that has results, on the seeds that all have."""
    ended = {
        rate: {run.config.seed: _monitored(run) for run in runs if run.status in _ENDED}
        for rate, runs in by_rate.items()
    }
    # Two rates that have no seed in common cannot be compared.
    first = max(
        sorted({s for own in ended.values() for s in own}),
        key=partial(_rates_with, ended),
        default=0,
    )
    ended = {rate: by_seed for rate, by_seed in ended.items() if first in by_seed}
    shared = set.intersection(*map(set, ended.values())) if ended else set()
    return {
        rate: estimate(by_seed[seed] for seed in shared).mean for rate, by_seed in ended.items()
    }


def _rates_with(ended: dict[float, dict[int, float]], seed: int) -> int:
    return sum(seed in by_seed for by_seed in ended.values())


def _monitored(run: Run) -> float:
    if run.status != "finished" or not run.valid:
        return math.inf
    return scores.perplexity(run.valid, monitored_key(run.config))


def _best_rate(by_rate: dict[float, list[Run]]) -> float:
    if means := rate_scores(by_rate):
        return min(means, key=means.__getitem__)
    return max(by_rate, key=lambda rate: sum(len(run.rows) for run in by_rate[rate]))
