"""The accelerator check tells what happened, however it ends. CI runs its stages themselves."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from functools import partial

import pytest

from benchmarks.turns import stopwatch
from tests.support import ON_CPU, ROOT
from tools.accelerator import speed, training, workspace
from tools.accelerator.__main__ import run_stage
from tools.accelerator.report import Report, Stage

FAILS_THEN_HANGS = """
import time, pytest
pytestmark = pytest.mark.device
def test_that_fails(): assert 1 + 1 == 3, "bad sum"
def test_that_hangs(): time.sleep(600)
"""


@contextlib.contextmanager
def check(report, *flags):
    command = [sys.executable, "-m", "tools.accelerator", f"--report={report}", *flags]
    options = {"cwd": ROOT, "env": os.environ | ON_CPU, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.slow
def test_a_check_that_is_cut_off_says_what_failed_and_what_was_running(tmp_path):
    (tmp_path / "test_two.py").write_text(FAILS_THEN_HANGS)
    report = Report(tmp_path / "report.json")
    picked = f"--tests=-n0 {tmp_path / 'test_two.py'}"
    with check(report.path, "--reduced", "--stages=tests", picked) as process:
        while not (report.path.exists() and "test_that_hangs" in json.dumps(report.read())):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        during = report.read()  # all that SIGKILL would leave
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 1

    for content, status in ((during, "running"), (report.read(), "cut")):
        machine, tests = content["stages"].values()
        assert content["status"] == tests["status"] == status
        assert machine["status"] == "passed" and "jax" in machine["versions"]
        (failure,), (running,) = tests["failures"], tests["running"]
        assert failure["test"].endswith("test_that_fails") and "bad sum" in failure["message"]
        assert running.endswith("test_that_hangs")


def test_the_full_check_refuses_a_cpu(tmp_path):
    report = Report(tmp_path / "report.json")
    with check(report.path) as process:
        out = process.communicate()[0]
    assert process.returncode == 1 and "no GPU" in out and "REDUCED=1" in out
    statuses = [stage["status"] for stage in report.read()["stages"].values()]
    assert statuses == ["failed"] + ["not run"] * 3


@pytest.mark.parametrize(
    ("code", "seconds", "status", "output"),
    [
        ("print('fine')", 600, "passed", None),
        ("raise SystemExit('the reason')", 600, "failed", ["the reason"]),
        ("import time; time.sleep(600)", 0.1, "cut", []),
    ],
)
def test_a_stage_passes_fails_or_runs_out_of_time(tmp_path, code, seconds, status, output):
    report = Report(tmp_path / "report.json")
    report.write({"stages": {"one": {}}})
    (tmp_path / "log").write_text("an earlier stage's output\n")
    run_stage(report, "one", [sys.executable, "-c", code], seconds, tmp_path / "log")
    stage = report.read()["stages"]["one"]
    assert (stage["status"], stage.get("output")) == (status, output)


def test_a_side_that_fails_or_dies_costs_only_its_own_figure(tmp_path):
    works = partial(stopwatch, 1, time.time)
    fails = partial(int, "no room")
    dies = partial(os._exit, 9)
    rows = {
        "gpt2": speed.Row({"pdlm": works, "peer": fails}, lambda timed: f"of {list(timed)}"),
        "loss": speed.Row({"pdlm": dies, "peer": works}, lambda timed: "a ratio"),
    }
    report = Report(tmp_path / "report.json")
    report.write({"stages": {"speed": {"status": "running"}}})
    table = speed.Table(Stage("speed", report, reduced=True, picked_tests="", seconds=600))
    table.measure(rows, rounds=2, seconds=600)

    _, gpt2, llama, loss, *others = report.describe("speed").splitlines()
    assert "of ['pdlm']; peer failed: ValueError" in gpt2 and "no room" in gpt2
    assert "tokens/s; pdlm failed: its process ended with status 9" in loss
    assert len(others) == 4 and all("not measured" in line for line in [llama, *others])


def test_a_wheel_shadows_only_a_package_that_must_be_recent(tmp_path):
    for name in ("numpy", "not_installed", "filelock"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    workspace.unpack_missing(tmp_path, tmp_path)
    unpacked = {path.stem for path in (tmp_path / "packages").iterdir()}
    assert unpacked == {"not_installed", "filelock"}


def test_the_check_expects_the_raw_perplexities_that_the_docs_give():
    lines = (ROOT / "docs/performance.md").read_text().splitlines()
    cells = next(line for line in lines if line.startswith("| `quick` |")).split("|")
    documented = {"valid": float(cells[4]), "test": float(cells[6])}
    assert documented == training._DOCUMENTED
