"""The files of a sweep or a search. `docs/runs.md` describes the format."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from pdlm.config import by_dotted_name, require_registered
from pdlm.errors import Diverged, UserError, os_errors
from pdlm.runs import STUDY_FILE, STUDY_FORMAT, RunFolder, reading
from pdlm.study.claims import Claims
from pdlm.study.plan import Plan
from pdlm.study.points import Point
from pdlm.system import files


class Failure(NamedTuple):
    status: str  # "diverged" or "failed"
    message: str


class StudyFolder:
    """A plan, and a run folder for each of its points."""

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        self.path = RunFolder(workdir).path
        self.claims = Claims(self.path / "claims")

    def run(self, point: Point) -> RunFolder:
        return RunFolder(self.path / "runs" / point.name)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Words a failure to write."""
        return os_errors(f"write to {self.path}", "Free some space or choose another --workdir.")

    def find_plan(self) -> Plan | None:
        """The stored plan, or `None` if nothing has started here."""
        if not (self.path / STUDY_FILE).exists():
            if self.path.is_file() or (self.path / "config.json").exists():
                what = "is a file" if self.path.is_file() else "holds a single run"
                raise UserError(f"--workdir={self.path} {what}. Name another folder.")
            return None
        with reading(self.path / STUDY_FILE) as content:
            stored = STUDY_FORMAT.upgraded(json.loads(content), self.path)
            require_registered(_stored_fields(stored), self.path)
            return Plan.from_dict(stored)

    def plan(self) -> Plan:
        """The stored plan of a sweep or a search that must exist."""
        if plan := self.find_plan():
            return plan
        raise UserError(f"{self.path / STUDY_FILE} is gone. Restore it, or start again.")

    @contextlib.contextmanager
    def changing(self, fresh: Plan) -> Iterator[Plan]:
        """The stored plan, or else `fresh`, saved after the block. Workers take turns."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / ".plan.lock"):
                plan = self.find_plan() or fresh
                yield plan
                stored = {"format_version": STUDY_FORMAT.version, **dataclasses.asdict(plan)}
                files.write_json(self.path / STUDY_FILE, stored)

    def failure(self, point: Point) -> Failure | None:
        if not (path := self._failure_file(point)).exists():
            return None
        with reading(path) as content:
            return Failure(**json.loads(content))

    def record_failure(self, point: Point, error: Exception) -> Failure:
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        failure = Failure("diverged" if isinstance(error, Diverged) else "failed", message)
        with self.writing():
            files.write_json(self._failure_file(point), failure._asdict())
        return failure

    def forget_failure(self, point: Point) -> None:
        with self.writing():
            files.remove(self._failure_file(point))

    def status(self, point: Point) -> str:
        """One of finished, diverged, failed, started and pending."""
        run = self.run(point)
        if run.find_results([]):  # Searches and word vectors lack some splits.
            return "finished"
        if failure := self.failure(point):
            return failure.status
        return "started" if (run.path / "config.json").exists() else "pending"

    def is_settled(self, point: Point) -> bool:
        """Whether the point needs no more running."""
        return self.status(point) not in ("started", "pending")

    def find_search(self) -> dict[str, Any] | None:
        """A search's trials so far and, once it has ended, its outcome."""
        if not (self.path / "search.json").exists():
            return None
        with reading(self.path / "search.json") as content:
            return dict(json.loads(content))

    def write_search(self, state: dict[str, Any]) -> None:
        with self.writing():
            files.write_json(self.path / "search.json", state)

    def _failure_file(self, point: Point) -> Path:
        return self.path / "failures" / f"{point.name}.json"


def _stored_fields(stored: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yields each dotted name and value that a `study.json` gives any of its runs."""
    yield from by_dotted_name(stored["base"]).items()
    for run in [*stored["points"], *stored["followers"]]:
        yield from run["fields"].items()
    for family in (stored["search"] or {}).get("families", ()):
        yield "loss.divergence", family
