"""All runs of a sweep or a search are on one corpus, whatever happens to its files."""

import json
import re
import shutil

import pytest

import pdlm
from pdlm import kinds
from pdlm.study.folder import StudyFolder
from pdlm.study.report import figures
from pdlm.study.search import trials
from tests import support
from tests.study import pretend
from tests.support import small_config

SEEDS = {"seed": [0, 1, 2]}


@pytest.fixture
def text(tmp_path):
    """A corpus that the test may edit."""
    return support.write_corpus(tmp_path / "text")


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "work"


def edit(corpus):
    support.write_corpus(corpus, train=support.toy_text(200, seed=9))


def statuses(workdir):
    folder = StudyFolder(workdir)
    return [folder.status(point) for point in folder.plan().points]


@pytest.mark.parametrize("rates", [(), (0.01,)])
def test_a_sweep_stops_where_its_corpus_was_edited_and_goes_on_once_it_is_back(
    text, workdir, monkeypatch, rates
):
    def train_and_edit(config, path):
        results = pretend.fit(config, path)
        edit(text)
        return results

    monkeypatch.setattr(kinds, "train", train_and_edit)
    with pytest.raises(pdlm.UserError, match=re.escape(f"data.source={text} is not what")):
        pdlm.sweep(small_config(text), workdir, grid=SEEDS, rates=rates)
    assert statuses(workdir) == ["finished", "pending", "pending"]

    support.write_corpus(text)
    monkeypatch.setattr(kinds, "train", pretend.fit)
    assert [run["status"] for run in pdlm.sweep(None, workdir)] == ["finished"] * 3


def test_a_run_that_read_the_edited_corpus_is_refused_by_name(text, workdir, monkeypatch):
    def edit_and_train(config, path):
        if config.seed == 1:
            edit(text)
        return pretend.fit(config, path)

    monkeypatch.setattr(kinds, "train", edit_and_train)
    with pytest.raises(pdlm.UserError, match="seed=1 was trained on other text"):
        pdlm.sweep(small_config(text), workdir, grid=SEEDS)
    support.write_corpus(text)
    with pytest.raises(pdlm.UserError, match="seed=1 was trained on other text"):
        pdlm.sweep(None, workdir)

    shutil.rmtree(workdir / "runs" / "exact-kl,seed=1")
    monkeypatch.setattr(kinds, "train", pretend.fit)
    assert [run["status"] for run in pdlm.sweep(None, workdir)] == ["finished"] * 3


def test_a_search_stops_where_its_corpus_was_edited(text, workdir, monkeypatch):
    def train_and_edit(config, path, splits):
        pretend.fit(config, path)
        edit(text)

    monkeypatch.setattr(trials, "fit", train_and_edit)
    with pytest.raises(pdlm.UserError, match=re.escape(f"data.source={text} is not what")):
        pdlm.search(small_config(text, {"max_steps": 24}), workdir)
    assert [path.name for path in (workdir / "runs").iterdir()] == ["exact-kl,seed=0"]


@pytest.mark.parametrize("seeds", [[0, 1], [5]])
def test_without_its_plan_a_sweep_refuses_other_text(text, workdir, pretended, seeds):
    pdlm.sweep(small_config(text), workdir, grid={"seed": [0]})
    (workdir / "study.json").unlink()
    edit(text)
    with pytest.raises(pdlm.UserError, match=r"other text: data\.source="):
        pdlm.sweep(small_config(text), workdir, grid={"seed": seeds})
    with pytest.raises(pdlm.UserError, match=r"other text: data\.source="):
        pdlm.search(small_config(text), workdir)
    assert len(pretended) == 1 and not (workdir / "study.json").exists()


def test_without_its_plan_a_sweep_takes_back_only_runs_of_the_same_config(text, workdir, pretended):
    pdlm.sweep(small_config(text), workdir, grid=SEEDS)
    (workdir / "study.json").unlink()
    with pytest.raises(pdlm.UserError, match=r"seed=0 holds .* model\.features=8 \(was 16\)"):
        pdlm.sweep(small_config(text, {"model.features": 8}), workdir, grid=SEEDS)
    assert len(pdlm.sweep(small_config(text), workdir, grid=SEEDS)) == len(pretended) == 3


def test_a_lost_plans_failure_does_not_settle_a_new_run(text, workdir, pretended):
    config = small_config(text, {"optimizer.learning_rate": 9})
    assert pdlm.sweep(config, workdir, grid={"seed": [0]})[0]["status"] == "diverged"
    (workdir / "study.json").unlink()
    assert pdlm.sweep(small_config(text), workdir, grid={"seed": [0]})[0]["status"] == "finished"


@pytest.mark.parametrize("is_in_plan", [False, True])
def test_a_report_leaves_out_a_run_on_other_text(text, workdir, pretended, monkeypatch, is_in_plan):
    monkeypatch.setattr(figures, "plots", lambda setting: [])
    pdlm.sweep(small_config(text), workdir, grid=SEEDS)
    edit(text)
    pretend.fit(small_config(text, {"seed": 2}), workdir / "runs" / "exact-kl,seed=2")
    if is_in_plan:  # as pdlm 0.1 stored a point that it added after the edit
        plan = json.loads((workdir / "study.json").read_text())
        plan["points"][2]["corpus"] = pdlm.prepare(small_config(text))["checksum"]
        (workdir / "study.json").write_text(json.dumps(plan))

    page = pdlm.report(workdir)
    assert "1 of 3 runs, first exact-kl,seed=2, had other text" in page.read_text(encoding="utf-8")
    # Seeds 0 and 1 have the perplexities 100 and 101.
    assert r"2 & 100.5 $\pm$ 0.7" in (page.parent / "tables" / "objectives.tex").read_text()


def test_a_sweep_of_an_earlier_release_keeps_reading_a_table_as_prose(tmp_path, workdir, pretended):
    table = tmp_path / "text.csv"
    rows = [f"{line},label\n" for line in support.toy_text(200, seed=0).splitlines()]
    table.write_text("".join(["text,label\n", *rows]), encoding="utf-8")
    as_prose = small_config(table, {"data.format": "text"})
    pdlm.sweep(as_prose, workdir, grid={"seed": [0]})
    plan = json.loads((workdir / "study.json").read_text())
    del plan["base"]["data"]["format"]  # pdlm 0.1 had no such field.
    (workdir / "study.json").write_text(json.dumps(plan))

    pdlm.sweep(small_config(table), workdir, grid={"seed": [0, 1], "data.min_count": [1, 2]})
    assert [config.data.read_as for config in pretended] == [None, "0.1", "0.1", "0.1"]
    assert pdlm.prepare(as_prose)["checksum"] != pdlm.prepare(small_config(table))["checksum"]
