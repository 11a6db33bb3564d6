"""A closed pipe, a full disk or a signal is no failure of a point."""

import errno
import os
import signal
import time

import pytest

import pdlm
from pdlm import kinds
from pdlm.errors import os_errors
from pdlm.runs import RunFolder
from pdlm.study.folder import StudyFolder
from pdlm.study.sweep import hardware, pool
from pdlm.system import Stopped
from tests import support
from tests.study import pretend
from tests.support import small_config


def close_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb", buffering=0) as pipe:
        pipe.write(b"progress")


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill_disk_with_a_message():
    with os_errors("write the metrics", "Free some space."):
        fill_disk()


def exceed_quota_in_a_checkpoint():
    raise ValueError(f"RESOURCE_EXHAUSTED: Error writing file: {os.strerror(errno.EDQUOT)}")


def hide_sigterm():
    raise ImportError("initialization failed") from Stopped("Interrupted.", signal.SIGTERM)


def hide_ctrl_c():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt as stop:
        raise RuntimeError("a callback failed") from stop


def statuses(workdir):
    folder = StudyFolder(workdir)
    return [folder.status(point) for point in folder.plan().points]


@pytest.mark.parametrize(
    ("accident", "exit_status", "cause"),
    [
        (fill_disk, 1, "No space left"),
        (fill_disk_with_a_message, 1, "No space left"),
        (exceed_quota_in_a_checkpoint, 1, "quota exceeded"),
        (hide_sigterm, 143, "Interrupted"),
        (hide_ctrl_c, 130, "Interrupted"),
    ],
)
def test_the_same_command_goes_on(corpus, tmp_path, cli, monkeypatch, accident, exit_status, cause):
    flags = ["sweep", *support.train_flags(corpus, tmp_path)[1:], "--grid=seed=0,1"]
    monkeypatch.setattr(kinds, "train", lambda config, workdir: accident())
    status, _, err = cli(*flags)
    assert status == exit_status and cause in err.splitlines()[-1] and "Traceback" not in err
    assert statuses(tmp_path) == ["pending"] * 2

    monkeypatch.setattr(kinds, "train", pretend.fit)
    assert cli(*flags)[0] == 0 and statuses(tmp_path) == ["finished"] * 2


def test_a_closed_pipe_is_not_recorded(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(kinds, "train", lambda config, workdir: close_pipe())
    with pytest.raises(BrokenPipeError):
        pdlm.sweep(small_config(corpus), tmp_path, grid={"seed": [0, 1]})
    assert statuses(tmp_path) == ["pending"] * 2


def test_a_run_that_another_process_trains_is_not_recorded(corpus, tmp_path):
    with (
        RunFolder(tmp_path / "runs" / "exact-kl,seed=0").lock(),
        pytest.raises(pdlm.UserError, match="Another process is training"),
    ):
        pdlm.sweep(small_config(corpus), tmp_path, grid={"seed": [0]})
    assert statuses(tmp_path) == ["pending"]


@pytest.mark.slow
def test_workers_outlive_a_closed_pipe_and_save_on_sigterm(corpus, tmp_path):
    _, *flags = support.train_flags(corpus, tmp_path, {"epochs": 100_000})
    sweep = support.start(["sweep", *flags, "--grid=seed=0", "--workers=2"])
    try:
        sweep.stderr.readline()
        sweep.stderr.close()
        while not list(tmp_path.glob("runs/*/checkpoints/step-*")) and sweep.poll() is None:
            time.sleep(0.05)
    finally:
        sweep.terminate()
    assert sweep.wait(timeout=120) == 143
    assert statuses(tmp_path) == ["started"]
    log = (tmp_path / "logs" / "worker-0.log").read_text()
    (run,) = (tmp_path / "runs").iterdir()
    assert f"Stopped at step {support.latest(run).progress.step}," in log


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("raise SystemExit('Error: The disk is full.')", "worker-0.log. The disk is full."),
        ("raise SystemExit(143)", "ended by SIGTERM"),
        ("import os; os.kill(os.getpid(), 9)", "ended by SIGKILL"),
    ],
)
def test_a_worker_that_stops_early_gives_its_cause(corpus, tmp_path, monkeypatch, script, message):
    popen = pool.subprocess.Popen

    def start(command, **options):
        return popen([command[0], "-S", "-c", script], **options)

    monkeypatch.setattr(hardware, "gpus", list)
    monkeypatch.setattr(pool.subprocess, "Popen", start)
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.01)
    with pytest.raises(pdlm.UserError, match=message):
        pdlm.sweep(small_config(corpus), tmp_path, grid={"seed": [0]}, workers=10**9)
    assert statuses(tmp_path) == ["pending"]
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["worker-0.log"]
