"""TensorBoard shows each point once, across launches."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pdlm
from pdlm.runs.curves import Curves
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


def launch(folder, resumed, *new):
    """Writes curves as a launch does. A point is a step and its loss."""
    curves = Curves(folder)
    for count in range(len(new) + 1):
        points = [*resumed, *new[:count]]
        curves.update([{"step": step, "train_loss": float(loss)} for step, loss in points])
    curves.close()


def shown(board):
    return [(point.step, point.value) for point in board.Reload().Scalars("train/loss")]


def test_a_running_tensorboard_follows_a_relaunch(tmp_path):
    launch(tmp_path, [], (10, 5), (20, 4))
    board, (first,) = EventAccumulator(str(tmp_path)), tmp_path.iterdir()
    content, before = first.read_bytes(), shown(board)
    launch(tmp_path, before)  # stopped before its first validation
    launch(tmp_path, before, (30, 3))
    assert shown(board) == shown(EventAccumulator(str(tmp_path))) == [(10, 5), (20, 4), (30, 3)]
    assert first.read_bytes() == content


def test_points_after_the_resumed_checkpoint_are_replaced(tmp_path):
    launch(tmp_path, [], (10, 5), (20, 4), (30, 3))
    launch(tmp_path, [(10, 5)], (20, 2))
    assert shown(EventAccumulator(str(tmp_path))) == [(10, 5), (20, 2)]


def test_a_point_that_a_crash_cut_short_is_written_again(tmp_path):
    launch(tmp_path, [], (10, 5), (20, 4))
    (first,) = tmp_path.iterdir()
    first.write_bytes(first.read_bytes()[:-7])
    launch(tmp_path, [(10, 5), (20, 4)], (30, 3))
    assert shown(EventAccumulator(str(tmp_path))) == [(10, 5), (20, 4), (30, 3)]
