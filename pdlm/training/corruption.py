"""Wrong targets for training, to see which objective is robust to them."""

import numpy as np

from pdlm.config import CorruptionConfig

CLEAN = -1
_STREAM = 0xC0  # keeps these draws apart from the others of a seed


def replacements(
    config: CorruptionConfig, targets: np.ndarray, classes: int, seed: int
) -> np.ndarray:
    """Returns a wrong class for a share of the targets, and `CLEAN` for the rest.

    They depend on the seed alone, so every epoch and every objective meets the same mistakes.
    """
    rng = np.random.default_rng([_STREAM, _STREAM, seed])
    is_wrong = rng.random(len(targets), np.float32) < config.share
    shift = (
        rng.integers(1, max(classes, 2), len(targets), np.int32)
        if config.pattern == "random"
        else 1
    )
    return np.where(is_wrong, (targets + shift) % classes, CLEAN).astype(np.int32)
