"""Sweeps and searches whose runs train together, and in boxes of time."""

import json
import re
import time

import flax.linen as nn
import jax.numpy as jnp
import pytest

import pdlm
from pdlm.study import company
from pdlm.study.company import _default as device_default
from pdlm.study.folder import StudyFolder
from pdlm.system import memory
from pdlm.training import population
from tests import support
from tests.support import assert_close_run, small_config
from tests.training.test_together import ADAMW, ASGD

RATE = "optimizer.learning_rate"


@pytest.fixture
def groups(monkeypatch):
    """The names of the runs of each population. They train, unless `fit_together` is replaced."""
    seen, train = [], company.Company.train

    def noting(self, runs, *others):
        seen.append([path.name for _, path in runs])
        train(self, runs, *others)

    monkeypatch.setattr(company.Company, "train", noting)
    return seen


def flags(corpus, workdir, fields=None):
    return support.train_flags(corpus, workdir, fields)[1:]


def statuses(runs):
    return [run["status"] for run in runs]


def test_points_of_other_shapes_form_groups_of_their_own(
    corpus, tmp_path, groups, pretended, monkeypatch
):
    def fit_together(runs, splits, on_end):
        for index, run in enumerate(runs):
            on_end(index, pdlm.kinds.train(*run))

    monkeypatch.setattr(company, "fit_together", fit_together)
    grid = {"seed": [0, 1, 2, 3], "model.features": [8, 12]}
    runs = pdlm.sweep(small_config(corpus), tmp_path, grid=grid, together=3)
    assert statuses(runs) == ["finished"] * 8 and len(pretended) == 8
    widths = [{re.search(r"features=(\d+)", name)[1] for name in group} for group in groups]
    assert [len(group) for group in groups] == [3, 3] and widths == [{"8"}, {"12"}]

    monkeypatch.setenv("PDLM_WORKERS", "4")  # So each takes two of the eight.
    pdlm.sweep(small_config(corpus), tmp_path / "shared", grid=grid, together=3)
    assert len(groups[2]) == 2


@pytest.mark.parametrize(("preset", "on_cpu"), [("small", 8), ("tiny", 1), ("paper_ptb", 1)])
def test_the_default_depends_on_the_device(preset, on_cpu, monkeypatch):
    for backend, expected in {"cpu": on_cpu, "gpu": 32}.items():
        monkeypatch.setattr("jax.default_backend", lambda backend=backend: backend)
        assert device_default(pdlm.load_config(preset)) == expected


@pytest.mark.slow
def test_a_diverged_member_is_recorded_and_kl_gets_its_curve(corpus, tmp_path, groups):
    grid = {RATE: [0.01, 1e30], "loss.power": [1, 1.2], "loss.divergence": ["beta"]}
    runs = pdlm.sweep(small_config(corpus, {"epochs": 1}), tmp_path, grid=grid, together=4)
    assert [len(group) for group in groups] == [4]
    assert statuses(runs) == ["finished", "finished", "diverged", "diverged"]
    assert [path.parent.name for path in tmp_path.glob("runs/*/temperatures.json")] == [
        runs[0]["name"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fields", [ADAMW, ASGD | {"random_windows": False}], ids=["adamw", "asgd"])
def test_a_killed_population_ends_as_its_members_do_alone(corpus, tmp_path, fields):
    rate = small_config(corpus, fields).optimizer.learning_rate / 4
    fields = fields | {"epochs": 6, "checkpoint_minutes": 1e-4}
    grid = ["--grid=seed=0,1", f"--grid={RATE}={rate},{rate / 3}"]
    command = ["sweep", *flags(corpus, tmp_path / "together", fields), *grid, "--together=4"]
    process = support.start(command)
    try:
        while process.poll() is None and not any(
            path.stat().st_size for path in tmp_path.glob("together/runs/*/metrics.jsonl")
        ):
            time.sleep(0.01)
    finally:
        process.kill()
        process.communicate()
    assert not list(tmp_path.glob("together/runs/*/results.json"))
    _, notes = support.finish(support.start(command))
    assert "These 4 runs train together" in notes and "Resuming from step" in notes

    support.finish(
        support.start(["sweep", *flags(corpus, tmp_path / "alone", fields), *grid, "--together=1"])
    )
    names = [path.name for path in (tmp_path / "alone" / "runs").iterdir()]
    assert len(names) == 4
    for name in names:
        assert_close_run(tmp_path / "together" / "runs" / name, tmp_path / "alone" / "runs" / name)


@pytest.mark.slow
def test_too_many_are_refused_if_asked_for_and_otherwise_lowered(
    corpus, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(memory, "capacity", lambda: 600_000)
    monkeypatch.setattr(company, "_default", lambda config: 32)
    population._program.cache_clear()
    seeds = ",".join(map(str, range(12)))
    command = ["sweep", *flags(corpus, tmp_path, {"max_steps": 1}), f"--grid=seed={seeds}"]
    status, _, err = cli(*command, "--together=12")
    fitting = re.fullmatch(
        r"Error: 12 of these runs.*Give --together=(\d+)\.", err.splitlines()[-1]
    )
    assert status == 1 and not list(tmp_path.glob("runs/*/config.json"))

    status, out, err = cli(*command)
    assert status == 0 and "12 finished" in out
    assert f"These {fitting[1]} runs train together" in err


@pytest.mark.slow
def test_a_model_that_cannot_be_vmapped_trains_alone(corpus, tmp_path, cli, own_registry):
    class Branching(nn.Module):
        config: pdlm.Config

        def initial_state(self, batch):
            return jnp.zeros((batch, 1))

        def __call__(self, tokens, state):
            scale = 2 if self.config.optimizer.learning_rate > 0.015 else 1
            return scale * tokens.vectors, state

    pdlm.register(pdlm.causal_kind("branching", Branching))
    fields = {"model.kind": "branching", "max_steps": 2}
    status, out, err = cli(
        "sweep", *flags(corpus, tmp_path, fields), f"--grid={RATE}=0.01,0.02", "--together=2"
    )
    assert status == 0 and "2 finished" in out and "one at a time" in err


@pytest.mark.parametrize("command", ["sweep", "search"])
@pytest.mark.parametrize("flag", ["together=0", "together=-2", "max_minutes=0"])
def test_bad_values_are_refused_and_leave_no_folder(corpus, tmp_path, cli, command, flag):
    grid = ["--grid=seed=0,1"] * (command == "sweep")
    status, _, err = cli(command, *flags(corpus, tmp_path / "new"), *grid, f"--{flag}")
    assert status == 1 and flag in err and not (tmp_path / "new").exists()


def test_a_sweep_goes_on_from_box_to_box(corpus, tmp_path, cli, monkeypatch):
    support.tick_hours(monkeypatch)
    command = ["sweep", *flags(corpus, tmp_path), "--grid=seed=0,1", "--together=1"]
    status, _, err = cli(*command, "--max_minutes=1")
    assert status == 1 and "too short" in err

    status, out, err = cli(*command, f"--max_minutes={12 * 60}")
    assert status == 0 and "1 started, 1 pending" in out and "Other workers" not in out
    assert re.search(r"The time is up\. The run \S+ is at step \d+ of", err)
    boxes = 1
    while "2 finished" not in out:
        status, out, _ = cli(*command, f"--max_minutes={30 * 60}")
        boxes += 1
        assert status == 0 and boxes < 20
    pdlm.train(small_config(corpus, {"seed": 1}), tmp_path / "uncut")
    support.assert_same_run(tmp_path / "runs" / "exact-kl,seed=1", tmp_path / "uncut")


@pytest.mark.slow
def test_workers_keep_to_the_time_box(corpus, tmp_path):
    config = small_config(corpus, {"epochs": 100_000})
    runs = pdlm.sweep(
        config, tmp_path, grid={"seed": [0, 1, 2, 3]}, workers=2, together=4, max_minutes=1
    )
    assert statuses(runs) == ["started"] * 4
    for log in (tmp_path / "logs").iterdir():
        assert "These 2 runs train together" in log.read_text()
        assert "The time is up" in log.read_text()


@pytest.mark.slow
def test_a_search_in_rounds_and_boxes_gives_the_verdict_of_an_uncut_one(
    corpus, tmp_path, groups, monkeypatch
):
    monkeypatch.setattr("pdlm.study.search.rounds.of_kl", lambda *_: [])  # so that gamma wins
    config = small_config(corpus, {"epochs": 1})
    options = {"budget": 4, "seeds": 2, "families": ["gamma"], "together": 3}
    uncut = pdlm.search(config, tmp_path / "uncut", **options)
    assert len(groups[0]) == 3 and len(uncut["confirmation"]) == 2
    assert {"kl" in name for name in groups[-1]} == {True, False}

    support.tick_hours(monkeypatch)
    found = pdlm.search(config, tmp_path / "cut", **options, max_minutes=40 * 60)
    assert "verdict" not in found
    # The size of a round is the folder's, however many now train at once.
    found = pdlm.search(None, tmp_path / "cut", together=1)
    assert StudyFolder(tmp_path / "cut").plan().search["round_size"] == 3
    assert found == json.loads((tmp_path / "cut" / "search.json").read_text())
    assert [trial["name"] for trial in found["trials"]] == [
        trial["name"] for trial in uncut["trials"]
    ]
    for record, expected in zip(found["confirmation"], uncut["confirmation"], strict=True):
        assert record == pytest.approx(expected, rel=1e-3, abs=1e-4)
