"""Where one run stands, read from its small files. No checkpoint and no corpus is opened."""

import dataclasses
import math
from typing import NamedTuple, Self

from pdlm import kinds
from pdlm.config import Config
from pdlm.runs import MetricsRow, Record, RunFolder, reading
from pdlm.study import scores
from pdlm.study.plan import JsonObject
from pdlm.study.points import Fields
from pdlm.training import Kind, monitored, monitored_key

UNFINISHED = ("running", "stopped", "pending")  # the statuses of runs that have steps to take


class Pace(NamedTuple):
    """How fast a run went in its last launch."""

    seconds_per_step: float  # validation included
    steps_per_epoch: float
    together: int  # the number of runs that shared each step

    @classmethod
    def of(cls, progress: JsonObject) -> Self | None:
        """Returns the pace in a `progress.json`, unless that is damaged."""
        values = [progress.get(name) for name in cls._fields]
        if all(isinstance(x, int | float) and 0 < x < math.inf for x in values):
            return cls._make(values)
        return None

    @classmethod
    def of_row(cls, row: MetricsRow, record: Record) -> Self | None:
        """Returns a language model's pace from its last row, since pdlm 0.1 left no other word."""
        config, speed = record.config, row.get("tokens_per_second")
        ends_epoch = config.eval.every is None and row["step"] != config.max_steps
        if not (kinds.has_perplexity(config) and ends_epoch and speed and row["epoch"]):
            return None
        steps = row["step"] / row["epoch"]
        return cls(record.corpus["tokens"]["train"] / speed / max(steps, 1), steps, together=1)

    def last_step(self, config: Config) -> int:
        """Returns the step at which a run with this many steps an epoch reaches its limits."""
        steps = round(config.epochs * self.steps_per_epoch)
        return min(steps, config.max_steps or steps)


class Best(NamedTuple):
    """A run's best validation so far."""

    figure: str  # its key in a result
    value: float
    step: int
    loss: float  # the value on a scale where less is better


@dataclasses.dataclass
class Standing:
    """One run of a folder, started or not."""

    name: str
    config: Config  # with the limits that it is to reach
    status: str
    fields: Fields = dataclasses.field(default_factory=dict)  # that a study's point changes
    error: str | None = None
    process: str | None = None  # the one that trains it
    corpus: str | None = None  # its checksum
    step: int = 0
    pace: Pace | None = None
    best: Best | None = None
    seconds_left: float | None = None

    def read(self, folder: RunFolder, record: Record) -> None:
        """Fills in the step, the pace and the best figure."""
        progress = folder.find_progress()
        self.pace = Pace.of(progress) if progress else None
        if rows := folder.metrics():
            with reading(folder.path / "metrics.jsonl"):
                self.step = int(rows[-1]["step"])
                self.best = _best(self.config, [scores.validation(row) for row in rows])
                self.pace = self.pace or Pace.of_row(rows[-1], record)
        if self.status == "finished" and (results := folder.find_results(["valid"])):
            with reading(folder.path / "results.json"):
                self.best = _best(self.config, [results["valid"]])
        # A run that is not running has lost the steps since its checkpoint.
        self.step = max([self.step, *folder.checkpoints.steps()])
        if self.status == "running" and progress:
            self.step = max(self.step, progress["step"])

    @property
    def last_step(self) -> int | None:
        """The step at which it ends, if that is known."""
        if self.status == "finished":
            return self.step
        return max(self.pace.last_step(self.config), self.step) if self.pace else None


def _best(config: Config, results: list[scores.Result]) -> Best | None:
    if Kind.of(config).figure is None:
        return None
    best = min(results, key=lambda result: monitored(config, dict(result)))
    key, loss = monitored_key(config), monitored(config, dict(best))
    return Best(key, best[key], int(best["step"]), loss) if math.isfinite(loss) else None
