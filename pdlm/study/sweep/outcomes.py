"""What `sweep` returns: an entry for each run, with its results or the time that it needs."""

from collections.abc import Collection

from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.study import points
from pdlm.study.fair import comparison_key
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import JsonObject, Plan
from pdlm.study.sweep.timing import Timer
from pdlm.system import say


def outcomes(folder: StudyFolder, plan: Plan) -> list[JsonObject]:
    """Returns each point's `name`, `fields`, `corpus`, `status`, `results` and `error`."""
    entries = []
    for point in plan.points:
        status, failure = folder.status(point), folder.failure(point)
        entries.append(
            {
                "name": point.name,
                "fields": point.fields,
                "corpus": comparison_key(plan.config(point), point.corpus),
                "status": status,
                "results": folder.run(point).find_results([]) if status == "finished" else None,
                "error": failure.message if failure and status != "finished" else None,
            }
        )
    return entries


def estimated_outcomes(
    folder: StudyFolder, plan: Plan, dropped: Collection[str] = ()
) -> list[JsonObject]:
    """Returns the outcomes so far, pending runs included, with the `seconds` that each needs.

    The points named in `dropped` count as dropped, whether the folder says so yet or not.
    """
    timer = Timer()

    def timed(entry: JsonObject, steps_done: int) -> JsonObject:
        if entry["status"] not in ("started", "pending"):
            return entry | {"seconds": 0.0}
        config = points.changed(plan.base, entry["fields"])
        try:
            return entry | {"seconds": timer.seconds(config, steps_done, plan.has_powers)}
        except UserError as error:
            return entry | {"seconds": 0.0, "error": str(error)}

    entries = []
    for point, entry in zip(plan.points, outcomes(folder, plan), strict=True):
        if point.name in dropped:
            entry["status"] = "dropped"
        entries.append(timed(entry, _steps_done(folder.run(point), entry["status"])))
    taken = {point.name.lower() for point in plan.points}
    for run in plan.waiting:
        name = points.name_for(points.changed(plan.base, run.fields), run.fields, taken)
        entry = {
            "name": f"{name} at the best rate",
            "fields": run.fields,
            "corpus": None,
            "status": "pending",
            "results": None,
            "error": None,
        }
        entries.append(timed(entry, steps_done=0))
    if any(point.limits["early_stopping"] for point in plan.points):
        say("Note: the estimates are for all epochs. early_stopping may end the runs sooner.")
    return entries


def _steps_done(run: RunFolder, status: str) -> int:
    """Returns the step from which a run goes on. A time box may have left it within an epoch."""
    return max(run.checkpoints.steps(), default=0) if status == "started" else 0
