"""Means over seeds, with their spreads and confidence intervals."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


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
        mean, spread = float(array.mean()), float(array.std(ddof=1))
    margin = float(stdtrit(count - 1, 0.975)) * spread / math.sqrt(count)
    return Estimate(mean, spread, margin, count)


def over_seeds(values: Iterable[float | None], form: str = ".3f") -> str:
    """Returns the mean as text, with the standard deviation if there are several values.

    >>> over_seeds([1.0, None, 3.0], ".1f")
    '2.0 ± 1.4'
    """
    found = estimate(value for value in values if value is not None)
    if math.isnan(found.mean):
        return "-"
    if math.isfinite(found.spread):
        return f"{found.mean:{form}} ± {found.spread:{form}}"
    return f"{found.mean:{form}}"
