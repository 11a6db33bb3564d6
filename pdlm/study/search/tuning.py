"""Searching a learning rate and an output scale, by steps around the best so far."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

_RATE_STEP, _SCALE_STEP = 2.0, 1.5
_HALVINGS = 6  # A finer step is lost when the values are rounded.


class Tuning(NamedTuple):
    rate: float
    scale: float


def next_tuning(
    best: Tuning, tried: Collection[Tuning], hints: Sequence[Tuning], with_scale: bool
) -> Tuning | None:
    """Returns the first hint that is new, or else the nearest new neighbour of the best."""
    candidates = [*hints, *_neighbours(best, with_scale)]
    return next((tuning for tuning in candidates if tuning not in tried), None)


def rounded(value: float) -> float:
    """Returns a value with three digits, which keep the names of runs short."""
    return float(f"{value:.3g}")


def _neighbours(best: Tuning, with_scale: bool) -> Iterator[Tuning]:
    """Yields a step up and a step down in each direction, then half steps, and so on."""
    for halvings in range(_HALVINGS):
        for sign in (1, -1):
            step = sign / 2**halvings
            yield best._replace(rate=rounded(best.rate * _RATE_STEP**step))
            if with_scale:
                yield best._replace(scale=rounded(best.scale * _SCALE_STEP**step))
