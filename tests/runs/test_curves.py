import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pdlm
from tests.support import metrics


def test_tensorboard_reads_each_epoch_once_after_a_resume(run_copy):
    pdlm.train(pdlm.load_config(run_copy / "config.json", {"epochs": 4}), run_copy)
    events, rows = EventAccumulator(str(run_copy / "tensorboard")).Reload(), metrics(run_copy)
    expected = {
        "train/loss": [row["train_loss"] for row in rows],
        "valid/calibrated_perplexity": [row["valid_calibrated_perplexity"] for row in rows],
        "buckets/4": [row["valid_buckets"][4]["cross_entropy"] for row in rows],
    }
    for tag, values in expected.items():
        assert [point.step for point in events.Scalars(tag)] == [row["step"] for row in rows]
        assert [point.value for point in events.Scalars(tag)] == pytest.approx(values)
    assert "tensorflow" not in sys.modules
