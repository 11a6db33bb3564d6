"""The noise of a text in a difference between two models, by resampling its lines."""

from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000
_MOST_BLOCKS = 10_000  # The lines of a longer text are resampled in runs of neighbours.


class Difference(NamedTuple):
    """A mean over some tokens. It has no value without tokens, and no interval from one line."""

    difference: float | None
    interval: list[float] | None  # 95%


def paired(
    differences: np.ndarray, lines: np.ndarray, groups: np.ndarray, count: int
) -> list[Difference]:
    """Returns the mean difference over each of `count` groups of tokens.

    Tokens of a line resemble each other, so whole lines are resampled.

    Args:
        differences: One model's loss minus the other's, for each token.
        lines: Each token's line, from 0.
        groups: Each token's group, from 0.
        count: The number of groups.
    """
    blocks = min(lines.max() + 1, _MOST_BLOCKS)
    cells = lines.astype(np.int64) * blocks // (lines.max() + 1) * count + groups
    sums, tokens = (
        np.bincount(cells, weights, blocks * count).reshape(blocks, count).astype(float)
        for weights in (differences, None)
    )
    rng = np.random.default_rng(0)
    drawn = rng.multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES).astype(float)
    drawn_sums, drawn_tokens = drawn @ sums, drawn @ tokens

    def of_group(group: int) -> Difference:
        lines_with_it = np.count_nonzero(tokens[:, group])
        if not lines_with_it:
            return Difference(None, None)
        mean = float(sums[:, group].sum() / tokens[:, group].sum())
        if lines_with_it == 1:
            return Difference(mean, None)
        has_it = drawn_tokens[:, group] > 0
        means = drawn_sums[has_it, group] / drawn_tokens[has_it, group]
        return Difference(mean, np.percentile(means, [2.5, 97.5]).tolist())

    return [of_group(group) for group in range(count)]
