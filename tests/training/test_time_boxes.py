"""`max_minutes`: a run stops in time, and the same command goes on."""

import json

import pytest

import pdlm
from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.system import time_box
from tests.conftest import GAMMA
from tests.support import (
    RECIPE,
    assert_same_run,
    latest,
    metrics,
    results,
    small_config,
    tick_hours,
    train_flags,
)

FIELDS = RECIPE | GAMMA | {"optimizer.learning_rate": 2, "epochs": 3}


@pytest.fixture(scope="module")
def uncut(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("uncut")
    pdlm.train(small_config(corpus, FIELDS), workdir)
    return workdir


def test_a_run_cut_into_three_boxes_ends_like_an_uncut_one(
    corpus, uncut, tmp_path, cli, monkeypatch
):
    tick_hours(monkeypatch)
    flags = [*train_flags(corpus, tmp_path, FIELDS), "--json"]
    for hours in (4, 12):
        status, out, err = cli(*flags, f"--max_minutes={60 * hours}")
        progress = latest(tmp_path).progress
        assert (status, json.loads(out)) == (0, {})
        assert progress.cursor > 0 and not (tmp_path / "results.json").exists()
        assert f"step {progress.step} of {latest(uncut).progress.step}" in err
        assert "Run the same command to continue" in err
        assert RunFolder(tmp_path).find_progress()["step"] == progress.step
    status, out, _ = cli(*flags, "--max_minutes=6000")
    assert (status, json.loads(out)) == (0, results(uncut))
    assert_same_run(tmp_path, uncut)


@pytest.mark.slow
def test_a_box_may_end_between_the_last_step_and_its_validation(
    corpus, uncut, tmp_path, monkeypatch
):
    tick_hours(monkeypatch)
    config, first_epoch = small_config(corpus, FIELDS), metrics(uncut)[0]["step"]
    while RunFolder(tmp_path).checkpoints.steps()[:1] != [first_epoch]:
        assert pdlm.train(config, tmp_path, max_minutes=90) == {}  # one dispatch
    assert metrics(tmp_path) == []
    with pytest.raises(UserError, match="too short"):
        pdlm.train(config, tmp_path, max_minutes=90)
    note = RunFolder(tmp_path).checkpoints.path(first_epoch) / "note.txt"
    note.write_text("mine")
    assert pdlm.train(config, tmp_path) == results(uncut)
    assert_same_run(tmp_path, uncut)
    assert [path.read_text() for path in tmp_path.rglob("note.txt")] == ["mine"]


def test_a_box_too_short_for_one_step_says_so(corpus, tmp_path, cli):
    status, out, err = cli(*train_flags(corpus, tmp_path), "--max_minutes=0.001")
    assert (status, out) == (1, "") and "max_minutes=0.001 is too short for one step" in err
    assert not RunFolder(tmp_path).holds_work()


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), float("inf"), "5"])
def test_a_length_of_time_is_needed(corpus, tmp_path, minutes):
    with pytest.raises(UserError, match=r"max_minutes.*above 0"):
        pdlm.train(small_config(corpus), tmp_path / "run", max_minutes=minutes)
    assert not (tmp_path / "run").exists()


def test_a_box_keeps_time_to_save_and_to_compile(monkeypatch):
    now = [0]
    monkeypatch.setattr(time_box, "monotonic", lambda: now[0])
    with time_box.counted_from_now():
        now[0] = 10  # imports
        with time_box.limited(1):
            time_box.reserve(20)
            time_box.note_compilation(15)
            now[0] = 30
            assert not time_box.is_short_of_time() and time_box.is_short_of_time(to_compile=True)
            now[0] = 40
            assert time_box.is_short_of_time()
    assert not time_box.is_short_of_time()
