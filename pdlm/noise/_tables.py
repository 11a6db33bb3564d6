"""Builds the tables of `pdlm.noise` on the host, without a Python loop over words."""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# Few enough that most pages of a memory-mapped text are never read.
_STRETCHES = 64


def alias_tables(
    weights: Integers, offsets: Integers
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Returns the thresholds and aliases of Walker's alias method, for several distributions.

    Distribution r is the row `weights[offsets[r] : offsets[r + 1]]`. A cell is light if its
    weight is below its row's mean, and heavy if it is above.

    The light cells' deficits are laid end to end, and the heavy cells' surpluses beside them.
    A light cell is topped up by the heavy cell under the start of its deficit. A heavy cell that
    gives too much is topped up by the next heavy cell. In integers each row balances exactly,
    so no row borrows from another, and a weight of 0 stays 0.
    """
    sizes = np.diff(offsets)
    running = np.concatenate([[0], np.cumsum(weights)])
    capacity = np.repeat(np.diff(running[offsets]), sizes)
    filled = weights * np.repeat(sizes, sizes)
    light, heavy = np.flatnonzero(filled < capacity), np.flatnonzero(filled > capacity)
    deficits = np.concatenate([[0], np.cumsum(capacity[light] - filled[light])])
    surpluses = np.cumsum(filled[heavy] - capacity[heavy])

    alias = np.arange(len(weights), dtype=np.int32)
    alias[light] = heavy[np.searchsorted(surpluses, deficits[:-1], side="right")]
    overdrawn = deficits[np.searchsorted(deficits, surpluses)] - surpluses
    filled[heavy] = capacity[heavy] - overdrawn
    alias[heavy] = np.where(overdrawn > 0, np.roll(heavy, -1), heavy)
    return (filled / capacity).astype(np.float32), alias


def neighbours(tokens: NDArray[np.integer], most: int, length: int = 2) -> Integers:
    """Returns up to `most` runs of consecutive tokens, as `[length, runs]`.

    If the text has more runs, they come from evenly spaced stretches of it.
    """
    runs = len(tokens) - length + 1
    firsts = np.arange(min(runs, most))
    if runs > most:
        stretch = firsts * _STRETCHES // most
        firsts += stretch * (runs - most) // (_STRETCHES - 1)
    return np.stack([tokens[firsts + place] for place in range(length)]).astype(np.int64)
