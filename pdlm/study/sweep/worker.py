"""One worker of a sweep: it claims a point, runs it, and records the outcome."""

import contextlib
import gc
import time
import traceback

from pdlm import kinds
from pdlm.errors import UserError
from pdlm.objective import is_kl
from pdlm.study import agreement, temperature
from pdlm.study.claims import Claim
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.study.points import Point
from pdlm.study.sweep import causes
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
    with folder.writing():
        # A point that killed its worker may do so again, so all others go first.
        queue = sorted(left, key=lambda point: folder.claims.is_open(point.name))
    for point in queue:
        with contextlib.ExitStack() as held:
            with folder.writing():
                claim = held.enter_context(folder.claims.take(point.name))
            if claim is Claim.MINE:
                if not folder.is_settled(point):
                    _run(folder, plan, point)
                return claim
        if claim is Claim.SILENT:
            outcome = claim
    return outcome


def _run(folder: StudyFolder, plan: Plan, point: Point) -> None:
    """Trains a point. Only an error that is the point's own is recorded; others stop the sweep."""
    plan.check_source(point, f"the sweep in {folder.path}")
    say(f"Run {plan.points.index(point) + 1} of {plan.size}: {point.name}")
    try:
        _train(folder, plan, point)
    except Exception as error:
        _raise_unless_own_failure(folder, plan, point, error)
        if not isinstance(error, UserError):
            say(traceback.format_exc().rstrip())  # It may lead into a user's plug-in.
        failure = folder.record_failure(point, error)
        say(f"The run {point.name} {failure.status}: {failure.message}")
        del error
        gc.collect()  # Its traceback held the run's device memory.
    else:
        agreement.check_corpora(folder, plan, [point])  # The text may have changed as it began.


def _raise_unless_own_failure(
    folder: StudyFolder, plan: Plan, point: Point, error: Exception
) -> None:
    """Stops the sweep if a run ended for a cause that lies outside its point."""
    causes.raise_hidden_signal(error)
    causes.raise_machine_error(error, folder.path)
    causes.raise_if_locked(folder.run(point))
    plan.check_source(point, f"the sweep in {folder.path}")
    agreement.check_corpora(folder, plan, [point])


def _train(folder: StudyFolder, plan: Plan, point: Point) -> None:
    config, run = plan.config(point), folder.run(point)
    results = kinds.train(config, run.path)
    if is_kl(config.loss) and kinds.has_perplexity(config) and plan.has_powers:
        # Measured where the accelerator and the corpus are, so that a report needs neither.
        temperature.measure_curve(run, results["valid"]["step"])
