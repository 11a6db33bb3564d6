"""Where one run stands, read from its small files. No checkpoint and no corpus is opened."""

import dataclasses
import math
from typing import NamedTuple, Self

from pdlm.config import Config
from pdlm.runs import Record, RunFolder, reading
from pdlm.study import scores
from pdlm.study.fair import Yardstick, has_untrained_unk
from pdlm.study.plan import JsonObject
from pdlm.study.points import Fields
from pdlm.training import Kind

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
    corpus: str | None = None  # runs that share it have figures that compare
    step: int = 0
    pace: Pace | None = None
    best: Best | None = None
    can_rank: bool = True  # whether its best figure says how good it is beside other runs
    seconds_left: float | None = None

    def read(self, folder: RunFolder, record: Record) -> None:
        """Fills in the step, the pace and the best figure."""
        progress = folder.find_progress()
        self.pace = Pace.of(progress) if progress else None
        if rows := folder.metrics():
            with reading(folder.path / "metrics.jsonl"):
                self.step = int(rows[-1]["step"])
                self.best = _best(record.config, rows, None)
        if self.status == "finished" and (results := folder.find_results(["valid"])):
            with reading(folder.path / "results.json"):
                self.best = _best(record.config, [], results["valid"])
        if self.best:
            self.can_rank = record.config.monitor != "last" and not has_untrained_unk(folder)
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


def _best(config: Config, rows: list[JsonObject], final: scores.Result | None) -> Best | None:
    """Returns the figure of a run's final result, or else that of the best of its rows."""
    if Kind.of(config).figure is None:
        return None
    result = final or scores.best_validation(config, rows)
    yardstick = Yardstick.untempered(config)
    loss = yardstick.loss(result)
    if not math.isfinite(loss):
        return None
    return Best(yardstick.key, yardstick.value(result), int(result["step"]), loss)
