"""Raising a limit, such as `epochs`, on a whole sweep."""

import csv
import json
import shutil

import pytest

import pdlm
from pdlm import kinds
from pdlm.study.folder import StudyFolder
from pdlm.study.points import RATE
from tests import support
from tests.release.folders import STORED, write_corpora
from tests.study import pretend
from tests.support import small_config

SEEDS = {"seed": [0, 1]}


def report_rows(workdir):
    with pdlm.report(workdir).with_name("runs.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_old_and_new_runs_end_like_runs_that_were_long_from_the_start(corpus, tmp_path):
    fields = {"epochs": 1, "optimizer.schedule": "cosine", "optimizer.horizon": 2}
    grid = {"loss.divergence": ["beta"], "loss.power": [1, 1.1]}
    pdlm.sweep(small_config(corpus, fields), tmp_path / "sweep", grid=grid)
    longer = small_config(corpus, fields | {"epochs": 2})
    runs = pdlm.sweep(longer, tmp_path / "sweep", grid=grid | SEEDS)

    for seed, run in [(0, runs[0]), (1, runs[2])]:
        alone = small_config(corpus, fields | {"epochs": 2, "seed": seed})
        expected = pdlm.train(alone, tmp_path / f"alone-{seed}")
        assert run["results"]["valid"]["step"] == expected["valid"]["step"]
        for split in ("valid", "test"):
            got = run["results"][split]["perplexity"]
            assert got == pytest.approx(expected[split]["perplexity"], rel=1e-3)

    # The kl run's temperature curve is that of its new best checkpoint.
    first = tmp_path / "sweep" / "runs" / runs[0]["name"]
    curve = json.loads((first / "temperatures.json").read_bytes())
    assert {result["step"] for result in curve} == {support.metrics(first)[1]["step"]}


@pytest.mark.slow
def test_raising_a_limit_that_does_not_end_the_runs_takes_no_step(corpus, tmp_path):
    before = pdlm.sweep(small_config(corpus, {"max_steps": 3}), tmp_path, grid={"seed": [0]})
    after = pdlm.sweep(small_config(corpus, {"max_steps": 3, "epochs": 9}), tmp_path)
    assert after[0]["status"] == "finished"
    assert after[0]["results"]["valid"]["step"] == before[0]["results"]["valid"]["step"] == 3
    [unlimited] = pdlm.sweep(small_config(corpus, {"max_steps": 5, "epochs": 9}), tmp_path)
    assert support.metrics(tmp_path / "runs" / unlimited["name"])[-1]["step"] == 5


@pytest.mark.slow
def test_a_sweep_of_the_first_release_can_be_raised(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    write_corpora()
    shutil.copytree(STORED / "version-1" / "sweep", "sweep")
    status, out, err = cli("sweep", "--workdir=sweep", "--config.epochs=2", "--json")
    assert status == 0, err
    finished = [run["name"] for run in json.loads(out) if run["status"] == "finished"]
    assert len(finished) >= 6
    for name in finished:
        assert [row["epoch"] for row in support.metrics(tmp_path / "sweep/runs" / name)] == [1, 2]


def test_the_same_command_raises_once(corpus, tmp_path, pretended, cli):
    flags = ["sweep", *support.train_flags(corpus, tmp_path)[1:], "--grid=seed=0,1"]
    cli(*flags)
    status, _, err = cli(*flags, "--config.epochs=5")
    assert status == 0 and "Raising epochs from 2 to 5" in err
    status, _, err = cli(*flags, "--config.epochs=5")
    assert status == 0 and "Raising" not in err
    assert [(c.seed, c.epochs, c.optimizer.horizon) for c in pretended[2:]] == [
        (0, 5, 2),
        (1, 5, 2),
    ]
    assert "epochs=2 (was 5)" in cli(*flags)[2]


@pytest.mark.slow
def test_a_run_that_has_not_caught_up_is_not_finished(corpus, tmp_path, pretended, monkeypatch):
    def stop_at_seed_1(config, workdir, **options):
        if config.seed == 1:
            raise KeyboardInterrupt
        return pretend.fit(config, workdir)

    pdlm.sweep(small_config(corpus), tmp_path, grid=SEEDS)
    monkeypatch.setattr(kinds, "train", stop_at_seed_1)
    with pytest.raises(KeyboardInterrupt):
        pdlm.sweep(small_config(corpus, {"epochs": 3}), tmp_path)
    rows = report_rows(tmp_path)
    assert [row["status"] for row in rows] == ["finished", "started"]
    assert [bool(row["test_perplexity"]) for row in rows] == [True, False]


def test_the_best_rate_is_chosen_again(corpus, tmp_path, pretended, monkeypatch):
    def favour_the_higher_rate(config, workdir, **options):
        results = pretend.fit(config, workdir)
        results["valid"]["tempered_perplexity"] = 1 / config.optimizer.learning_rate
        (workdir / "results.json").write_text(json.dumps(results))
        return results

    def seeds_and_rates(runs):
        assert {run["status"] for run in runs} == {"finished"}
        return [(r["fields"].get("seed", 0), r["fields"].get(RATE, 0.01)) for r in runs]

    options = {"grid": SEEDS, "rates": [0.01, 0.02]}
    pdlm.sweep(small_config(corpus), tmp_path, **options)
    runs = pdlm.sweep(small_config(corpus, {"epochs": 3}), tmp_path, **options)
    assert seeds_and_rates(runs) == [(0, 0.01), (0, 0.02), (1, 0.01)]
    monkeypatch.setattr(kinds, "train", favour_the_higher_rate)
    runs = pdlm.sweep(small_config(corpus, {"epochs": 4}), tmp_path)
    assert seeds_and_rates(runs) == [(0, 0.01), (0, 0.02), (1, 0.01), (1, 0.02)]
    assert StudyFolder(tmp_path).plan().pending == []


@pytest.mark.parametrize(
    ("grid", "fields", "message"),
    [
        ({"epochs": [1, 2]}, {"epochs": 3}, "set epochs themselves"),
        (SEEDS, {"epochs": 3, "window": 5}, r"settings: window=5 \(was 10\)\."),
        (SEEDS, {"epochs": 3, "optimizer.horizon": 3}, r"horizon=3 \(was 2\)"),
        (SEEDS, {"max_steps": 1000}, r"max_steps=1000 \(was None\)"),
    ],
)
def test_a_refused_raise_changes_nothing(corpus, tmp_path, pretended, grid, fields, message):
    pdlm.sweep(small_config(corpus), tmp_path, grid=grid)
    before = (tmp_path / "study.json").read_bytes()
    with pytest.raises(pdlm.UserError, match=message):
        pdlm.sweep(small_config(corpus, fields), tmp_path)
    assert (tmp_path / "study.json").read_bytes() == before and len(pretended) == 2


@pytest.mark.parametrize(
    ("schedule", "cause"), [("linear", "past the end"), ("constant", "no checkpoint")]
)
def test_a_raise_that_a_run_would_refuse_changes_nothing(
    corpus, tmp_path, pretended, schedule, cause
):
    fields = {"optimizer.schedule": schedule}
    runs = pdlm.sweep(small_config(corpus, fields), tmp_path, grid=SEEDS)
    shutil.rmtree(tmp_path / "runs" / runs[1]["name"] / "checkpoints")
    with pytest.raises(pdlm.UserError, match=cause):
        pdlm.sweep(small_config(corpus, fields | {"epochs": 3}), tmp_path)
    assert pdlm.sweep(None, tmp_path) == runs and len(pretended) == 2
