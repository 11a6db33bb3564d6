import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdlm.data import batching


@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 40), st.booleans())
def test_windows_hold_every_token_once_after_the_word_before_it(tokens, count, window, random):
    streams = batching.split_streams(np.arange(1, tokens + 1), count, eos=0)
    lengths = batching.window_lengths(
        len(streams[0].ids), window, np.random.default_rng(0) if random else None
    )
    pairs = []
    for start, length in zip(np.cumsum(lengths) - lengths, lengths, strict=True):
        for words, real in zip(
            *batching.cut_window(streams, start, length, length + 2), strict=True
        ):
            pairs += itertools.pairwise(words[: real + 1])
    assert sorted(pairs) == [(word, word + 1) for word in range(tokens)]


def test_random_lengths_follow_the_recipe():
    lengths = batching.window_lengths(2_000_000, 70, np.random.default_rng(0))[:-1]
    long, short = lengths[lengths > 52], lengths[lengths <= 52]
    assert len(short) / len(lengths) == pytest.approx(0.05, abs=0.005)
    np.testing.assert_allclose(
        [long.mean(), long.std(), short.mean(), short.std()], [70, 5, 35, 5], atol=0.4
    )


@pytest.mark.parametrize("window", [1, 5, 10, 35, 70, 140, 500])
def test_random_windows_cost_at_most_8_shapes_and_a_tenth_in_padding(window):
    shapes = np.array(batching.padded_lengths(window))
    lengths = batching.window_lengths(500_000, window, np.random.default_rng(0))
    padded = shapes[np.searchsorted(shapes, lengths)]
    assert len(shapes) <= 8 and padded.sum() <= 1.1 * lengths.sum() and lengths[:-1].min() >= 5
