"""Building the tables of `pdlm.noise` on the host, without a Python loop over words."""

import itertools

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# Tokens that are held in memory at a time, give or take a word's occurrences.
_CHUNK = 2**22


def alias_tables(
    weights: Integers, offsets: Integers
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Thresholds and aliases for the distributions `weights[offsets[r] : offsets[r + 1]]`.

    Lay the light cells' deficits end to end, and the heavy cells' surpluses beside them.
    A light cell is topped up by the heavy cell under the start of its deficit; a heavy
    cell that gives too much is topped up by the next. In integers each row balances
    exactly, so no row borrows from another and a weight of 0 stays 0.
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


def count_pairs(tokens: NDArray[np.integer], size: int, most: int) -> tuple[Integers, ...]:
    """The `most` frequent pairs of neighbours, in order, in bounded memory.

    Returns their first words, second words and counts, and how often each word comes first.
    """
    chunks = [tokens[start : start + _CHUNK + 1] for start in range(0, len(tokens) - 1, _CHUNK)]
    totals = np.zeros(size, np.int64)
    for chunk in chunks:
        totals += np.bincount(chunk[:-1], minlength=size)

    # Each pass counts the pairs of one range of first words, so its counts are final.
    edges = np.searchsorted(np.cumsum(totals), np.arange(2 * _CHUNK, len(tokens), 2 * _CHUNK))
    pairs, counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
    for low, high in itertools.pairwise(np.unique([0, *edges, size]).tolist()):
        found = []
        for chunk in chunks:
            at = np.flatnonzero((chunk[:-1] >= low) & (chunk[:-1] < high))
            found.append(chunk[at].astype(np.int64) * size + chunk[at + 1].astype(np.int64))
        new_pairs, new_counts = np.unique(np.concatenate(found), return_counts=True)
        del found
        pairs, counts = np.concatenate([pairs, new_pairs]), np.concatenate([counts, new_counts])
        if len(pairs) > most:
            kept = np.sort(np.argsort(-counts, kind="stable")[:most])
            pairs, counts = pairs[kept], counts[kept]
    return pairs // size, pairs % size, counts, totals
