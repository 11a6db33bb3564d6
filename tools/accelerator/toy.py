"""The reduced check's corpus and sizes."""

import random
from pathlib import Path

# The best possible: a coin picks each word of a line but the first, and its end is certain.
PERPLEXITIES = {"valid": 1.9, "test": 1.9}
TOLERANCE = 0.15  # So short a run ends about 5% above that.


def fields() -> dict[str, object]:
    """Writes a toy corpus in the current folder, and returns the fields that shrink a preset."""
    folder, rng = Path("toy-corpus").resolve(), random.Random(0)
    folder.mkdir(exist_ok=True)
    for split, lines in {"train": 3000, "valid": 100, "test": 100}.items():
        text = "".join(_line(rng) for _ in range(lines))
        (folder / f"{split}.txt").write_text(text, encoding="utf-8")
    return {
        "data.source": str(folder),
        "model.features": 32,
        "model.hidden": 32,
        "model.layers": 1,
        "loss.samples": 32,
        "batch_size": 16,
    }


def _line(rng: random.Random) -> str:
    """Returns a line that counts from 0 to 40 or 41, in steps of 1 or 2."""
    numbers = [0]
    while numbers[-1] < 40:
        numbers.append(numbers[-1] + rng.choice([1, 2]))
    return " ".join(map(str, numbers)) + "\n"
