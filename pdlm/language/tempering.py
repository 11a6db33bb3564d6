"""Fitting the one temperature at which a model is best on a text."""

import math
from collections.abc import Callable
from typing import NamedTuple

_LOWEST, _HIGHEST = 0.01, 100.0
_NEGLIGIBLE_NATS = 1e-5
_MOST_PASSES = 20


class Reading(NamedTuple):
    """A text's mean loss at a temperature, and its derivatives by a factor on the scores."""

    temperature: float
    cross_entropy: float  # over the tokens that the temperature is fitted on, as the next two are
    slope: float  # the mean of the model's expected score, less the target's
    curvature: float  # the mean variance of the scores under the model
    of_all: float = 0.0  # the cross-entropy of all tokens
    of_known: float = 0.0  # and of those that the vocabulary has
    is_ever_wrong: bool = True  # whether some target is not the likeliest word


def fit(first: Reading, read: Callable[[float], Reading]) -> Reading | None:
    """Returns the reading at the best temperature, or `None` if the loss is not finite.

    The loss is convex in 1/temperature, so Newton's method mostly needs one or two more passes.
    """
    if not all(map(math.isfinite, first)):
        return None
    if not first.is_ever_wrong:
        # Colder is then always better, which says nothing of any other text.
        return first if first.temperature == 1 else read(1.0)
    best = last = first
    too_cold, too_hot = 0.0, math.inf
    for _ in range(_MOST_PASSES):
        if last.slope > 0:
            too_cold = last.temperature
        else:
            too_hot = last.temperature
        # Far from the minimum the loss is nearly straight, and a whole step would overshoot.
        factor = min(max(1 - last.slope / max(last.curvature, 1e-12), 1 / 3), 3)
        if last.slope * (1 - factor) / 2 < _NEGLIGIBLE_NATS:
            break
        temperature = min(max(last.temperature / factor, _LOWEST), _HIGHEST)
        if temperature == last.temperature:
            break
        if not too_cold < temperature < too_hot:
            temperature = math.sqrt(too_cold * too_hot)
        last = read(temperature)
        if not all(map(math.isfinite, last)):
            break
        best = min(best, last, key=lambda reading: reading.cross_entropy)
    return best
