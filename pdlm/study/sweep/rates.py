"""Giving each pending run the learning rate of its best trial."""

import math

from pdlm.study.fair import Yardstick, has_untrained_unk
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import PendingRun, Plan
from pdlm.study.points import RATE, Point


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
                best = _best_trial(folder, plan, finished)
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


def _best_trial(folder: StudyFolder, plan: Plan, finished: list[Point]) -> Point:
    """Returns the trial that is best on validation, by the figure of a report's verdict."""
    runs = [folder.run(trial) for trial in finished]
    results = [(run.find_results(["valid"]) or {}).get("valid") for run in runs]
    untrained_unk = any(map(has_untrained_unk, runs))
    fair = Yardstick.fair(plan.config(finished[0]), filter(None, results), untrained_unk)
    losses = [fair.loss(result) if result else math.inf for result in results]
    return finished[losses.index(min(losses))]
