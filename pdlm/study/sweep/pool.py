"""Several workers on one machine, each in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from pdlm import registry
from pdlm.config import find
from pdlm.errors import UserError
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.study.sweep import hardware
from pdlm.study.sweep.rates import release_pending
from pdlm.study.sweep.worker import WORKERS_VARIABLE
from pdlm.system import Stopped, deferred_signals, plugin_flags, say, time_box

_POLL_SECONDS = 0.5
_MINUTES_TO_END = 0.05  # of a time box, which are left for this process after its workers
_WORKERS_PER_CORE = 4  # More would only fill the memory.


def run_workers(folder: StudyFolder, wanted: int, together: int | None) -> None:
    """Runs up to `wanted` workers to their end, and announces each point as it settles."""
    plan = folder.plan()
    announced = {point.name for point in plan.points if folder.is_settled(point)}
    count = worker_count(wanted, runs_left=plan.size - len(announced))
    logs = [folder.path / "logs" / f"worker-{index}.log" for index in range(count)]
    log_starts = [log.stat().st_size if log.exists() else 0 for log in logs]
    noun = "worker" if count == 1 else "workers"
    say(f"Starting {count} {noun}, with output in {folder.path / 'logs'}.")
    workers: list[subprocess.Popen[bytes]] = []
    with deferred_signals() as signals:
        try:
            with folder.writing():
                for index, log in enumerate(logs):
                    workers.append(_start(folder, log, index, count, together))
            while not signals and any(worker.poll() is None for worker in workers):
                time.sleep(_POLL_SECONDS)
                _announce_settled(folder, announced)
        finally:
            for worker in workers:
                worker.terminate()  # It saves a checkpoint first.
            for worker in workers:
                worker.wait()
    if signals:
        raise Stopped("Stopped, with nothing lost. Run the same command to continue.", signals[0])
    _announce_settled(folder, announced)
    # A worker also ends with status 1 after a run has failed, which is in the outcomes.
    if all(point.name in announced for point in release_pending(folder).points):
        return
    for worker, log, start in zip(workers, logs, log_starts, strict=True):
        if not worker.returncode:
            time_box.note_progress()
        elif time_box.TOO_SHORT not in (why := _why_it_ended(worker.returncode, log, start)):
            raise UserError(why)
    if time_box.is_limited():
        raise time_box.OutOfTime


def worker_count(wanted: int, runs_left: int) -> int:
    """Returns how many workers to start, and says why if they are fewer than the user wants."""
    most = max(_WORKERS_PER_CORE * hardware.cores(), len(hardware.gpus()))
    if min(wanted, runs_left) > most:
        say(f"Note: workers={wanted} is more than this machine can serve, so {most} will run.")
    return max(min(wanted, runs_left, most), 1)


def _why_it_ended(status: int, log: Path, start: int) -> str:
    """Returns the message for a worker that left work undone. Its output begins at byte `start`."""
    # A worker that has caught a signal ends with 128 plus its number.
    number = -status if status < 0 else status - 128
    if number in list(signal.Signals):
        name = signal.Signals(number).name
        return f"A worker was ended by {name}; see {log}. Run the same command to continue."
    lines = log.read_bytes()[start:].decode(errors="replace").splitlines()
    if lines and lines[-1].startswith("Error: "):
        return f"A worker stopped; see {log}. {lines[-1].removeprefix('Error: ')}"
    return f"A worker failed; see {log}. Run the same command to continue."


def require_importable(plan: Plan) -> None:
    """Refuses a plan with a part that exists only in this process."""
    for field in registry.FIELDS:
        names = {find(plan.base, field).value}
        names |= {point.fields[field] for point in plan.points if field in point.fields}
        for name in sorted(names):
            origin = registry.origin(registry.find(field, name))
            if origin and origin.plugin is None:
                raise UserError(
                    f"{field}={name} is registered by a script or a notebook, which other workers "
                    "cannot import. Move it to a file of its own and import that, or use workers=1."
                )


def _start(
    folder: StudyFolder, log: Path, index: int, count: int, together: int | None
) -> subprocess.Popen[bytes]:
    """Starts worker `index` of `count`, which is a `pdlm sweep` command on the same folder."""
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "pdlm", "sweep", f"--workdir={folder.path}"]
    if together:
        command.append(f"--together={together}")
    if (minutes := time_box.minutes_left()) is not None:
        command.append(f"--max_minutes={max(minutes - _MINUTES_TO_END, 1e-3):g}")
    variables = os.environ | hardware.gpu_variables(hardware.gpus(), index, count)
    variables[WORKERS_VARIABLE] = str(count)
    if plugins := plugin_flags():
        command += plugins
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # A plug-in's own imports may need it.
    with log.open("ab") as output, hardware.on_share_of_cores(index, count):
        return subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=output,
        )


def _announce_settled(folder: StudyFolder, announced: set[str]) -> None:
    """Prints a line for each settled point that is not in `announced`, and adds it there."""
    plan = folder.plan()
    for point in plan.points:
        if point.name not in announced and folder.is_settled(point):
            announced.add(point.name)
            say(f"{len(announced)} of {plan.size} {folder.status(point)}: {point.name}")
