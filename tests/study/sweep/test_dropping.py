"""Dropping a point that can never run."""

import shutil

import pytest

import pdlm
from pdlm import kinds
from pdlm.study.folder import StudyFolder
from tests import support
from tests.study import pretend
from tests.support import small_config

HOPELESS = "exact-kl,learning_rate=0.01,seed=0"


@pytest.fixture
def stuck(corpus, tmp_path, monkeypatch):
    """A sweep in which the trial of the best rate always fails, and seed 1 waits for it."""

    def fit(config, workdir, **options):
        if config.optimizer.learning_rate == 0.01:
            workdir.mkdir(parents=True, exist_ok=True)
            (workdir / "notes.txt").write_text("mine")
            raise pdlm.UserError("Out of memory.")
        return pretend.fit(config, workdir)

    monkeypatch.setattr(kinds, "train", fit)
    pdlm.sweep(small_config(corpus), tmp_path, grid={"seed": [0, 1]}, rates=[0.01, 0.02, 9])
    return tmp_path


def test_the_sweep_ends_without_a_dropped_point_and_its_report_says_so(stuck, cli):
    status, _, err = cli("sweep", f"--workdir={stuck}")
    assert status == 1 and "--drop=NAME" in err
    for flags in ([f"--drop={HOPELESS}"], [f"--drop={stuck}/runs/{HOPELESS}/"], ["--retry"]):
        status, out, _ = cli("sweep", f"--workdir={stuck}", *flags)
        assert status == 0 and "1 dropped, 2 finished, 1 diverged." in out
    assert "learning_rate=0.02,seed=1" in out
    assert (stuck / "runs" / HOPELESS / "notes.txt").read_text() == "mine"
    page = pdlm.report(stuck).read_text(encoding="utf-8")
    assert "1 dropped" in page and "with --drop. It had failed: Out of memory." in page

    (stuck / "failures" / f"{HOPELESS}.json").unlink()
    assert pdlm.sweep(None, stuck)[0]["status"] == "failed"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("exact-kl,learning_rate=0.01", f"Did you mean {HOPELESS}?"),
        ("", "has no run ''"),
        ("exact-kl,learning_rate=0.02,seed=0", "has finished"),
        ("exact-kl,learning_rate=9.0,seed=0", "has diverged"),
    ],
)
def test_a_wrong_name_drops_nothing(stuck, cli, name, message):
    status, _, err = cli("sweep", f"--workdir={stuck}", f"--drop={HOPELESS}", f"--drop={name}")
    assert status == 1 and message in err and len(err.splitlines()) == 1
    assert pdlm.sweep(None, stuck)[0]["status"] == "failed"


def test_a_point_in_training_is_not_dropped(stuck):
    with StudyFolder(stuck).claims.take(HOPELESS), pytest.raises(pdlm.UserError, match="worker"):
        pdlm.sweep(None, stuck, drop=[HOPELESS])


def test_a_dry_run_only_shows_the_drop(stuck, monkeypatch):
    monkeypatch.setattr("pdlm.study.sweep.timing.Timer.seconds", lambda *arguments: 1.0)
    assert pdlm.sweep(None, stuck, drop=[HOPELESS], dry_run=True)[0]["status"] == "dropped"
    assert pdlm.sweep(None, stuck)[0]["status"] == "failed"


def test_a_point_whose_corpus_is_gone_can_be_dropped(corpus, tmp_path, monkeypatch):
    other = support.write_corpus(tmp_path / "other", train=support.toy_text(100, seed=7))

    def stop(config, workdir, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(kinds, "train", stop)
    with pytest.raises(KeyboardInterrupt):
        pdlm.sweep(small_config(corpus), tmp_path / "sweep", grid={"data.source": [other, corpus]})
    shutil.rmtree(other)
    monkeypatch.setattr(kinds, "train", pretend.fit)
    for drop in (["exact-kl,source=other,seed=0"], []):
        runs = pdlm.sweep(None, tmp_path / "sweep", drop=drop)
        assert [run["status"] for run in runs] == ["dropped", "finished"]
