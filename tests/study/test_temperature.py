import json
import math

import numpy as np
import pytest

import pdlm
from pdlm.runs import RunFolder
from pdlm.study import temperature


def test_the_curve_is_what_evaluating_at_each_temperature_gives(trained):
    model = pdlm.load(trained)
    curve = model.temperature_curve(temperature.TEMPERATURES)
    for value, tolerance in ((1.25, 1e-5), (1.04, 2e-4), (1.7, 5e-3)):  # measured, then between
        direct = model.evaluate(temperature=value)
        expected = [
            math.log(direct["perplexity"]),
            *(b["cross_entropy"] for b in direct["buckets"]),
        ]
        overall, buckets = temperature.interpolate(curve, np.array([value]))
        assert [*overall, *buckets[0]] == pytest.approx(expected, abs=tolerance)


def test_a_users_own_curve_is_kept(run_copy):
    path, step = run_copy / "temperatures.json", pdlm.load(run_copy).evaluate()["step"]
    path.write_text(mine := json.dumps([{"temperature": 3, "perplexity": 9.0}]))
    curve = temperature.measure_curve(RunFolder(run_copy), step)
    assert len(curve) == len(temperature.TEMPERATURES) and path.read_text() == mine
