"""Spending a search's budget: one trial after another, each stopped early if it lags."""

import math
from collections.abc import Iterable, Iterator, Sequence

from pdlm.errors import UserError
from pdlm.losses import KL
from pdlm.study.scores import Result
from pdlm.study.search.options import Options
from pdlm.study.search.records import TrialRecord
from pdlm.study.search.sampler import Observation, PowerSampler, Trial
from pdlm.study.search.target import Target
from pdlm.study.search.trials import Trials

# A trial may lag by this many nats times the share of its steps that it has left.
_MARGIN = 0.03
_BUCKET_MARGIN = 3 * _MARGIN  # A bucket's loss moves several times as far as the overall loss.
_PENALTY = 10  # nats of the target that each nat over the cap costs a trial
_DIVERGED = Observation(math.inf, math.inf, complete=False)


def explore(
    trials: Trials, target: Target, options: Options, apart_from_kl: Sequence[str]
) -> Iterator[TrialRecord]:
    """Yields a record of each trial as it ends. The first is kl's.

    The trials are a pure function of the runs' results, so a search resumes by starting again.
    `apart_from_kl` are the families that are not kl at power 1.
    """
    stops = [*trials.pauses, None]  # the steps where a trial is judged; `None` is the run's end
    kl_point = trials.point(KL.name, 1.0, trials.seed)
    kl_results = {stop: _require_kl(trials.result(kl_point, stop)) for stop in stops}
    kl_trial = Trial(KL.name, 1.0, {None: Observation(0, 0, complete=True)})
    yield _record(kl_point.name, kl_trial, trials.steps, target.shown(kl_results[None]))

    low, high = options.powers
    sampler = PowerSampler(options.families, low, high, target.cap, apart_from_kl)
    margin = _MARGIN if target.bucket is None else _BUCKET_MARGIN
    ended: list[Trial] = []
    spent = trials.steps
    while spent + trials.steps <= options.budget * trials.steps:
        proposal = sampler.propose(ended)
        if proposal is None:
            return
        family, power = proposal
        trial = Trial(family, power, observations={})
        point = trials.point(family, power, trials.seed)
        for stop in stops:
            result = trials.result(point, stop)
            trial.observations[stop] = _observe(target, result, kl_results[stop], stop is None)
            if stop and _lags(trial, ended, stop, margin * (1 - stop / trials.steps), target.cap):
                break
        ended.append(trial)
        steps = stop or trials.steps
        spent += steps
        yield _record(point.name, trial, steps, target.shown(result) if result else None)


def best_trial(records: Iterable[TrialRecord], target: Target) -> TrialRecord:
    """Returns the best trial that ran to its end and stayed under the cap. It may be kl."""
    allowed = [
        record
        for record in records
        if record["status"] == "finished" and record["overall_minus_kl"] <= target.cap
    ]
    return min(allowed, key=lambda record: record["minus_kl"])


def _require_kl(result: Result | None) -> Result:
    if result is None:
        raise UserError(
            "kl itself diverged, so there is nothing to compare with. Lower "
            "optimizer.learning_rate, and search in a new --workdir."
        )
    return result


def _lags(trial: Trial, ended: Sequence[Trial], step: int, margin: float, cap: float) -> bool:
    """Returns whether a trial is behind the best complete one, or kl, by more than the margin.

    A median rule would stop half of the trials that are all but tied, though the order among
    those still changes as training goes on.
    """

    def loss(seen: Observation) -> float:
        return seen.target + _PENALTY * max(0, seen.overall - cap)

    beat_kl = [other for other in ended if other.outcome.complete and loss(other.outcome) < 0]
    leader = min(beat_kl, key=lambda other: loss(other.outcome), default=None)
    to_beat = loss(leader.observations[step]) if leader else 0.0
    keeps_up = loss(trial.observations[step]) <= to_beat + margin  # False for NaN
    return not keeps_up


def _observe(target: Target, result: Result | None, kl: Result, complete: bool) -> Observation:
    """Returns how a trial's result differs from kl's at the same step."""
    if result is None or not math.isfinite(target.overall(result)):
        return _DIVERGED
    return Observation(
        target=target.value(result) - target.value(kl),
        overall=target.overall(result) - target.overall(kl),
        complete=complete,
    )


def _record(name: str, trial: Trial, steps: int, value: float | None) -> TrialRecord:
    """Returns a trial's entry in `search.json`. One that diverged has no `value`."""
    record = TrialRecord(
        name=name,
        family=trial.family,
        power=trial.power,
        status="finished" if trial.outcome.complete else "pruned",
        steps=steps,
        value=value,
        minus_kl=trial.outcome.target,
        overall_minus_kl=trial.outcome.overall,
    )
    if value is None:
        record["status"] = "diverged"
    return record
