"""Checking that the processes of a run on several hosts are doing the same run."""

import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

import jax

from pdlm.config import Config, settings
from pdlm.errors import UserError, os_errors
from pdlm.system import parallel, time_box

_SECONDS_TO_APPEAR = 5  # A network file system may show a new file late.


def require_same_run(config: Config, checksum: str, step: int | None = None) -> None:
    """Refuses processes that differ in a field, in their corpus, or in the step they resume from.

    All processes must call this together, and all raise if one does.
    """
    if jax.process_count() == 1:
        return
    # A free field, such as a path, may differ: it counts only through the corpus's checksum.
    fields = {one.name: one.value for one in settings(config) if one.facts.on_resume != "free"}
    fields["accumulate"] = config.accumulate  # It decides how a batch is padded.
    fields["having --max_minutes"] = time_box.is_limited()
    _require_same(fields, "Start every process with the same flags and config.")
    _require_same(
        {"the corpus's checksum": checksum[:12]}, "Give every host the same text in data.source."
    )
    _require_same(
        {"the step to resume from": step},
        "Check that every host can read all of the run folder, and start them again.",
    )


def require_shared(folder: Path) -> None:
    """Refuses a run folder that some process does not see as process 0 does.

    All processes must call this together, while process 0 holds the folder.
    """
    if jax.process_count() == 1:
        return
    probe = folder / f".hosts.{parallel.from_all_hosts(uuid.uuid4().hex)[0]}.partial"

    def write() -> None:
        with os_errors(f"write to {folder}", "Free some space, or check its permissions."):
            probe.touch()

    parallel.on_primary(write)
    answers = parallel.from_all_hosts("yes" if _appears(probe) else "no")
    parallel.on_primary(probe.unlink)
    if "no" in answers:
        raise UserError(
            f"Process {answers.index('no')} does not see the run folder that process 0 writes. "
            f"Give every process one --workdir on a file system that all hosts share, not {folder}."
        )


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return path.exists()


def _require_same(facts: Mapping[str, object], fix: str) -> None:
    first, *others = map(json.loads, parallel.from_all_hosts(json.dumps(facts)))
    for process, theirs in enumerate(others, 1):
        differences = [
            f"{name} is {first.get(name)} in process 0 and {theirs.get(name)} in process {process}"
            for name in first | theirs
            if first.get(name) != theirs.get(name)
        ]
        if differences:
            raise UserError(f"The processes disagree: {'; '.join(differences)}. {fix}")
