"""Keeping compiled steps between the runs of one process."""

from pathlib import Path

import pytest

import pdlm
from pdlm.system import compilation
from tests.support import small_config

MAPS = Path("/proc/self/maps")


@pytest.mark.slow
@pytest.mark.skipif(not MAPS.exists(), reason="counts Linux's memory maps")
def test_a_long_sweep_does_not_run_out_of_memory_maps(corpus, tmp_path, monkeypatch):
    def maps_after_a_run(rate):
        config = small_config(corpus, {"optimizer.learning_rate": rate, "max_steps": 1})
        pdlm.train(config, tmp_path / str(rate))
        return MAPS.read_bytes().count(b"\n")

    first, _, third = map(maps_after_a_run, (0.011, 0.012, 0.013))
    monkeypatch.setattr(compilation, "_MOST_MAPS", (first + third) // 2)
    assert first < third and maps_after_a_run(0.014) < third
