"""Spending a search's budget: one trial after another, each stopped early if it lags."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pdlm.errors import UserError
from pdlm.losses import KL
from pdlm.study.scores import Result
from pdlm.study.search.sampler import Observation, PowerSampler, Trial
from pdlm.study.search.target import Options, Target
from pdlm.study.search.trials import Trials

# A trial may lag by this many nats times the share of its steps that it has left.
_MARGIN = 0.03
_PENALTY = 10  # nats of the target that each nat over the cap costs a trial
_DIVERGED = Observation(math.inf, math.inf, complete=False)


def explore(
    trials: Trials, target: Target, options: Options, apart: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yields a record of each trial as it ends, kl's first.

    It is a pure function of the runs' results, so a search resumes by starting again.
    """
    stops, kl = [*trials.pauses, None], trials.point(KL.name, 1.0, trials.seed)
    baseline: dict[int | None, Result] = {}
    for stop in stops:
        if (result := trials.result(kl, stop)) is None:
            raise UserError(
                "kl itself diverged, so there is nothing to compare with. Lower "
                "optimizer.learning_rate, and search in a new --workdir."
            )
        baseline[stop] = result
    tied = Trial(KL.name, 1.0, {None: Observation(0, 0, complete=True)})
    yield _record(kl.name, tied, trials.steps, target.shown(baseline[None]))

    low, high = options.powers
    sampler = PowerSampler(options.families, low, high, target.cap, apart)
    # A bucket moves several times as far as the whole.
    margin = _MARGIN if target.bucket is None else 3 * _MARGIN
    ended: list[Trial] = []
    spent = trials.steps
    while spent + trials.steps <= options.budget * trials.steps:
        if (proposal := sampler.propose(ended)) is None:
            return
        trial, point = Trial(*proposal, {}), trials.point(*proposal, trials.seed)
        for stop in stops:
            result = trials.result(point, stop)
            trial.observations[stop] = _observe(target, result, baseline[stop], stop is None)
            if stop and _lags(trial, ended, stop, margin * (1 - stop / trials.steps), target.cap):
                break
        ended.append(trial)
        steps = stop or trials.steps
        spent += steps
        yield _record(point.name, trial, steps, target.shown(result) if result else None)


def _lags(trial: Trial, ended: Sequence[Trial], step: int, margin: float, cap: float) -> bool:
    """Returns whether a trial is behind the best complete one, or kl, by more than the margin.

    A median rule would stop half of the trials that are all but tied, though the order among
    those still changes as training goes on.
    """

    def value(seen: Observation) -> float:
        return seen.target + _PENALTY * max(0, seen.overall - cap)

    beat_kl = [other for other in ended if other.outcome.complete and value(other.outcome) < 0]
    leader = min(beat_kl, key=lambda other: value(other.outcome), default=None)
    to_beat = value(leader.observations[step]) if leader else 0.0
    return not value(trial.observations[step]) <= to_beat + margin


def _observe(target: Target, result: Result | None, kl: Result, complete: bool) -> Observation:
    if result is None or not math.isfinite(target.overall(result)):
        return _DIVERGED
    overall = target.overall(result) - target.overall(kl)
    return Observation(target.value(result) - target.value(kl), overall, complete)


def _record(name: str, trial: Trial, steps: int, value: float | None) -> dict[str, Any]:
    """Returns a trial's entry in `search.json`. One that diverged has no `value`."""
    status = "finished" if trial.outcome.complete else "pruned"
    return {
        "name": name,
        "family": trial.family,
        "power": trial.power,
        "status": "diverged" if value is None else status,
        "steps": steps,
        "value": value,
        "minus_kl": trial.outcome.target,
        "overall_minus_kl": trial.outcome.overall,
    }
