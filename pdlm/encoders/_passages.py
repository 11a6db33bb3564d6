"""Cuts sentences of any length into batches of a few fixed widths."""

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
    """Returns the passages of each sentence.

    A sentence over the limit is kept in parts of half the limit. Each part is read with the
    context that fits on both sides.

    Args:
        sizes: For each sentence, the size of each word. None may be over `limit // 2`.
        limit: The largest size of a passage.
    """
    found, offset = [], 0
    for sentence in sizes:
        edges = np.cumsum([0, *sentence])
        of_sentence = []
        for read_start, kept_start, kept_stop, read_stop in _windows(edges, limit):
            read = range(offset + read_start, offset + read_stop)
            kept = range(offset + kept_start, offset + kept_stop)
            width = _width(edges[read_stop] - edges[read_start], limit)
            of_sentence.append(Passage(read, kept, width))
        found.append(of_sentence)
        offset += len(sentence)
    return found


def _windows(edges: np.ndarray, limit: int) -> Iterable[tuple[int, int, int, int]]:
    """Yields the words where reading starts, keeping starts, keeping stops and reading stops."""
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
    power_of_two = 1 << max(int(size) - 1, 0).bit_length()
    return min(max(power_of_two, _NARROWEST), limit)


def batched(every: Iterable[Passage], rows: Callable[[int], int]) -> list[list[Passage]]:
    """Returns batches of one width each, with up to `rows(width)` passages in their order."""
    batches = []
    for width, group in itertools.groupby(sorted(every, key=lambda p: p.width), lambda p: p.width):
        while batch := list(itertools.islice(group, rows(width))):
            batches.append(batch)
    return batches
