"""How a search chooses its next trial, and when it gives one up.

Optuna's TPE starts with ten random trials, which is a whole budget here. This sampler
knows that each family is smooth in its power and meets kl at 1.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState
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


class PowerSampler(optuna.samplers.BaseSampler):
    """Proposes the family and power with the greatest expected improvement under the cap.

    A trial must leave an `Observation`, as a dictionary, in its user attribute `seen`.
    """

    def __init__(
        self, families: Sequence[str], low: float, high: float, cap: float, apart: Sequence[str]
    ) -> None:
        """`apart` are the families that do not meet kl."""
        self._families, self._cap, self._apart = families, cap, apart
        grid = [low, high, *(float(f"{power:.3g}") for power in np.geomspace(low, high, 141))]
        self._powers = np.unique(np.clip(grid, low, high))

    def propose(self, study: optuna.Study) -> dict[str, Any] | None:
        """The next trial's parameters, or `None` if nothing is worth one."""
        ended = study.get_trials(states=(TrialState.COMPLETE, TrialState.PRUNED))
        seen = [(trial.params, Observation(**trial.user_attrs["seen"])) for trial in ended]
        best = min([0.0, *(o.target for _, o in seen if o.complete and o.overall <= self._cap)])
        offers = []
        for family in self._families:
            own = {params["power"]: one for params, one in seen if params["family"] == family}
            gains = self._gains(own, best, meets_kl=family not in self._apart)
            offers.append(
                (gains.max(), {"family": family, "power": float(self._powers[gains.argmax()])})
            )
        gain, params = max(offers, key=lambda offer: offer[0])
        return params if gain > _NEGLIGIBLE else None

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

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, Any]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, Any]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        return (self.propose(study) or {})[param_name]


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


class LagPruner(optuna.pruners.BasePruner):
    """Stops a trial that lags the best complete one, or kl, by more than the step's margin.

    Trials report their value minus kl's. A median rule would stop half of those that are
    all but tied, though the order among those still changes as training goes on.
    """

    def __init__(self, margins: dict[int, float]) -> None:
        self._margins = margins

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = max(trial.intermediate_values)
        complete = study.get_trials(states=(TrialState.COMPLETE,))
        leader = min(complete, key=lambda other: other.values[0], default=None)
        to_beat = leader.intermediate_values[step] if leader and leader.values[0] < 0 else 0.0
        return not trial.intermediate_values[step] <= to_beat + self._margins[step]
