"""Files are replaced whole or not at all, through links and pipes."""

import os
import stat
from pathlib import Path

import pytest

from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.system import files


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_symbolic_link_is_written_through(tmp_path, target_exists):
    target, link = tmp_path / "disk" / "vectors.txt", tmp_path / "link.txt"
    if target_exists:
        files.write_bytes(target, b"old")
    link.symlink_to("disk/vectors.txt")
    files.write_bytes(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"


def test_a_named_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    files.write_bytes(pipe, b"content")
    assert os.read(reader, 100) == b"content" and pipe.is_fifo()
    os.close(reader)


def test_standard_output_keeps_what_was_written_before(tmp_path, capfd):
    (link := tmp_path / "out.txt").symlink_to("/dev/stdout")
    os.write(1, b"before ")
    files.write_bytes(link, b"content")
    os.write(1, b" after")
    assert capfd.readouterr().out == "before content after"


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "private").write_bytes(b"old")
    path.chmod(0o600)
    files.write_bytes(path, b"new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (0o600, b"new")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="full"), files.atomically(path) as scratch:
        scratch.write_bytes(b"half")
        raise OSError("full")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_only_our_own_scratch_files_are_cleared(tmp_path):
    for name in (".config.json.0123abcd.partial", ".notes.draft.partial"):
        (tmp_path / name).touch()
    files.remove_partials(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".notes.draft.partial"]


@pytest.mark.parametrize(
    "address", ["gs://bucket/run", Path("s3://bucket/run"), "HDFS://name/run", "me@node:/run"]
)
def test_an_address_is_refused(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"--workdir.*Mount the bucket"):
        RunFolder(address)
    with pytest.raises(UserError, match="Mount the bucket"):
        files.write_bytes(Path(address), b"")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["runs/12:30/a", "power:1.1", "/mnt/gs:/run"])
def test_a_colon_alone_makes_no_address(name):
    assert files.local_path(name) == Path(name)
