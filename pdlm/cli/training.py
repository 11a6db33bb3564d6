"""What the commands that train one run share."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from absl.flags import FlagValues

import pdlm
from pdlm.cli.command import MAX_MINUTES, Flag, config_from
from pdlm.system import reserve_stdout, time_box, to_json

if TYPE_CHECKING:
    from pdlm.config import Config
    from pdlm.training import OnMetrics, Results

WANDB = Flag(
    "wandb", str, None, "also send the metrics to this Weights & Biases project", "PROJECT"
)
TRAINING = [
    MAX_MINUTES,
    WANDB,
    Flag("distributed", bool, False, "join the other hosts of a Slurm job or TPU pod"),
    Flag("coordinator", str, None, "join other hosts by hand: process 0's address", "HOST:PORT"),
    Flag("processes", int, None, "with --coordinator, the number of processes", "N"),
    Flag("process_id", int, None, "with --coordinator, this one's number from 0", "N"),
]


class Train(Protocol):
    """The function that trains one kind of model, such as `pdlm.train`."""

    def __call__(
        self, config: "Config", workdir: str, *, on_metrics: "OnMetrics | None"
    ) -> "Results": ...


def run_training(flags: FlagValues, train: Train, show: Callable[["Results"], str]) -> None:
    """Joins the other hosts if asked to, trains, and prints the results once."""
    from pdlm.system import parallel

    config = config_from(flags)
    cluster = (flags.coordinator, flags.processes, flags.process_id)
    if flags.distributed or cluster != (None, None, None):
        reserve_stdout()
        parallel.join(*cluster)
    train_and_print(flags, config, train, show)


def train_and_print(
    flags: FlagValues, config: "Config", train: Train, show: Callable[["Results"], str]
) -> None:
    """Trains for at most `--max_minutes`. If they run out, there are no results."""
    from pdlm.system import parallel

    results: Results = {}
    with contextlib.ExitStack() as stack:
        log = None
        began = time_box.start(flags.max_minutes)
        if flags.wandb is not None:
            log = stack.enter_context(pdlm.wandb_logger(flags.wandb, flags.workdir))
            began -= time_box.SECONDS_TO_UPLOAD
        with time_box.limited(flags.max_minutes, began):
            results = train(config, flags.workdir, on_metrics=log)
    if parallel.is_primary() and (results or flags.json):
        print(to_json(results) if flags.json else show(results))
