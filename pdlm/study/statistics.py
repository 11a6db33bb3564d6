"""Means over seeds, and how far to trust them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A mean over seeds. With one seed the spread and the margin are NaN; with none, all is."""

    mean: float
    spread: float  # the sample standard deviation
    margin: float  # half the width of the mean's 95% interval, by Student's t
    count: int  # type: ignore[assignment]

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return abs(self.mean) > self.margin


def estimate(values: Iterable[float]) -> Estimate:
    """The mean of independent values, such as the differences of paired runs.

    >>> [round(x, 3) for x in estimate([1.0, 2.0, 3.0])]
    [2.0, 1.0, 2.484, 3]
    """
    array = np.array(list(values), float)
    if len(array) < 2:
        return Estimate(float(array[0]) if len(array) else math.nan, math.nan, math.nan, len(array))
    with np.errstate(invalid="ignore", over="ignore"):
        mean, spread = float(array.mean()), float(array.std(ddof=1))
    margin = float(stdtrit(len(array) - 1, 0.975)) * spread / math.sqrt(len(array))
    return Estimate(mean, spread, margin, len(array))


def over_seeds(values: Iterable[float | None], form: str = ".3f") -> str:
    """The mean, and the standard deviation of several."""
    found = estimate(value for value in values if value is not None)
    if math.isnan(found.mean):
        return "-"
    return f"{found.mean:{form}}" + f" ± {found.spread:{form}}" * math.isfinite(found.spread)
