"""Where `pdlm export` writes, and what it refuses to."""

from pathlib import Path

import pytest

import pdlm
from pdlm.language import exporting
from tests.language.tiny_models import tuning

GCE = {"loss.divergence": "gce", "loss.power": 0.3, "max_steps": 2}


@pytest.fixture(scope="module")
def run(tiny, corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("to_export")
    pdlm.train(tuning(tiny["gpt2"], corpus, GCE), workdir)
    return workdir


def test_a_fine_tuning_is_exported_as_it_was_trained(run, tmp_path):
    (exported,) = pdlm.load(model=pdlm.export(run, tmp_path / "model")).score("w1 w2 w3")
    (as_trained,) = pdlm.load(run).score("w1 w2 w3", calibrated=False)
    assert exported["log_prob"] == pytest.approx(as_trained["log_prob"], rel=1e-5)


def test_an_empty_folder_is_filled_and_not_replaced(run, tmp_path, monkeypatch):
    """A shell may stand in it, and a mount point cannot be replaced at all."""
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat().st_ino
    pdlm.export(run, ".")
    assert Path("config.json").exists() and tmp_path.stat().st_ino == before


def test_what_a_killed_export_left_is_cleared_away(run, tmp_path):
    (left := tmp_path / ".files.0123abcd.partial").mkdir()
    (left / "model.safetensors").write_bytes(b"half")
    pdlm.export(run, tmp_path)
    assert not left.exists() and (tmp_path / "config.json").exists()


def test_a_failure_names_its_cause_and_leaves_nothing(run, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(exporting, "save_model", refuse)
    with pytest.raises(pdlm.UserError, match="Permission denied") as error:
        pdlm.export(run, tmp_path / "model")
    assert "space" not in str(error.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_a_temperature_past_float32_is_refused(run, tmp_path, temperature):
    with pytest.raises(pdlm.UserError, match=r"temperature=.* is not valid"):
        pdlm.export(run, tmp_path / "model", temperature=temperature)
    with pytest.raises(pdlm.UserError, match=r"temperature=.* is not valid"):
        pdlm.load(run).score("w1", temperature=temperature)
