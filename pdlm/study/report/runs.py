"""Reading what a run, a sweep or a search has stored so far."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from pdlm import kinds
from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.runs import STUDY_FILE, RunFolder, reading
from pdlm.study import points, scores, temperature
from pdlm.study.folder import StudyFolder
from pdlm.study.scores import Result


@dataclasses.dataclass
class Run:
    """One run, finished or not."""

    name: str
    config: Config
    folder: RunFolder
    status: str
    error: str = ""
    corpus: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its sizes
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    valid: Result | None = None  # the best so far
    test: Result | None = None
    curve: temperature.Curve | None = None


@dataclasses.dataclass
class Contents:
    """All that a report is made from."""

    name: str
    kind: str  # "run", "sweep" or "search"
    runs: list[Run]
    studies: list[str] = dataclasses.field(default_factory=list)
    waiting: int = 0  # runs that have no rate yet
    search: dict[str, Any] | None = None  # its `search.json`


def read(workdir: str | os.PathLike[str]) -> Contents:
    """One damaged run is listed as such, and does not hide the others."""
    folder = StudyFolder(workdir)
    name = folder.path.resolve().name
    if not (folder.path / STUDY_FILE).exists():
        only = RunFolder(workdir)
        if not (record := only.find_record()):
            raise UserError(
                f"--workdir={only.path} holds no run, sweep or search. Give the folder that "
                "`pdlm train`, `pdlm sweep` or `pdlm search` wrote to."
            )
        status = "finished" if only.find_results(["valid"]) else "started"
        return Contents(name, "run", [_filled(Run(name, record.config, only, status))])

    plan, search = folder.plan(), folder.find_search()
    pruned = {t["name"] for t in (search or {}).get("trials", []) if t["status"] == "pruned"}
    runs = []
    for point in plan.points:
        run = Run(point.name, plan.config(point), folder.run(point), "pruned")
        try:
            status, failure = folder.status(point), folder.failure(point)
            run.status = "pruned" if status == "started" and point.name in pruned else status
            run.error = failure.message if failure and status != "finished" else ""
            runs.append(_filled(run))
        except UserError as error:
            runs.append(Run(run.name, run.config, run.folder, "damaged", str(error)))
    kind = "sweep" if plan.search is None else "search"
    return Contents(name, kind, runs, plan.studies, len(plan.followers), search)


def _filled(run: Run) -> Run:
    if run.status == "pending" or not (record := run.folder.find_record()):
        return run
    run.corpus, run.rows = record.corpus, run.folder.metrics()
    points.simplify_family(run.config.loss)
    if not kinds.has_perplexity(run.config):
        return run
    if run.rows:
        with reading(run.folder.path / "metrics.jsonl"):
            run.valid = scores.best_validation(run.config, run.rows)
            for row in run.rows:
                _check(scores.validation(row))
    if results := run.folder.find_results(["valid"]):
        run.valid, run.test = results["valid"], results.get("test")
        with reading(run.folder.path / "results.json"):
            for result in filter(None, (results["valid"], run.test)):
                _check(result)
    if run.valid:
        run.curve = temperature.find_curve(run.folder, run.valid["step"])
    return run


def _check(result: Result) -> None:
    """Reads every figure once, so that damage is found while its file can be named."""
    for kind in (scores.RAW, scores.CALIBRATED):
        scores.overall(result, kind)
        [float(scores.bucket(result, index, kind)) for index in scores.filled(result)]
    float(scores.perplexity(result, scores.COUNTERPART) + result["step"])
