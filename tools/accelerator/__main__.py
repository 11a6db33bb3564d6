"""Checks pdlm on this machine's GPU, in under ten minutes and with no network.

The stages are: `quick` to its end; a stop and a `resume`; the `speed` of the ptb step beside
PyTorch, and of runs that train together; and the `tests` that depend on the device.
"""

# Only the standard library is imported: the rest may still be in the wheels.
import argparse
import datetime
import signal
import sys
import tempfile
import time
from pathlib import Path

from tools.accelerator import workspace
from tools.accelerator.report import Report
from tools.accelerator.time_box import run_stage

# The tests come last, as they can use all the time that the others leave.
STAGES = ("quick", "resume", "speed", "tests")
_SECONDS = 550
_SECONDS_REDUCED = 1800  # Only a hang should cut it, however slow the processor.


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.accelerator", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default="build/accelerator-check.json", help="the JSON file")
    add("--stages", default=",".join(STAGES), help="some of %(default)s")
    add("--tests", default="", help="pytest's arguments, to pick among the device's tests")
    add("--seconds", type=float, help=f"the time for all stages; by default {_SECONDS}")
    add("--wheels", type=Path, default=".wheels", help="what `make accelerator-wheels` fetched")
    add("--reduced", action="store_true", help="rehearse at toy size on the CPU")
    flags = parser.parse_args()
    if not set(flags.stages.split(",")) <= set(STAGES):
        parser.error(f"--stages={flags.stages} is not valid. Choose among {','.join(STAGES)}.")
    if flags.seconds is None:
        flags.seconds = _SECONDS_REDUCED if flags.reduced else _SECONDS
    return flags


def run_stages(flags: argparse.Namespace, report: Report, log: Path, scratch: Path) -> None:
    deadline = time.monotonic() + flags.seconds
    workspace.copy_project(scratch)
    report.note("machine", wheels=workspace.unpack_missing(flags.wheels, scratch))
    environment = workspace.environment(scratch, on_cpu=flags.reduced)

    names = list(report.read()["stages"])
    for index, name in enumerate(names):
        # An equal share of the time that is left, so what one stage spares goes to the later ones.
        seconds = (deadline - time.monotonic()) / (len(names) - index)
        command = [sys.executable, "-m", "tools.accelerator.stages", name, str(report.path)]
        run_stage(report, name, command, seconds, log, cwd=scratch, env=environment)
        print(report.describe(name), flush=True)
        if report.read()["stages"]["machine"]["status"] != "passed":
            return  # The other stages might pass a CPU off as a GPU.


def main() -> None:
    flags = parse_flags()
    names = ["machine", *(name for name in STAGES if name in flags.stages.split(","))]
    report = Report(flags.report.resolve())
    report.path.parent.mkdir(parents=True, exist_ok=True)
    log = report.path.with_suffix(".log")
    log.write_bytes(b"")
    report.write(
        {
            "status": "running",
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "reduced": flags.reduced,
            "picked_tests": flags.tests,
            "stages": {name: {"status": "not run"} for name in names},
        }
    )

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It then acts as Ctrl-C does.
    with tempfile.TemporaryDirectory(prefix="pdlm-check-", ignore_cleanup_errors=True) as scratch:
        try:
            run_stages(flags, report, log, Path(scratch))
            passed = all(stage["status"] == "passed" for stage in report.read()["stages"].values())
            status = "passed" if passed else "failed"
        except KeyboardInterrupt:
            status = "cut"
        report.write(report.read() | {"status": status})
    form = "Reduced check on the CPU" if flags.reduced else "Accelerator check"
    print(f"{form}: {status}. See {report.path}, and {log.name} beside it.")
    sys.exit(0 if status == "passed" else 1)


if __name__ == "__main__":
    main()
