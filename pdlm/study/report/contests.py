"""Sorting runs for a verdict.

A *contest* holds the runs that differ only in family, power, seed and tuning. Within it, an *entry*
holds the seeds of one objective with one tuning.
"""

import dataclasses
from collections.abc import Iterable, Sequence

from pdlm.config import Config, find
from pdlm.losses import Family
from pdlm.objective import family_label
from pdlm.study import points
from pdlm.study.fair import TUNING, Yardstick
from pdlm.study.report.groups import by_shared_config
from pdlm.study.report.runs import Run
from pdlm.study.statistics import Estimate, estimate

_FREE: dict[str, points.Value] = {
    **{name: find(Config(), name).default for name in TUNING},
    "loss.divergence": "kl",
    "loss.power": 1,
    "seed": 0,
}


@dataclasses.dataclass
class Entry:
    """The runs that differ only in their seed, and that have finished or diverged."""

    runs: list[Run]

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def objective(self) -> str:
        return family_label(self.config.loss.divergence, self.config.loss.power)

    @property
    def is_kl(self) -> bool:
        return Family.named(self.config.loss.divergence).is_kl

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    def value(self, field: str) -> points.Value:
        return find(self.config, field).value

    def losses(self, yardstick: Yardstick, split: str = "valid") -> dict[int, float]:
        """Returns each finished run's loss, by its seed."""
        return {run.config.seed: yardstick.loss(getattr(run, split)) for run in self.finished}

    def minus(self, other: "Entry", yardstick: Yardstick, split: str = "valid") -> Estimate:
        """Returns the mean difference from `other`, on the seeds that both have."""
        ours, theirs = self.losses(yardstick, split), other.losses(yardstick, split)
        return estimate(ours[seed] - theirs[seed] for seed in ours if seed in theirs)


@dataclasses.dataclass
class Contest:
    """Kl and its challengers, with all else equal."""

    title: str  # the fields that tell it from the other contests
    entries: list[Entry]

    def __post_init__(self) -> None:
        finished = [run for entry in self.entries for run in entry.finished]
        config = self.entries[0].config
        self.monitored = Yardstick.monitored(config)
        self.fair = Yardstick.fair(config, [run.valid for run in finished if run.valid])
        # The choices are made on validation, so only the test split is free of their luck.
        self.split = "test" if all(run.test for run in finished) else "valid"
        self.baselines = [entry for entry in self.entries if entry.is_kl]
        self.challengers = [entry for entry in self.entries if not entry.is_kl]
        self.tuned = [name for name in TUNING if len({x.value(name) for x in self.entries}) > 1]

    def label(self, entry: Entry) -> str:
        """Returns an entry's objective, and its values of the fields that were tuned."""
        tuning = ", ".join(f"{name.partition('.')[2]}={entry.value(name):g}" for name in self.tuned)
        return f"{entry.objective} ({tuning})" if tuning else entry.objective


def contests(runs: Iterable[Run]) -> list[Contest]:
    """Sorts the runs that have ended into contests."""
    ended = [
        run for run in runs if run.status == "diverged" or (run.status == "finished" and run.valid)
    ]
    found = []
    for title, members in by_shared_config(ended, lambda run: run.config, _FREE):
        by_entry: dict[tuple[points.Value, ...], list[Run]] = {}
        for run in members:
            key = tuple(find(run.config, name).value for name in _FREE if name != "seed")
            by_entry.setdefault(key, []).append(run)
        found.append(Contest(title, [Entry(seeds) for seeds in by_entry.values()]))
    return found


def best(entries: Sequence[Entry], yardstick: Yardstick) -> Entry | None:
    """Returns the entry that is best on validation, on the seeds that all of them have.

    Of one objective's entries, only those with the most seeds count: the rest only tried a rate.
    """
    entries = [entry for entry in entries if entry.finished]
    most: dict[str, int] = {}
    for entry in entries:
        most[entry.objective] = max(most.get(entry.objective, 0), len(entry.finished))
    losses = [(x, x.losses(yardstick)) for x in entries if len(x.finished) == most[x.objective]]
    if not losses:
        return None
    shared = set.intersection(*(set(by_seed) for _, by_seed in losses))
    means = [estimate(by_seed[seed] for seed in shared or by_seed).mean for _, by_seed in losses]
    return losses[means.index(min(means))][0]
