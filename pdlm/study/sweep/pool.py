"""Several workers on one machine, each with a GPU or some of the CPU's cores."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from pdlm import registry
from pdlm.config import find
from pdlm.errors import UserError
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.system import Stopped, deferred_signals, plugin_flags, say

_POLL_SECONDS = 0.5


def work_together(folder: StudyFolder, count: int) -> None:
    """Runs `count` workers to their end, and tells of each point as it settles."""
    logs = [folder.path / "logs" / f"worker-{index}.log" for index in range(count)]
    say(f"Starting {count} workers. Their output is in {logs[0].parent}.")
    told = {point.name for point in folder.plan().points if folder.is_settled(point)}
    workers: list[subprocess.Popen[bytes]] = []
    with deferred_signals() as signals:
        try:
            with folder.writing():
                workers.extend(_start(folder, log, i, count) for i, log in enumerate(logs))
            while not signals and any(worker.poll() is None for worker in workers):
                time.sleep(_POLL_SECONDS)
                _tell(folder, told)
        finally:
            for worker in workers:
                worker.terminate()  # It saves a checkpoint first.
            for worker in workers:
                worker.wait()
    if signals:
        raise Stopped("Stopped, with nothing lost. Run the same command to continue.", signals[0])
    _tell(folder, told)
    for worker, log in zip(workers, logs, strict=True):
        if worker.returncode and len(told) < folder.plan().size:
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


def gpus() -> list[str]:
    """The GPUs that JAX would use, found without starting it, which would take their memory."""
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if platforms == "cpu" or not importlib.util.find_spec("jax_plugins"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [card for card in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if card.strip()]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def environment(cards: list[str], index: int, count: int) -> dict[str, str]:
    """What gives worker `index` of `count` its card."""
    if not cards:
        return {}
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if count > len(cards) else {}
    return shared | {"CUDA_VISIBLE_DEVICES": cards[index % len(cards)]}


def _start(folder: StudyFolder, log: Path, index: int, count: int) -> subprocess.Popen[bytes]:
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "pdlm", "sweep", f"--workdir={folder.path}"]
    variables = os.environ | environment(gpus(), index, count)
    if plugins := plugin_flags():
        command += plugins
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # A plug-in's own imports may need it.
    with log.open("ab") as output, _on_share_of_cores(index, count):
        return subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=output,
        )


@contextlib.contextmanager
def _on_share_of_cores(index: int, count: int) -> Iterator[None]:
    """A child inherits the cores, and XLA starts one thread for each."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    start = index * len(cores) // count
    os.sched_setaffinity(0, cores[start : max((index + 1) * len(cores) // count, start + 1)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _tell(folder: StudyFolder, told: set[str]) -> None:
    plan = folder.plan()
    for point in plan.points:
        if point.name not in told and folder.is_settled(point):
            told.add(point.name)
            say(f"{len(told)} of {plan.size} {folder.status(point)}: {point.name}")
