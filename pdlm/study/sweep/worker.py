"""One worker of a sweep: it claims a point, runs it, and records the outcome."""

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
from pdlm.study.points import Point
from pdlm.study.sweep.rates import release_pending
from pdlm.system import parallel, say

POLL_SECONDS = 2.0


def work(folder: StudyFolder) -> None:
    """Runs points until each is settled, or belongs to another worker that is alive."""
    parallel.device_count()  # A back end that cannot start is no point's failure.
    settled: set[str] = set()
    has_waited = False
    while True:
        plan = release_pending(folder)
        for point in plan.points:
            if point.name not in settled and folder.is_settled(point):
                settled.add(point.name)
        left = [point for point in plan.points if point.name not in settled]
        with folder.writing():
            claim = _run_next(folder, plan, left)
        if claim is Claim.MINE:
            continue
        more_may_come = bool(left and plan.pending)  # Other workers' trials will release runs.
        if claim is Claim.HELD and not more_may_come:
            return
        if not has_waited:
            say("Waiting for other workers' runs to end, or for their claims to expire.")
        has_waited = True
        time.sleep(POLL_SECONDS)


def _run_next(folder: StudyFolder, plan: Plan, left: list[Point]) -> Claim:
    """Runs the first point that can be claimed.

    Returns:
        `MINE` if there was one. Otherwise `SILENT` if some point's worker may be dead, and `HELD`
        if all are alive.
    """
    outcome = Claim.HELD
    # A point that killed its worker may do so again, so all others go first.
    for point in sorted(left, key=lambda point: folder.claims.is_open(point.name)):
        with folder.claims.take(point.name) as claim:
            if claim is Claim.MINE:
                if not folder.is_settled(point):
                    say(f"Run {plan.points.index(point) + 1} of {plan.size}: {point.name}")
                    _run(folder, plan, point)
                return claim
        if claim is Claim.SILENT:
            outcome = claim
    return outcome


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
