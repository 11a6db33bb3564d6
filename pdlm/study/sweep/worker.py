"""One worker of a sweep: it claims a point, runs it, and records what came of it."""

import gc
import time
import traceback

from pdlm import kinds
from pdlm.errors import UserError
from pdlm.objective import is_kl
from pdlm.study import temperature
from pdlm.study.claims import Claim
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.study.points import RATE, Point
from pdlm.system import parallel, say
from pdlm.training import monitored

POLL_SECONDS = 2.0


def work(folder: StudyFolder) -> None:
    """Runs points until all are settled, or left to workers that are alive."""
    parallel.device_count()  # A back end that cannot start is no point's failure.
    settled, told = set[str](), False
    while True:
        plan = release_followers(folder)
        settled |= {p.name for p in plan.points if p.name in settled or folder.is_settled(p)}
        left = [point for point in plan.points if point.name not in settled]
        with folder.writing():
            claim = _run_one(folder, plan, left)
        if claim is Claim.MINE:
            continue
        if claim is Claim.HELD and not (left and plan.followers):
            return
        if not told:
            say("Waiting for other workers' runs to end, or for their claims to expire.")
        told = True
        time.sleep(POLL_SECONDS)


def release_followers(folder: StudyFolder) -> Plan:
    """The plan, after giving their rate to the runs whose trials all have a result."""

    def is_ready(plan: Plan, trials: list[str]) -> bool:
        # A failed trial has none: its followers wait for `--retry`.
        statuses = {folder.status(point) for point in plan.points if point.name in trials}
        return statuses <= {"finished", "diverged"}

    plan = folder.plan()
    if not any(is_ready(plan, follower.trials) for follower in plan.followers):
        return plan
    with folder.changing(plan) as plan:
        for follower in [f for f in plan.followers if is_ready(plan, f.trials)]:
            trials = [point for point in plan.points if point.name in follower.trials]
            if any(folder.status(point) == "finished" for point in trials):
                best = min(trials, key=lambda point: _monitored(folder, plan, point))
                plan.add([follower.fields | {RATE: plan.config(best).optimizer.learning_rate}])
                plan.released.append(follower)
            plan.followers.remove(follower)
    return plan


def _monitored(folder: StudyFolder, plan: Plan, point: Point) -> float:
    results = folder.run(point).find_results()
    return monitored(plan.config(point), results["valid"]) if results else float("inf")


def _run_one(folder: StudyFolder, plan: Plan, left: list[Point]) -> Claim:
    """`MINE` if a point could be claimed; else `SILENT` if any is in doubt; else `HELD`."""
    met = Claim.HELD
    # A point that killed its worker may do so again, so all others go first.
    for point in sorted(left, key=lambda point: folder.claims.is_open(point.name)):
        with folder.claims.take(point.name) as claim:
            if claim is Claim.MINE:
                if not folder.is_settled(point):
                    say(f"Run {plan.points.index(point) + 1} of {plan.size}: {point.name}")
                    _run(folder, plan, point)
                return claim
        met = claim if claim is Claim.SILENT else met
    return met


def _run(folder: StudyFolder, plan: Plan, point: Point) -> None:
    config, run = plan.config(point), folder.run(point)
    try:
        results = kinds.train(config, run.path)
        if is_kl(config.loss) and kinds.has_perplexity(config) and plan.has_powers:
            # Measured where the accelerator and the corpus are, so that a report needs neither.
            temperature.measure_curve(run, results["valid"]["step"])
    except Exception as error:  # Whatever ends one run must not end the others.
        if not isinstance(error, UserError):
            say(traceback.format_exc().rstrip())  # It may lead into a user's plug-in.
        failure = folder.record_failure(point, error)
        say(f"The run {point.name} {failure.status}: {failure.message}")
        del error
        gc.collect()  # Its traceback held the run's device memory.
