"""Sentences of any length, as batches of a few fixed widths."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

_NARROWEST = 8


class Passage(NamedTuple):
    """Words that are read together. They are numbered through the whole text."""

    read: range
    kept: range  # those whose results count; each word is kept once
    width: int  # its size, padded


def passages(sizes: Iterable[Sequence[int]], limit: int) -> list[list[Passage]]:
    """Each sentence's, from the sizes of its words, of which none may be over `limit // 2`.

    A sentence over the limit is kept in parts of half the limit, each read with the context
    that fits on both sides.
    """
    found, first = [], 0
    for sentence in sizes:
        edges = np.cumsum([0, *sentence])
        found.append(
            [
                Passage(
                    range(first + a, first + b),
                    range(first + start, first + stop),
                    _width(edges[b] - edges[a], limit),
                )
                for a, start, stop, b in _windows(edges, limit)
            ]
        )
        first += len(sentence)
    return found


def _windows(edges: np.ndarray, limit: int) -> Iterable[tuple[int, int, int, int]]:
    words = len(edges) - 1
    if edges[-1] <= limit:
        yield 0, 0, words, words
        return

    def reach(start: int, size: int) -> int:
        return int(np.searchsorted(edges, edges[start] + size, "right")) - 1

    start = 0
    while start < words:
        stop = reach(start, limit // 2)
        first = int(np.searchsorted(edges, min(edges[start] - limit // 4, edges[-1] - limit)))
        yield first, start, stop, reach(first, limit)
        start = stop


def _width(size: int, limit: int) -> int:
    return min(max(1 << max(int(size) - 1, 0).bit_length(), _NARROWEST), limit)


def batched(every: Iterable[Passage], rows: Callable[[int], int]) -> list[list[Passage]]:
    """Batches of one width each, with up to `rows(width)` passages in their given order."""
    batches = []
    for width, group in itertools.groupby(sorted(every, key=lambda p: p.width), lambda p: p.width):
        while batch := list(itertools.islice(group, rows(width))):
            batches.append(batch)
    return batches
