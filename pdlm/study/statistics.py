"""Means with their confidence intervals: over seeds, over prompts, and over the lines of a text."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pdlm.system import number

_RESAMPLES = 2000
_MOST_BLOCKS = 10_000  # The lines of a longer text are resampled in runs of neighbours.


class Estimate(NamedTuple):
    """A mean over seeds.

    With one seed, the spread and the margin are NaN. With none, so is the mean.
    """

    mean: float
    spread: float  # the sample standard deviation
    margin: float  # half the width of the mean's 95% interval, by Student's t
    count: int  # type: ignore[assignment]

    @property
    def is_significant(self) -> bool:
        """Whether the interval leaves out 0."""
        return abs(self.mean) > self.margin

    def to_text(self, digits: int, missing: str = "-") -> str:
        """Returns the mean, and the standard deviation if there are several seeds."""
        if math.isnan(self.mean):
            return missing
        if math.isfinite(self.spread):
            return f"{number(self.mean, digits)} ± {number(self.spread, digits)}"
        return number(self.mean, digits)


def estimate(values: Iterable[float]) -> Estimate:
    """Returns the mean of independent values, such as the differences of paired runs.

    >>> [round(x, 3) for x in estimate([1.0, 2.0, 3.0])]
    [2.0, 1.0, 2.484, 3]
    """
    array = np.array(list(values), float)
    count = len(array)
    if count < 2:
        mean = float(array[0]) if count else math.nan
        return Estimate(mean, math.nan, math.nan, count)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(array.mean())
        spread = float(array.std(ddof=1))
    margin = float(stdtrit(count - 1, 0.975)) * spread / math.sqrt(count)
    return Estimate(mean, spread, margin, count)


def over_prompts_and_seeds(differences: np.ndarray) -> Estimate:
    """Returns the mean of paired differences, with an interval for new prompts and new seeds.

    Seeds and prompts are crossed random effects. The spread of the seeds' means has all the noise
    but that which every seed shares on a prompt, so that part is added. Each of the two gets the
    t of its own degrees of freedom (Banerjee 1961), since Satterthwaite's single t gives too narrow
    an interval with three seeds. A few seeds' means can tie by luck, so the interval is at least
    that of the prompts alone. One seed, or one prompt, gives no interval.

    Args:
        differences: One side's score minus the other's, `[seeds, prompts]`. Scores are from 0 to 1.
    """
    seeds, prompts = differences.shape
    by_seed = estimate(differences.mean(1))
    if seeds < 2 or prompts < 2:
        return by_seed._replace(margin=math.nan)
    if not np.ptp(differences):
        # If this share of all prompts is unlike the rest, a sample has none once in 20 times.
        return by_seed._replace(margin=1 - 0.05 ** (1 / prompts))
    by_prompt = differences.mean(0)
    residuals = differences - by_prompt - differences.mean(1, keepdims=True) + by_seed.mean
    residual_variance = np.square(residuals).sum() / ((seeds - 1) * (prompts - 1))
    shared_variance = max(by_prompt.var(ddof=1) - residual_variance / seeds, 0.0)
    prompts_margin = stdtrit(prompts - 1, 0.975) * math.sqrt(shared_variance / prompts)
    margin = math.hypot(by_seed.margin, prompts_margin)
    return by_seed._replace(margin=max(margin, estimate(by_prompt).margin))


def over_seeds(values: Iterable[float | None], digits: int = 3) -> str:
    """Returns the mean and standard deviation, as text, of the values that are not `None`.

    >>> over_seeds([1.0, None, 3.0], 1)
    '2.0 ± 1.4'
    """
    return estimate(value for value in values if value is not None).to_text(digits)


class Difference(NamedTuple):
    """A mean over some tokens. It has no value without tokens, and no interval from one line."""

    difference: float | None
    interval: list[float] | None  # 95%


def bootstrap(
    differences: np.ndarray, lines: np.ndarray, groups: np.ndarray, count: int
) -> list[Difference]:
    """Returns the mean difference between two models on each of `count` groups of tokens.

    The interval comes from resampling whole lines, since a line's tokens resemble each other.

    Args:
        differences: One model's loss minus the other's, for each token.
        lines: Each token's line, from 0.
        groups: Each token's group, from 0.
        count: The number of groups.
    """
    line_count = lines.max() + 1
    blocks = min(line_count, _MOST_BLOCKS)
    block = lines.astype(np.int64) * blocks // line_count
    cell = block * count + groups
    sums = np.bincount(cell, differences, blocks * count).reshape(blocks, count)
    tokens = np.bincount(cell, minlength=blocks * count).reshape(blocks, count).astype(float)
    rng = np.random.default_rng(0)
    drawn = rng.multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES).astype(float)
    drawn_sums = drawn @ sums  # [resamples, groups]
    drawn_tokens = drawn @ tokens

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
