"""The model that a study starts from, or learns from, may move but not change."""

import json
import shutil

import pytest

import pdlm
from pdlm import kinds
from pdlm.study.search import trials
from tests.release.folders import STORED, unpack, write_corpora
from tests.study import pretend
from tests.support import small_config

FIELDS = ["init_from", "distill.teacher"]


@pytest.fixture(scope="module")
def other(corpus, tmp_path_factory):
    """A run with the shape and the words of `trained`, and other weights."""
    workdir = tmp_path_factory.mktemp("other")
    pdlm.train(small_config(corpus, {"max_steps": 1}), workdir)
    return workdir


@pytest.fixture
def source(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "source")


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "study"


def replace(source, other):
    shutil.rmtree(source)
    shutil.copytree(other, source)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("field", FIELDS)
def test_other_weights_are_refused_and_change_nothing(
    field, corpus, source, other, workdir, pretended
):
    pdlm.sweep(small_config(corpus, {field: source}), workdir, grid={"seed": [0]})
    replace(source, other)
    before = contents(workdir)
    for fields, seeds in [({}, [1]), ({"epochs": 3}, [0]), ({field: other}, [1])]:
        config = small_config(corpus, {field: source} | fields)
        with pytest.raises(pdlm.UserError, match=f"weights of {field}=.* have changed"):
            pdlm.sweep(config, workdir, grid={"seed": seeds})
    assert contents(workdir) == before


@pytest.mark.parametrize("field", FIELDS)
def test_a_moved_model_is_taken_under_its_new_path(field, corpus, source, workdir, pretended):
    first = pdlm.sweep(small_config(corpus, {field: source}), workdir, grid={"seed": [0]})
    moved = source.rename(source.with_name("moved"))
    assert pdlm.sweep(None, workdir) == first
    before = contents(workdir)
    with pytest.raises(pdlm.UserError, match=f"{field}=.* is gone"):
        pdlm.sweep(None, workdir, grid={"seed": [1]})
    assert contents(workdir) == before

    runs = pdlm.sweep(small_config(corpus, {field: moved}), workdir, grid={"seed": [0, 1]})
    assert [run["status"] for run in runs] == ["finished"] * 2 and len(pretended) == 2


def test_a_model_of_a_grid_may_move_too(corpus, source, other, workdir, pretended):
    pdlm.sweep(small_config(corpus), workdir, grid={"init_from": [source, other]})
    moved = source.rename(source.with_name("moved"))
    runs = pdlm.sweep(None, workdir, grid={"init_from": [moved, other], "seed": [0, 1]})
    assert [run["fields"]["init_from"] for run in runs] == [str(moved), str(other)] * 2
    assert len(pretended) == 4


def test_a_sweep_stops_where_its_model_was_replaced(corpus, source, other, workdir, monkeypatch):
    def train_and_replace(config, path):
        results = pretend.fit(config, path)
        replace(source, other)
        return results

    monkeypatch.setattr(kinds, "train", train_and_replace)
    with pytest.raises(pdlm.UserError, match="weights of init_from"):
        pdlm.sweep(small_config(corpus, {"init_from": source}), workdir, grid={"seed": [0, 1]})
    assert pdlm.status(workdir)["counts"] == {"finished": 1, "pending": 1}


def test_a_search_keeps_to_its_model(corpus, source, other, workdir, monkeypatch):
    def search(model, seeds):
        config = small_config(corpus, {"init_from": model})
        return pdlm.search(config, workdir, budget=2, seeds=seeds)

    monkeypatch.setattr(trials, "fit", lambda config, path, splits: pretend.fit(config, path))
    first = search(source, 2)
    before = contents(workdir)
    with pytest.raises(pdlm.UserError, match="weights of init_from"):
        search(other, 3)
    assert contents(workdir) == before
    assert search(source.rename(source.with_name("moved")), 2) == first


def test_a_sweep_of_an_earlier_release_knows_its_teacher_by_its_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpora()
    unpack(STORED / "version-1" / "student")
    record = json.loads((tmp_path / "student" / "config.json").read_bytes())
    point = {"name": "only", "fields": {}, "corpus": record["corpus"]["checksum"]}
    plan = {"format_version": 1, "base": record, "studies": [], "search": None, "points": [point]}
    shutil.move("student", "sweep/runs/only")
    (tmp_path / "sweep/study.json").write_text(json.dumps(plan | {"followers": [], "released": []}))

    moved = (tmp_path / "llama").rename(tmp_path / "moved")
    fields = {"distill.teacher": moved, "data.tokenizer": moved}
    config = pdlm.load_config("sweep/runs/only/config.json", fields)
    assert [run["status"] for run in pdlm.sweep(config, "sweep")] == ["finished"]
