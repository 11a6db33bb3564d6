"""Checks that all runs of a sweep or a search are what its plan says, on the same inputs."""

import contextlib
from collections.abc import Collection, Iterable

from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.runs import STUDY_FILE, Record, RunFolder
from pdlm.study import points
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.study.points import Point
from pdlm.training import Kind, resolved, resuming

_MOVE_IT = "Move that folder away to train it again, or choose a new --workdir."


def check_folder(
    folder: StudyFolder, plan: Plan, stored: Plan | None, dropped: Collection[str] = ()
) -> None:
    """Refuses a plan that disagrees with the runs that the folder already holds.

    Args:
        folder: The folder of the sweep or the search.
        plan: The plan that is about to be stored.
        stored: The plan that the folder has now, if any.
        dropped: The names of points that will not run, whose folders may hold anything.
    """
    if stored is None:
        _check_left_over_runs(folder, plan)
    check_inputs(folder, plan, [point for point in plan.points if point.name not in dropped])
    for point in plan.points[len(stored.points) if stored else 0 :]:
        check_settings(folder, plan, point)


def check_inputs(folder: StudyFolder, plan: Plan, among: Iterable[Point]) -> None:
    """Refuses these points' run folders if one had another corpus or model than the plan's."""
    for point in among:
        run = folder.run(point)
        record = _find_record(run)
        if record and record.corpus_checksum != point.corpus:
            raise UserError(
                f"The run in {run.path} was trained on other text than "
                f"{_inputs(plan.config(point))} gives the other runs, so they cannot "
                f"be compared. {_MOVE_IT}"
            )
        for field, checksum in record.first_launch.sources.items() if record else ():
            if checksum != point.sources.get(field, checksum):
                raise UserError(
                    f"The run in {run.path} had other weights for {field} than the other runs, so "
                    f"they cannot be compared. {_MOVE_IT}"
                )


def check_settings(folder: StudyFolder, plan: Plan, point: Point) -> None:
    """Refuses a new point whose folder holds a run with other settings, left by a lost plan."""
    run = folder.run(point)
    record = _find_record(run)
    if record is None:
        return
    config = resuming.settle(resolved(plan.config(point), run), record.config)
    if not run.find_results([]):
        config.max_steps = record.config.max_steps  # It can go on to a later step.
    if changes := points.fixed_changes(record.config, config):
        raise UserError(f"{run.path} holds a run with other settings: {changes}. {_MOVE_IT}")


def _check_left_over_runs(folder: StudyFolder, plan: Plan) -> None:
    """Refuses a new plan where the runs of a lost one are all of other corpora."""
    paths = sorted((folder.path / "runs").glob("*,seed=*"))
    records = [record for path in paths if (record := _find_record(RunFolder(path)))]
    planned = {point.corpus for point in plan.points}
    if records and not any(record.corpus_checksum in planned for record in records):
        raise UserError(
            f"{folder.path} has no {STUDY_FILE}, but holds runs that were trained on other text: "
            f"{_inputs(records[0].config)} as it was then, not {_inputs(plan.base)} as it is now. "
            "Give the text that they were trained on, or choose a new --workdir."
        )


def _inputs(config: Config) -> str:
    return Kind.of(config).describe_inputs(config)


def _find_record(run: RunFolder) -> Record | None:
    with contextlib.suppress(UserError):  # A damaged run is reported when it is run or read.
        return run.find_record()
    return None
