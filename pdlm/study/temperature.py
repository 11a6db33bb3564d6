"""What a temperature does to a kl model. It is the baseline for any effect on rare words."""

import contextlib
import json
from collections.abc import Sequence

import numpy as np
from scipy.interpolate import CubicSpline

from pdlm.language import load
from pdlm.runs import RunFolder
from pdlm.study.scores import Result
from pdlm.system import files

TEMPERATURES = (0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0)  # those that are measured
FINE = np.geomspace(TEMPERATURES[0], TEMPERATURES[-1], 4001)  # those that are interpolated
_CURVE_FILE = "temperatures.json"

Curve = Sequence[Result]  # a validation result for each of `TEMPERATURES`


def find_curve(run: RunFolder, step: int) -> Curve | None:
    """Returns the stored curve of the checkpoint of `step`, or `None`.

    A curve can be measured again, so a damaged one counts as missing.
    """
    expected = [(temperature, step) for temperature in TEMPERATURES]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        curve = json.loads((run.path / _CURVE_FILE).read_bytes())
        if [(row["temperature"], row["step"]) for row in curve] == expected:
            return curve
    return None


def measure_curve(run: RunFolder, step: int) -> Curve:
    """Returns the curve of a run's best checkpoint, which is that of `step`, and stores it."""
    if curve := find_curve(run, step):
        return curve
    curve = load(run.path).temperature_curve(TEMPERATURES)
    with contextlib.suppress(OSError):
        files.write_json(run.path / _CURVE_FILE, curve)
    return curve


def interpolate(curve: Curve, temperatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cross-entropies at other temperatures than the measured ones.

    Returns:
        The overall cross-entropy, `[temperatures]`, and that of each bucket, `[temperatures,
        buckets]`. An empty bucket has NaN.
    """
    rows = [
        [np.log(result["perplexity"]), *(bucket["cross_entropy"] for bucket in result["buckets"])]
        for result in curve
    ]
    measured = np.array(rows, float)
    log_temperatures = np.log([result["temperature"] for result in curve])
    spline = CubicSpline(log_temperatures, np.nan_to_num(measured))
    is_known = np.isfinite(measured).all(axis=0)
    values = np.where(is_known, spline(np.log(temperatures)), np.nan)
    return values[:, 0], values[:, 1:]


def matching(curve: Curve, bucket: int, cross_entropy: float) -> tuple[float, float]:
    """Finds the temperature nearest 1 at which a bucket has this cross-entropy.

    Returns:
        The temperature, and the overall cross-entropy there. Both are NaN if the curve has no such
        temperature.
    """
    overall, buckets = interpolate(curve, FINE)
    excess = buckets[:, bucket] - cross_entropy
    crossings = np.flatnonzero(excess[:-1] * excess[1:] <= 0)
    if not len(crossings):
        return np.nan, np.nan
    nearest = crossings[np.abs(np.log(FINE[crossings])).argmin()]
    return float(FINE[nearest]), float(overall[nearest])
