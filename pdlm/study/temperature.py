"""What a temperature does to a kl model: the baseline for any effect on rare words."""

import contextlib
import json
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline

from pdlm.language import load
from pdlm.runs import RunFolder
from pdlm.system import files

TEMPERATURES = (0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0)
FINE = np.geomspace(TEMPERATURES[0], TEMPERATURES[-1], 4001)

Curve = list[dict[str, Any]]


def find_curve(run: RunFolder, step: int) -> Curve | None:
    """The stored curve of that checkpoint. It can be measured again, so damage means `None`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        curve = json.loads((run.path / "temperatures.json").read_bytes())
        if [(row["temperature"], row["step"]) for row in curve] == [
            (t, step) for t in TEMPERATURES
        ]:
            return curve
    return None


def measure_curve(run: RunFolder, step: int) -> Curve:
    """The validation results of the best checkpoint, that of `step`, at each temperature."""
    if curve := find_curve(run, step):
        return curve
    curve = load(run.path).temperature_curve(TEMPERATURES)
    with contextlib.suppress(OSError):
        files.write_json(run.path / "temperatures.json", curve)
    return curve


def interpolate(curve: Curve, temperatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The overall cross-entropy at these temperatures, and each bucket's (NaN if it is empty)."""
    rows = [[np.log(r["perplexity"]), *(b["cross_entropy"] for b in r["buckets"])] for r in curve]
    known = np.array(rows, float)
    spline = CubicSpline(np.log([row["temperature"] for row in curve]), np.nan_to_num(known))
    values = np.where(np.isfinite(known).all(0), spline(np.log(temperatures)), np.nan)
    return values[:, 0], values[:, 1:]


def matching(curve: Curve, bucket: int, cross_entropy: float) -> tuple[float, float]:
    """The temperature nearest 1 that gives a bucket this cross-entropy, and the overall one there.

    Both are NaN if no temperature within the curve does.
    """
    overall, buckets = interpolate(curve, FINE)
    above = buckets[:, bucket] - cross_entropy
    crossings = np.flatnonzero(above[:-1] * above[1:] <= 0)
    if not len(crossings):
        return np.nan, np.nan
    nearest = crossings[np.abs(np.log(FINE[crossings])).argmin()]
    return float(FINE[nearest]), float(overall[nearest])
