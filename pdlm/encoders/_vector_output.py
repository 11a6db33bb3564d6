"""An encoder's vectors for a text, as JSON Lines or as a NumPy archive."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pdlm.errors import os_errors
from pdlm.system import files

Encoded = Iterable[tuple[list[str], np.ndarray]]  # as `_encoder.read` gives them


def as_json(words: list[str], vectors: np.ndarray) -> str:
    """One sentence's line. Seven digits are all that float32 holds."""
    rounded: Any = np.char.mod("%.7g", vectors).astype(float).tolist()
    return files.to_json({"words": words, "vectors": rounded[1:], "sentence": rounded[0]})


def write_archive(path: Path, encoded: Encoded, shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the numbers of sentences and words. `shape` is that of one vector."""
    fix = "Choose another --output."
    with os_errors(f"write {path}", fix), files.atomically(path) as scratch:
        scratch.touch()  # Fails before the work, not after it.
        every = list(encoded)
        words = [word for sentence, _ in every for word in sentence]
        none = np.zeros((0, *shape), np.float32)
        with scratch.open("wb") as file:
            np.savez(
                file,
                words=np.array(words, str),
                vectors=np.concatenate([none, *(vectors[1:] for _, vectors in every)]),
                sentences=np.concatenate([none, *(vectors[:1] for _, vectors in every)]),
                offsets=np.cumsum([0, *(len(sentence) for sentence, _ in every)]),
            )
    return len(every), len(words)
