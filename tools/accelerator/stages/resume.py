"""Stops `quick` with SIGTERM and resumes it, and expects the run that was never stopped."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.accelerator import training
from tools.accelerator.stages import Stage

# A GPU's sums are in no fixed order, so even two unbroken runs drift apart. A CPU's never do.
# The tests make the close comparison, with deterministic kernels.
_GPU_TOLERANCE = 0.01


def run(stage: Stage) -> None:
    resumed = Path("runs/resumed")
    process = training.start(resumed, stage.reduced)
    _wait_until_mid_epoch(process, resumed)
    process.terminate()
    if process.wait() != 128 + signal.SIGTERM:
        sys.exit(f"pdlm train did not stop in good order: its status is {process.returncode}.")
    step = max(int(path.name.removeprefix("step-")) for path in resumed.glob("checkpoints/step-*"))
    stage.note(stopped_at_step=step)
    training.train(resumed, stage.reduced)

    unbroken = training.QUICK
    if not training.is_finished(unbroken):
        unbroken = Path("runs/unbroken")
        training.train(unbroken, stage.reduced)
    _compare(stage, resumed, unbroken, step)


def _wait_until_mid_epoch(process: subprocess.Popen[bytes], workdir: Path) -> None:
    """Returns about a third into the third epoch, having timed the second."""
    ends: list[float] = []
    while len(ends) < 2 and process.poll() is None:
        if len(training.epochs(workdir)) > len(ends):
            ends.append(time.monotonic())
        time.sleep(0.01)
    if len(ends) == 2:
        time.sleep((ends[1] - ends[0]) / 3)


def _compare(stage: Stage, resumed: Path, unbroken: Path, step: int) -> None:
    ours, theirs = training.perplexities(resumed), training.perplexities(unbroken)
    gap = max(abs(ours[split] / theirs[split] - 1) for split in ours)
    tolerance = 0 if stage.reduced else _GPU_TOLERANCE
    epochs = training.epochs(resumed)
    stage.note(
        perplexities=ours,
        unbroken=theirs,
        gap=gap,
        tolerance=tolerance,
        epochs=epochs,
        summary=f"stopped at step {step} of {epochs[-1]['step']}; "
        f"perplexities within {gap:.3%} of the unbroken run's",
    )
    if [row["step"] for row in epochs] != [row["step"] for row in training.epochs(unbroken)]:
        sys.exit("The resumed run's epochs end at other steps than the unbroken run's.")
    if gap > tolerance:
        sys.exit(f"The resumed run differs from the unbroken one by more than {tolerance:.0%}.")
