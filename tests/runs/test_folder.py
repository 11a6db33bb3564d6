"""A run folder agrees with the command that reopens it, and keeps what it holds."""

import errno
import json
import os
import shutil

import pytest

import pdlm
from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.runs.checkpoints import Checkpoints
from pdlm.system import files
from tests.support import assert_same, metrics, results

PARTS = {"checkpoints", "metrics.jsonl", "results.json", "vocabulary.json", "config.json"}


def delete(folder, names):
    for name in names:
        files.remove(folder / name)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def config_of(run, **fields):
    return pdlm.load_config(run / "config.json", fields)


@pytest.mark.parametrize(
    "deleted",
    [
        *({name} for name in sorted(PARTS)),
        *(
            PARTS - {"config.json", name}
            for name in ("checkpoints", "metrics.jsonl", "results.json")
        ),
    ],
    ids=lambda names: "+".join(sorted(names)),
)
def test_another_seed_is_refused_whichever_files_are_left(trained, run_copy, deleted):
    delete(run_copy, deleted)
    before = contents(run_copy)
    with pytest.raises(UserError, match=r"seed=7|no config\.json"):
        pdlm.train(config_of(trained, seed=7), run_copy)
    assert contents(run_copy) == before


def test_without_checkpoints_a_run_stays_finished_and_cannot_grow(trained, run_copy):
    shutil.rmtree(run_copy / "checkpoints")
    before = contents(run_copy)
    assert pdlm.train(config_of(trained), run_copy) == results(trained)
    with pytest.raises(UserError, match=r"no checkpoint.*--workdir"):
        pdlm.train(config_of(trained, epochs=4), run_copy)
    assert contents(run_copy) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "vocabulary.json", "results.json"])
def test_the_same_command_restores_a_deleted_file(trained, run_copy, name):
    delete(run_copy, [name])
    pdlm.train(config_of(trained), run_copy)
    assert_same(results(run_copy), results(trained))
    assert metrics(run_copy) == metrics(trained)
    assert RunFolder(run_copy).vocabulary().words == RunFolder(trained).vocabulary().words


def no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_at_the_start_of_an_extension_leaves_a_finished_run(
    trained, run_copy, monkeypatch
):
    monkeypatch.setattr(files, "write_bytes", no_space)
    with pytest.raises(UserError, match="No space"):
        pdlm.train(config_of(trained, epochs=4), run_copy)
    assert RunFolder(run_copy).find_results() == results(trained)
    assert RunFolder(run_copy).record().config.epochs == 3


@pytest.mark.parametrize("failing", [(Checkpoints, "save"), (RunFolder, "write_results")])
def test_old_results_stay_but_are_not_the_extended_runs(trained, run_copy, monkeypatch, failing):
    longer = config_of(trained, epochs=4)
    with monkeypatch.context() as patch, pytest.raises((UserError, OSError), match="No space"):
        patch.setattr(*failing, no_space)
        pdlm.train(longer, run_copy)
    assert results(run_copy) == results(trained) and RunFolder(run_copy).find_results() is None
    extended = pdlm.train(longer, run_copy)
    assert extended["valid"]["step"] == metrics(run_copy)[3]["step"]
    assert RunFolder(run_copy).find_results() == extended


def test_an_edited_file_is_kept_when_the_run_is_extended(trained, run_copy, capsys):
    edited = json.dumps(results(run_copy) | {"note": "table 2"})
    (run_copy / "results.json").write_text(edited)
    pdlm.train(config_of(trained, epochs=4), run_copy)
    (copy,) = run_copy.glob("edited-*")
    assert copy.read_text() == edited and str(copy) in capsys.readouterr().err


def test_a_workdir_whose_name_is_not_utf8_gets_a_message(tmp_path, cli):
    status, _, err = cli("evaluate", f"--workdir={tmp_path / os.fsdecode(b'caf' + bytes([233]))}")
    assert status == 1 and "--workdir" in err and "not UTF-8" in err
