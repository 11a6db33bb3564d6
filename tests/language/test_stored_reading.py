"""A run that pdlm 0.1 trained keeps the reading of its files, even a mistaken one."""

import json
import shutil

import pytest

import pdlm
from tests.conftest import GAMMA
from tests.support import results, small_config

# The names under which pdlm 0.1 read the three files of the toy corpus as plain text.
LAYOUTS = {
    "tables as prose": ("train.csv", "valid.tsv", "test.jl"),
    "a vocabulary as text": ("train_vocab.txt", "valid.bpe", "test.bpe"),
}


@pytest.fixture(params=LAYOUTS)
def source(request, corpus, run_copy, tmp_path):
    """The files of `run_copy`, whose `config.json` is made to look as pdlm 0.1 wrote it."""
    (source := tmp_path / "source").mkdir()
    names = LAYOUTS[request.param]
    for split, name in zip(("train", "valid", "test"), names, strict=True):
        shutil.copy(corpus / f"{split}.txt", source / name)
    if "valid.bpe" in names:
        (source / "train.bpe").write_text("the real te@@ xt\n")
    stored = json.loads((run_copy / "config.json").read_bytes())
    del stored["data"]["format"]
    stored["data"]["source"] = str(source)
    (run_copy / "config.json").write_text(json.dumps(stored))
    return source


@pytest.mark.slow
def test_it_evaluates_and_resumes_with_the_same_command(source, run_copy):
    before = results(run_copy)["test"]["perplexity"]
    assert pdlm.evaluate(run_copy, split="test")["perplexity"] == pytest.approx(before)
    for epochs in (4, 5):  # The first of these writes `config.json` anew.
        found = pdlm.train(small_config(source, GAMMA | {"epochs": epochs}), run_copy)
    model = pdlm.load(run_copy)
    assert model.config.data.format == "legacy" and model.config.epochs == 5
    assert model.evaluate()["perplexity"] == pytest.approx(found["valid"]["perplexity"])


def test_changed_files_are_still_refused(source, run_copy):
    with next(source.glob("test.*")).open("a") as file:
        file.write("one more line\n")
    with pytest.raises(pdlm.UserError, match=r"has changed|no column"):
        pdlm.evaluate(run_copy)
