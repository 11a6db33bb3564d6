"""Cutting a text into parallel streams, and streams into padded windows."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.data.vocabulary import Ids

MOST_SHAPES = 8

# The recipe of Merity et al. 2018, with lengths capped at four deviations.
_DEVIATION, _HALVED, _SHORTEST = 5, 0.05, 5


class Window(NamedTuple):
    """The next words of each stream, padded with 0."""

    words: Ids  # [streams, 1 + time]: the word before the window, then its targets
    lengths: Ids  # [streams] real targets


class SpelledWindow(NamedTuple):
    """A `Window` as a model reads it: with `<unk>` for unknown words, and their spellings."""

    words: Ids
    lengths: Ids
    spellings: Ids | None  # [streams, 1 + time, symbols], if the model reads any


class Stream(NamedTuple):
    """Words to predict in order, and the word before the first."""

    before: int
    ids: Ids


def split_streams(ids: Ids, count: int, eos: int) -> list[Stream]:
    """Returns `count` contiguous parts that hold every token once. The first follows `<eos>`."""
    edges = [-(-len(ids) * part // count) for part in range(count + 1)]
    return [
        Stream(int(ids[a - 1]) if a else eos, np.asarray(ids[a:b]))
        for a, b in itertools.pairwise(edges)
    ]


def cut_window(streams: Sequence[Stream], start: int, length: int, padded: int) -> Window:
    """Returns up to `length` targets of each stream, from position `start`."""
    window = Window(
        np.zeros((len(streams), 1 + padded), np.int32), np.zeros(len(streams), np.int32)
    )
    for row, (before, ids) in enumerate(streams):
        if len(targets := ids[start : start + length]):
            window.words[row, 0] = ids[start - 1] if start else before
            window.words[row, 1 : 1 + len(targets)] = targets
            window.lengths[row] = len(targets)
    return window


def window_lengths(total: int, window: int, rng: np.random.Generator | None) -> NDArray[np.int64]:
    """Returns lengths that add up to `total`.

    With `rng` they are drawn from N(window, 5), or one time in twenty N(window / 2, 5).
    """
    lengths = np.full(-(-total // window), window)
    if rng is not None:
        count = -(-total // _SHORTEST)
        means = np.where(rng.random(count) < _HALVED, window / 2, window)
        lengths = np.clip(
            np.rint(rng.normal(means, _DEVIATION)), _SHORTEST, _longest(window)
        ).astype(np.int64)
    ends = np.cumsum(lengths)
    return np.diff(np.concatenate([[0], ends[ends < total], [total]]))


@functools.cache
def padded_lengths(window: int) -> tuple[int, ...]:
    """Returns the few lengths that random windows are padded to, chosen for the least padding."""
    means = {window: 1 - _HALVED, window / 2: _HALVED}
    lengths = sorted(
        {
            max(round(mean) + d, _SHORTEST)
            for mean in means
            for d in range(-4 * _DEVIATION, 4 * _DEVIATION + 1)
        }
    )
    # below[n]: the share of windows that are no longer than n.
    below = {
        n: sum(w * statistics.NormalDist(m, _DEVIATION).cdf(n + 0.5) for m, w in means.items())
        for n in lengths
    }

    # best[n]: the least mean padded length of windows up to n, and the shapes that give it.
    best: dict[int, tuple[float, tuple[int, ...]]] = {n: (n * below[n], (n,)) for n in lengths}
    for _ in range(MOST_SHAPES - 1):
        fewer = dict(best)
        for n in lengths:
            # The windows that are longer than m, and up to n, are padded to n.
            extended = [
                (fewer[m][0] + n * (below[n] - below[m]), (*fewer[m][1], n))
                for m in lengths
                if m < n
            ]
            best[n] = min([fewer[n], *extended])
    return best[_longest(window)][1]


def _longest(window: int) -> int:
    return window + 4 * _DEVIATION
