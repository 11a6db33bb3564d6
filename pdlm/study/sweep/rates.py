"""Giving each pending run the learning rate of its best trial."""

import math

from pdlm.study.folder import StudyFolder
from pdlm.study.plan import PendingRun, Plan
from pdlm.study.points import RATE, Point
from pdlm.training import monitored


def release_pending(folder: StudyFolder) -> Plan:
    """Turns each pending run whose trials have ended into a point, and returns the plan.

    A run whose trials all diverged is dropped.
    """
    plan = folder.plan()
    if not any(_is_ready(folder, plan, run) for run in plan.pending):
        return plan
    with folder.editing_plan(plan) as plan:
        ready = [run for run in plan.pending if _is_ready(folder, plan, run)]
        for run in ready:
            trials = _trials_of(plan, run)
            if any(folder.status(trial) == "finished" for trial in trials):
                best = min(trials, key=lambda trial: _validation_loss(folder, plan, trial))
                plan.add([run.fields | {RATE: plan.config(best).optimizer.learning_rate}])
                plan.released.append(run)
            plan.pending.remove(run)
    return plan


def _trials_of(plan: Plan, run: PendingRun) -> list[Point]:
    return [point for point in plan.points if point.name in run.trials]


def _is_ready(folder: StudyFolder, plan: Plan, run: PendingRun) -> bool:
    # A trial that failed says nothing about its rate, so the run waits for `--retry`.
    return all(folder.status(trial) in ("finished", "diverged") for trial in _trials_of(plan, run))


def _validation_loss(folder: StudyFolder, plan: Plan, point: Point) -> float:
    results = folder.run(point).find_results()
    return monitored(plan.config(point), results["valid"]) if results else math.inf
