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
from pdlm.system import Stopped, deferred_signals, plugin_flags, say

_POLL_SECONDS = 0.5


def work_together(folder: StudyFolder, count: int) -> None:
    """Runs `count` workers to their end, and announces each point as it settles."""
    logs = [folder.path / "logs" / f"worker-{index}.log" for index in range(count)]
    say(f"Starting {count} workers. Their output is in {logs[0].parent}.")
    announced = {point.name for point in folder.plan().points if folder.is_settled(point)}
    workers: list[subprocess.Popen[bytes]] = []
    with deferred_signals() as signals:
        try:
            with folder.writing():
                for index, log in enumerate(logs):
                    workers.append(_start(folder, log, index, count))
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
    for worker, log in zip(workers, logs, strict=True):
        if worker.returncode and len(announced) < folder.plan().size:
            code = worker.returncode
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else "failed"
            raise UserError(f"A worker {how}; see {log}. Run the same command to continue.")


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


def _start(folder: StudyFolder, log: Path, index: int, count: int) -> subprocess.Popen[bytes]:
    """Starts worker `index` of `count`, which is a `pdlm sweep` command on the same folder."""
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "pdlm", "sweep", f"--workdir={folder.path}"]
    variables = os.environ | hardware.gpu_variables(hardware.gpus(), index, count)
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
