"""Only damage counts as damage, and only pdlm's own checkpoints are deleted."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from pdlm.errors import UserError
from pdlm.runs.checkpoints import Checkpoints, Progress

STATE = {"params": {"weights": np.arange(3.0)}}


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(STATE, Progress(step=1), None)
    checkpoints.save(STATE, Progress(step=2), Progress(step=1))
    return checkpoints


def wrapped(cause):
    error = Exception("Encountered error while reading array index")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (wrapped(MemoryError()), "Out of memory"),
        (wrapped(ValueError("RESOURCE_EXHAUSTED: Failed to allocate")), "Out of memory"),
        (ValueError("PERMISSION_DENIED: [OS error 13: Permission denied]"), "Permission denied"),
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "Too many open files"),
    ],
)
def test_a_failure_of_the_machine_is_no_damage(checkpoints, monkeypatch, error, cause):
    restore = ocp.Checkpointer.restore

    def fail_on_latest(self, path):
        if checkpoints.path(2) in path.parents:
            raise error
        return restore(self, path)

    monkeypatch.setattr(ocp.Checkpointer, "restore", fail_on_latest)
    with pytest.raises(UserError, match=f"step-0+2: {cause}"):
        checkpoints.latest()


# After one failure, Orbax's other reads report to an event loop that is gone.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["..", ".", "state", "state/_METADATA", "state/manifest.ocdbt"])
def test_a_checkpoint_without_permission_is_no_damage(checkpoints, name):
    path = Path(os.path.normpath(checkpoints.path(2) / name))
    path.chmod(0)
    try:
        if os.access(path, os.R_OK):
            pytest.skip("this user may read any file")
        with pytest.raises(UserError, match="Permission denied"):
            checkpoints.latest()
    finally:
        path.chmod(0o700)


def test_a_checkpoint_that_was_set_aside_is_never_replaced(checkpoints):
    checkpoints.set_aside_after(1)
    checkpoints.save(STATE, Progress(step=2), Progress(step=1))
    checkpoints.set_aside_after(1)
    assert len(list(checkpoints.folder.glob("damaged-*/state"))) == 2


def test_a_users_copies_and_notes_are_not_deleted(checkpoints):
    copy = shutil.copytree(checkpoints.path(1), checkpoints.folder / "step-7")
    (note := checkpoints.path(1) / "keep.txt").write_text("for the paper")
    checkpoints.save(STATE, Progress(step=3), None)
    assert checkpoints.steps() == [3, 1] and copy.exists() and note.exists()


@pytest.mark.slow
def test_the_callers_unraisable_hook_stays(trained):
    code = (
        "import sys, pdlm; pdlm.load(sys.argv[1]); "
        "assert sys.unraisablehook is sys.__unraisablehook__"
    )
    assert subprocess.run([sys.executable, "-c", code, trained]).returncode == 0
