"""Running a stage so that neither its crash nor its hang costs the other stages."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from tools.accelerator.report import Report

_LINES_KEPT = 30


def run_stage(
    report: Report,
    name: str,
    command: list[str],
    seconds: float,
    log: Path,
    cwd: Path | None = None,
    env: dict[str, str] | None = None,
) -> None:
    """Runs a command for at most `seconds`, and notes it as `passed`, `failed` or `cut`."""
    report.note(name, status="running", seconds_allowed=round(seconds))
    status, start = "cut", time.monotonic()
    with log.open("a+b") as output:
        offset = output.tell()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,  # so that all that it starts can be ended with it
            cwd=cwd,
            env=env,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = "passed" if process.wait(seconds) == 0 else "failed"
        finally:  # Ctrl-C comes this way too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in the driver may not die, and must not hold up the rest.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            report.note(name, status=status, seconds=round(time.monotonic() - start, 1))
            if status != "passed":
                output.seek(offset)
                lines = output.read().decode(errors="replace").strip().splitlines()
                report.note(name, exit_status=process.returncode, output=lines[-_LINES_KEPT:])
