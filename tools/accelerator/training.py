"""The stages `quick` and `resume`, which train through the command, as a user does."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.accelerator.report import Stage

# The best possible on the toy corpus: a coin picks each word of a line but the first.
_TOY_PERPLEXITIES = {"valid": 1.9, "test": 1.9}
_TOY_TOLERANCE = 0.15  # So short a run ends about 5% above that.

_QUICK = Path("runs/quick")  # the run of the stage `quick`, which `resume` compares its own with

_DOCUMENTED = {"valid": 89.1, "test": 84.7}  # in docs/performance.md, from a CPU in float32
# Rounding sends a run down another path, which should cost no more than another seed.
_TOLERANCE = 0.03

# A GPU's sums are in no fixed order, so even two unbroken runs drift apart. A CPU's never do.
# The tests make the close comparison, with deterministic kernels.
_GPU_TOLERANCE = 0.01


def quick(stage: Stage) -> None:
    """Trains `quick` to its end, and expects the documented perplexities."""
    expected = _TOY_PERPLEXITIES if stage.reduced else _DOCUMENTED
    tolerance = _TOY_TOLERANCE if stage.reduced else _TOLERANCE
    _train(_QUICK, stage.reduced)
    found = _read_perplexities(_QUICK)
    epochs = _read_epochs(_QUICK)
    stage.note(
        perplexities=found,
        expected=expected,
        tolerance=tolerance,
        epochs=epochs,
        summary=f"perplexity {found['valid']:.2f} on validation and {found['test']:.2f} on test, "
        f"at {epochs[-1]['tokens_per_second']:,.0f} tokens/s",
    )
    for split, perplexity in found.items():
        if abs(perplexity / expected[split] - 1) > tolerance:
            sys.exit(f"The {split} perplexity is not within {tolerance:.0%} of {expected[split]}.")


def resume(stage: Stage) -> None:
    """Stops `quick` with SIGTERM and resumes it, and expects the run that was never stopped."""
    resumed = Path("runs/resumed")
    process = _start(resumed, stage.reduced)
    _wait_until_mid_epoch(process, resumed)
    process.terminate()
    if process.wait() != 128 + signal.SIGTERM:
        sys.exit(f"pdlm train did not stop in good order: its status is {process.returncode}.")
    step = max(int(path.name.removeprefix("step-")) for path in resumed.glob("checkpoints/step-*"))
    stage.note(stopped_at_step=step)
    _train(resumed, stage.reduced)

    unbroken = _QUICK
    if not _is_finished(unbroken):
        unbroken = Path("runs/unbroken")
        _train(unbroken, stage.reduced)
    _compare(stage, resumed, unbroken, step)


def toy_fields() -> dict[str, object]:
    """Writes a toy corpus in the current folder, and returns the fields that shrink a preset."""
    folder = Path("toy-corpus").resolve()
    rng = random.Random(0)
    folder.mkdir(exist_ok=True)
    for split, lines in {"train": 3000, "valid": 100, "test": 100}.items():
        text = "".join(_toy_line(rng) for _ in range(lines))
        (folder / f"{split}.txt").write_text(text, encoding="utf-8")
    return {
        "data.source": str(folder),
        "model.features": 32,
        "model.hidden": 32,
        "model.layers": 1,
        "loss.samples": 32,
        "batch_size": 16,
    }


def _toy_line(rng: random.Random) -> str:
    """Returns a line that counts from 0 to 40 or 41, in steps of 1 or 2."""
    numbers = [0]
    while numbers[-1] < 40:
        numbers.append(numbers[-1] + rng.choice([1, 2]))
    return " ".join(map(str, numbers)) + "\n"


def _start(workdir: Path, reduced: bool) -> subprocess.Popen[bytes]:
    fields = toy_fields() if reduced else {}
    command = [sys.executable, "-m", "pdlm", "train", "--config=quick", f"--workdir={workdir}"]
    return subprocess.Popen([*command, *(f"--config.{k}={v}" for k, v in fields.items())])


def _train(workdir: Path, reduced: bool) -> None:
    """Trains the run to its end."""
    status = _start(workdir, reduced).wait()
    if status:
        sys.exit(f"pdlm train ended with status {status}.")


def _is_finished(workdir: Path) -> bool:
    return (workdir / "results.json").exists()


def _read_perplexities(workdir: Path) -> dict[str, float]:
    """Returns a finished run's calibrated perplexity on each split."""
    results = json.loads((workdir / "results.json").read_bytes())
    return {split: results[split]["calibrated_perplexity"] for split in ("valid", "test")}


def _read_epochs(workdir: Path) -> list[dict[str, float]]:
    """Returns the main figures of each epoch so far."""
    path = workdir / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    names = ("step", "train_loss", "valid_calibrated_perplexity", "tokens_per_second")
    return [{name: row[name] for name in names} for row in map(json.loads, lines)]


def _wait_until_mid_epoch(process: subprocess.Popen[bytes], workdir: Path) -> None:
    """Returns about a third into the third epoch, having timed the second."""
    ends: list[float] = []
    while len(ends) < 2 and process.poll() is None:
        if len(_read_epochs(workdir)) > len(ends):
            ends.append(time.monotonic())
        time.sleep(0.01)
    if len(ends) == 2:
        time.sleep((ends[1] - ends[0]) / 3)


def _compare(stage: Stage, resumed: Path, unbroken: Path, step: int) -> None:
    ours = _read_perplexities(resumed)
    theirs = _read_perplexities(unbroken)
    gap = max(abs(ours[split] / theirs[split] - 1) for split in ours)
    tolerance = 0 if stage.reduced else _GPU_TOLERANCE
    epochs = _read_epochs(resumed)
    stage.note(
        perplexities=ours,
        unbroken=theirs,
        gap=gap,
        tolerance=tolerance,
        epochs=epochs,
        summary=f"stopped at step {step} of {epochs[-1]['step']}; "
        f"perplexities within {gap:.3%} of the unbroken run's",
    )
    if [row["step"] for row in epochs] != [row["step"] for row in _read_epochs(unbroken)]:
        sys.exit("The resumed run's epochs end at other steps than the unbroken run's.")
    if gap > tolerance:
        sys.exit(f"The resumed run differs from the unbroken one by more than {tolerance:.0%}.")
