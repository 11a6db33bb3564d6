"""Giving each pending run the learning rate of its best trial."""

import math

from pdlm.study.folder import StudyFolder
from pdlm.study.plan import PendingRun, Plan
from pdlm.study.points import RATE, Point
from pdlm.training import monitored


def release_pending(folder: StudyFolder) -> Plan:
    """Turns each pending run whose trials have ended into a point, and returns the plan.

    A run whose trials all diverged or were dropped is left out.
    """
    plan = folder.plan()
    if not _ready(folder, plan):
        return plan
    with folder.editing_plan(plan) as plan:
        wanted = []
        for run in _ready(folder, plan):
            trials = [point for point in plan.points if point.name in run.trials]
            finished = [trial for trial in trials if folder.status(trial) == "finished"]
            if finished:
                best = min(finished, key=lambda trial: _validation_loss(folder, plan, trial))
                wanted.append(run.fields | {RATE: plan.config(best).optimizer.learning_rate})
                plan.released.append(run)
            plan.pending.remove(run)
        plan.add(wanted)
    return plan


def _ready(folder: StudyFolder, plan: Plan) -> list[PendingRun]:
    """Returns the pending runs whose trials have all ended.

    A trial that failed says nothing about its rate, so its runs wait for `--retry` or `--drop`.
    """
    trials = {name for run in plan.pending for name in run.trials}
    open_trials = {
        point.name
        for point in plan.points
        if point.name in trials and folder.status(point) not in ("finished", "diverged", "dropped")
    }
    return [run for run in plan.pending if open_trials.isdisjoint(run.trials)]


def _validation_loss(folder: StudyFolder, plan: Plan, point: Point) -> float:
    results = folder.run(point).find_results()
    return monitored(plan.config(point), results["valid"]) if results else math.inf
