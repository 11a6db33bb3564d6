"""Sorting runs for a verdict.

A *contest* holds the runs that differ only in family, powers, seed and tuning. Within it, an
*entry* holds the seeds of one objective with one tuning.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import PurePath
from typing import TypeVar

from pdlm.config import Config, find, settings
from pdlm.losses import Family
from pdlm.study import points
from pdlm.study.fair import TUNING, Yardstick
from pdlm.study.report.runs import Run
from pdlm.study.statistics import Estimate, estimate

_Item = TypeVar("_Item")

_OF_ENTRY = ("loss.divergence", "loss.power", "loss.second_power", *TUNING)
IN_CONTEST = (*_OF_ENTRY, "seed")  # the fields that vary within a contest


@dataclasses.dataclass
class Entry:
    """The runs that differ only in their seed."""

    runs: list[Run]

    @property
    def config(self) -> Config:
        return self.runs[0].as_trained

    @property
    def objective(self) -> str:
        loss = self.config.loss
        return points.objective_label(loss.divergence, loss.power, loss.second_power)

    @property
    def is_kl(self) -> bool:
        return Family.named(self.config.loss.divergence).is_kl

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished" and run.valid]

    def value(self, field: str) -> points.Value:
        return find(self.config, field).value

    def losses(self, yardstick: Yardstick, split: str = "valid") -> dict[int, float]:
        """Returns each finished run's loss, by its seed."""
        return {run.config.seed: yardstick.loss(getattr(run, split)) for run in self.finished}

    def differences(self, other: "Entry", yardstick: Yardstick, split: str) -> list[float]:
        """Returns its loss minus that of `other`, on each seed that both have."""
        theirs = other.losses(yardstick, split)
        ours = self.losses(yardstick, split)
        return [ours[seed] - theirs[seed] for seed in ours if seed in theirs]

    def minus(self, other: "Entry", yardstick: Yardstick, split: str = "valid") -> Estimate:
        """Returns the mean difference from `other`, on the seeds that both have."""
        return estimate(self.differences(other, yardstick, split))

    def label(self, fields: Sequence[str]) -> str:
        """Returns its objective, and its values of these fields."""
        tuning = ", ".join(f"{name.partition('.')[2]}={self.value(name):g}" for name in fields)
        return f"{self.objective} ({tuning})" if tuning else self.objective


@dataclasses.dataclass
class Contest:
    """Kl and its challengers, with all else equal. Each run has finished or diverged."""

    title: str  # the fields that tell it from the other contests
    entries: list[Entry]

    def __post_init__(self) -> None:
        finished = [run for entry in self.entries for run in entry.finished]
        config = self.entries[0].config
        self.untrained_unk = any(run.untrained_unk for run in finished)
        self.untempered = Yardstick.untempered(config, self.untrained_unk)
        self.fair = fair_figure(config, finished)
        # The choices are made on validation, so only the test split is free of their luck.
        self.split = "test" if all(run.test for run in finished) else "valid"
        self.baselines = [entry for entry in self.entries if entry.is_kl]
        self.challengers = [entry for entry in self.entries if not entry.is_kl]
        self.tuned = tuned_fields(self.entries)

    def label(self, entry: Entry) -> str:
        """Returns an entry's objective, and its values of the fields that were tuned."""
        return entry.label(self.tuned)

    def of_objective(self, objective: str) -> list[Entry]:
        """Returns an objective's entries: one for each tuning that it tried."""
        return [entry for entry in self.entries if entry.objective == objective]


def fair_figure(config: Config, runs: Sequence[Run]) -> Yardstick:
    """Returns the figure by which these runs are compared."""
    results = [result for run in runs for result in (run.valid, run.test) if result]
    return Yardstick.fair(config, results, any(run.untrained_unk for run in runs))


def tuned_fields(entries: Sequence[Entry]) -> list[str]:
    """Returns the fields of tuning that vary among the entries."""
    return [name for name in TUNING if len({_planned(x.runs[0], name) for x in entries}) > 1]


def contests(runs: Iterable[Run]) -> list[Contest]:
    """Sorts the runs that have ended into contests."""
    ended = [
        run for run in runs if run.status == "diverged" or (run.status == "finished" and run.valid)
    ]
    alike = by_shared_config(ended, lambda run: run.config, IN_CONTEST)
    return [Contest(title, entries_of(members)) for title, members in alike]


def entries_of(runs: Iterable[Run]) -> list[Entry]:
    """Sorts the runs of one contest into entries."""
    entries: dict[tuple[points.Value, ...], Entry] = {}
    for run in runs:
        key = tuple(_planned(run, name) for name in _OF_ENTRY)
        entries.setdefault(key, Entry([])).runs.append(run)
    return list(entries.values())


def _planned(run: Run, field: str) -> points.Value:
    return find(run.config, field).value


def best(entries: Sequence[Entry], yardstick: Yardstick) -> Entry | None:
    """Returns the entry that is best on validation, on the seeds that all of them have.

    Of one objective's entries, only those with the most seeds count: the rest only tried a rate.
    """
    entries = [entry for entry in entries if entry.finished and yardstick.can_judge(entry.config)]
    most: dict[str, int] = {}
    for entry in entries:
        most[entry.objective] = max(most.get(entry.objective, 0), len(entry.finished))
    losses = [(x, x.losses(yardstick)) for x in entries if len(x.finished) == most[x.objective]]
    if not losses:
        return None
    shared = set.intersection(*(set(by_seed) for _, by_seed in losses))
    means = [estimate(by_seed[seed] for seed in shared or by_seed).mean for _, by_seed in losses]
    return losses[means.index(min(means))][0]


def by_shared_config(
    items: Iterable[_Item], config_of: Callable[[_Item], Config], ignored: Collection[str]
) -> list[tuple[str, list[_Item]]]:
    """Gathers the items whose configs differ only in the `ignored` fields.

    Returns:
        For each set of such items, a title and the items. The title gives the fields that tell
        the set from the others.
    """
    fields: dict[str, points.Fields] = {}
    members: dict[str, list[_Item]] = {}
    for item in items:
        shared = {x.name: x.value for x in settings(config_of(item)) if x.name not in ignored}
        key = repr(shared)
        fields.setdefault(key, shared)
        members.setdefault(key, []).append(item)
    return list(zip(_titles(list(fields.values())), members.values(), strict=True))


def _titles(configs: list[points.Fields]) -> list[str]:
    """Returns, for each config, its values of the fields that vary among the configs."""
    varied = dict.fromkeys(
        name for config in configs for name in config if config[name] != configs[0][name]
    )
    sources = {config["data.source"] for config in configs}
    can_shorten_sources = len({PurePath(source).name for source in sources}) == len(sources)

    def field_text(config: points.Fields, name: str) -> str:
        value = config[name]
        if name == "data.source" and can_shorten_sources:
            value = PurePath(value).name
        return f"{name}={value}"

    return [", ".join(field_text(config, name) for name in varied) for config in configs]
