"""Training `quick` through the command, as a user does, and reading its run folder."""

import json
import subprocess
import sys
from pathlib import Path

from tools.accelerator import toy

QUICK = Path("runs/quick")  # the run of the stage `quick`, which `resume` compares its own with


def start(workdir: Path, reduced: bool) -> subprocess.Popen[bytes]:
    fields = toy.fields() if reduced else {}
    command = [sys.executable, "-m", "pdlm", "train", "--config=quick", f"--workdir={workdir}"]
    return subprocess.Popen([*command, *(f"--config.{k}={v}" for k, v in fields.items())])


def train(workdir: Path, reduced: bool) -> None:
    """Trains the run to its end."""
    if status := start(workdir, reduced).wait():
        sys.exit(f"pdlm train ended with status {status}.")


def is_finished(workdir: Path) -> bool:
    return (workdir / "results.json").exists()


def perplexities(workdir: Path) -> dict[str, float]:
    """Returns a finished run's calibrated perplexity on each split."""
    results = json.loads((workdir / "results.json").read_bytes())
    return {split: results[split]["calibrated_perplexity"] for split in ("valid", "test")}


def epochs(workdir: Path) -> list[dict[str, float]]:
    """Returns the main figures of each epoch so far."""
    path = workdir / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    names = ("step", "train_loss", "valid_calibrated_perplexity", "tokens_per_second")
    return [{name: row[name] for name in names} for row in map(json.loads, lines)]
