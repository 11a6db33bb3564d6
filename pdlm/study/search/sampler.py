"""How a search chooses its next trial.

A general sampler starts with about ten random trials, which is a whole budget here. This one
knows that each family is smooth in its power, and that most meet kl at 1.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

# Each family is a Gaussian process over the log power; its values are nats above kl's.
_SLOPE, _CURVATURE, _WIGGLE, _LENGTH = 0.1, 0.15, 0.02, 0.4
_USUAL_CURVATURE = 0.1  # Far from 1, most powers are worse.
_NOISE, _EARLY_NOISE = 0.003, 0.015
_WORST = 0.3  # A collapse says no more about its neighbours than this would.
_NEGLIGIBLE = 1e-5
# From the nearest trial, in log power: closer tells nothing new, and further is likely to collapse.
_NEAREST, _FURTHEST = 0.05, 0.3


@dataclasses.dataclass(frozen=True)
class Observation:
    """A trial's cross-entropies minus kl's at the same step."""

    target: float
    overall: float
    complete: bool


@dataclasses.dataclass(frozen=True)
class Trial:
    """A family and a power that were tried."""

    family: str
    power: float
    # By the step where it was judged, with `None` for the run's end. The earliest comes first.
    observations: dict[int | None, Observation]

    @property
    def outcome(self) -> Observation:
        """The last observation."""
        return list(self.observations.values())[-1]


class PowerSampler:
    """Proposes the family and power with the greatest expected improvement under the cap."""

    def __init__(
        self, families: Sequence[str], low: float, high: float, cap: float, apart: Sequence[str]
    ) -> None:
        """`apart` are the families that do not meet kl."""
        self._families, self._cap, self._apart = families, cap, apart
        grid = [low, high, *(float(f"{power:.3g}") for power in np.geomspace(low, high, 141))]
        self._powers = np.unique(np.clip(grid, low, high))

    def propose(self, ended: Sequence[Trial]) -> tuple[str, float] | None:
        """Returns the next trial's family and power, or `None` if nothing is worth a trial."""
        seen = [trial.outcome for trial in ended]
        best = min(
            [0.0, *(one.target for one in seen if one.complete and one.overall <= self._cap)]
        )
        offers = []
        for family in self._families:
            own = {trial.power: trial.outcome for trial in ended if trial.family == family}
            gains = self._gains(own, best, meets_kl=family not in self._apart)
            offers.append((gains.max(), family, float(self._powers[gains.argmax()])))
        gain, family, power = max(offers, key=lambda offer: offer[0])
        return (family, power) if gain > _NEGLIGIBLE else None

    def _gains(self, own: dict[float, Observation], best: float, meets_kl: bool) -> np.ndarray:
        noise = np.array([_NOISE if one.complete else _EARLY_NOISE for one in own.values()])

        def predict(values: list[float], scale: float) -> tuple[np.ndarray, np.ndarray]:
            known = np.log(list(own))
            return _posterior(known, np.array(values), noise, np.log(self._powers), scale, meets_kl)

        # A temperature alone moves one bucket, and the raw loss, further than the calibrated loss.
        capped = np.isfinite(self._cap)
        mean, spread = predict([one.target for one in own.values()], 10 if capped else 1)
        z = (best - mean) / spread
        gains = spread * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))
        if capped:
            mean, spread = predict([one.overall for one in own.values()], 3)
            gains *= ndtr((self._cap - mean) / spread) ** 2
        origin = np.clip(1.0, self._powers[0], self._powers[-1])
        distances = np.abs(np.log(self._powers[:, None] / [*own, origin]))
        tried = distances if meets_kl and origin == 1 else distances[:, :-1]
        nearest = min(_NEAREST, np.ptp(np.log(self._powers)) / 20) / (2 if capped else 1)
        fresh = tried.min(1, initial=np.inf) >= nearest
        return np.where(fresh & (distances.min(1) <= _FURTHEST), gains, 0)


def _posterior(
    known: np.ndarray,
    values: np.ndarray,
    noise: np.ndarray,
    asked: np.ndarray,
    scale: float,
    meets_kl: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation at `asked`."""
    values = np.minimum(values, scale * _WORST)
    if meets_kl:
        known, values, noise = np.r_[known, 0], np.r_[values, 0], np.r_[noise, _NOISE]

    def kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        smooth = np.exp(-0.5 * ((a - b) / _LENGTH) ** 2)
        return scale**2 * (_SLOPE**2 * a * b + (_CURVATURE * a * b) ** 2 + _WIGGLE**2 * smooth)

    def prior(x: np.ndarray) -> np.ndarray:
        return scale * _USUAL_CURVATURE * x**2

    # Large losses are the least like the model, so they are trusted least.
    among = kernel(known[:, None], known) + np.diag(noise**2 + (0.15 * np.maximum(values, 0)) ** 2)
    across = kernel(asked[:, None], known)
    weights = np.linalg.solve(among, across.T).T
    variance = kernel(asked, asked) - np.sum(weights * across, 1)
    return prior(asked) + weights @ (values - prior(known)), np.sqrt(np.maximum(variance, 1e-12))
