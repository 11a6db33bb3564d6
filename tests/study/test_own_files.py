"""pdlm replaces and removes only the files that it wrote and that no one has changed."""

import json
import os

import pytest

import pdlm
from pdlm.study.own_files import OwnFiles
from pdlm.system import files


@pytest.fixture
def own(tmp_path):
    return OwnFiles(tmp_path, ".record")


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != ".record"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_untouched_files_are_replaced_or_removed(own, tmp_path):
    own.replace({"a.tex": b"1", "sub/b.tex": b"1"})
    own.replace({"a.tex": b"2"})
    assert contents(tmp_path) == {"a.tex": b"2"}


def test_edited_files_stay_and_new_versions_lie_beside_them(own, tmp_path, capsys):
    own.replace({"a.tex": b"1", "b.tex": b"1"})
    for name in ("a.tex", "b.tex", "c.tex"):
        (tmp_path / name).write_bytes(b"mine")
    mine = contents(tmp_path)
    own.replace({"a.tex": b"2", "c.tex": b"2"})
    assert "b.tex" in capsys.readouterr().err
    own.replace({"a.tex": b"3", "c.tex": b"3"})
    assert contents(tmp_path) == mine | {"a.new.tex": b"3", "c.new.tex": b"3"}

    (tmp_path / "a.new.tex").write_bytes(b"mine too")
    (tmp_path / "c.tex").unlink()
    own.replace({"a.tex": b"4", "c.tex": b"4"})
    assert contents(tmp_path) == mine | {
        "a.new.tex": b"mine too",
        "a.new2.tex": b"4",
        "c.tex": b"4",
    }
    assert own.find("a.tex") == tmp_path / "a.new2.tex"


def test_a_file_is_replaced_again_once_its_edit_is_undone(own, tmp_path):
    own.replace({"a.tex": b"1"})
    (tmp_path / "a.tex").write_bytes(b"mine")
    own.replace({"a.tex": b"2"})
    (tmp_path / "a.tex").write_bytes(b"1")
    own.replace({"a.tex": b"3"})
    assert contents(tmp_path) == {"a.tex": b"3"}


@pytest.mark.parametrize("writes", range(4))
def test_a_crash_leaves_no_file_that_seems_edited(own, tmp_path, monkeypatch, writes):
    own.replace({"a.tex": b"1", "b.tex": b"1", "c.tex": b"1"})
    allowed, write = iter(range(writes)), files.write_bytes

    def write_or_crash(path, content):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_bytes", write_or_crash)
        own.replace({"a.tex": b"2", "b.tex": b"2"})
    own.replace({"a.tex": b"3", "b.tex": b"3"})
    assert contents(tmp_path) == {"a.tex": b"3", "b.tex": b"3"}


def test_files_that_were_recorded_without_checksums_are_never_lost(own, tmp_path):
    ages = {"same.tex": 10, "changes.tex": 10, "goes.tex": 10, "edited.tex": 30}
    for name, time in ages.items():
        (tmp_path / name).write_bytes(b"old")
        os.utime(tmp_path / name, (time, time))
    (tmp_path / ".record").write_text(json.dumps(list(ages)))
    os.utime(tmp_path / ".record", (20, 20))
    for _ in range(2):
        own.replace({"same.tex": b"old", "changes.tex": b"new", "edited.tex": b"new"})
        assert contents(tmp_path) == {
            "same.tex": b"old",
            "changes.tex": b"new",
            "edited.tex": b"old",
            "edited.new.tex": b"new",
            "earlier/changes.tex": b"old",
            "earlier/goes.tex": b"old",
        }


@pytest.mark.parametrize("record", ["{", "7", '["../outside"]', '{"a.tex": 1}'])
def test_a_record_that_cannot_be_read_is_left_alone(own, tmp_path, record):
    (tmp_path / ".record").write_text(record)
    with pytest.raises(pdlm.UserError, match=r"\.record is damaged"):
        own.replace({"a.tex": b"1"})
    assert (tmp_path / ".record").read_text() == record and not contents(tmp_path)
