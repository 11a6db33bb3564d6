"""Spending a search's budget: in rounds of trials, each stopped early if it lags."""

import math
from collections.abc import Iterable, Iterator, Sequence

from pdlm.errors import UserError
from pdlm.losses import KL, Family
from pdlm.study.scores import Result
from pdlm.study.search import rounds
from pdlm.study.search.options import Options
from pdlm.study.search.records import TrialRecord
from pdlm.study.search.sampler import Observation, PowerSampler, Trial
from pdlm.study.search.target import Target
from pdlm.study.search.trials import Trials
from pdlm.study.search.tuning import Tuning

# A trial may lag by this many nats times the share of its steps that it has left.
_MARGIN = 0.03
_BUCKET_MARGIN = 3 * _MARGIN  # A bucket's loss moves several times as far as the overall loss.
_TUNING_MARGINS = 3  # A higher rate often lags until the schedule lowers it.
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
    kl_trial = Trial(KL.name, 1.0, dict.fromkeys(stops, Observation(0, 0, complete=True)))
    base = trials.tuning if options.tunes else None
    yield _record(kl_point.name, kl_trial, trials.steps, target.shown(kl_results[None]), base)

    low, high = options.powers
    sampler = PowerSampler(options.families, low, high, target.cap, apart_from_kl)
    # The challengers, and then kl. Each side has its own leader to keep up with.
    ended: list[list[Trial]] = [[], [kl_trial]]
    waiting: list[list[Trial]] = [[], []]
    spent = trials.steps
    # A round does not depend on the budget, so that a larger budget only adds trials.
    while (affordable := _affordable(options, spent, trials.steps)) > 0:
        if not waiting[0]:
            known = [list(side) for side in ended]
            waiting = _next_round(sampler, known, base, options.round_size, target.cap)
        if not waiting[0]:
            return
        for side in (0, 1):
            taken, waiting[side] = waiting[side][:affordable], waiting[side][affordable:]
            records = _run(trials, target, taken, known[side], kl_results, base)
            ended[side] += taken
            spent += budgeted_steps(records)
            yield from records


def budgeted_steps(records: Iterable[TrialRecord]) -> int:
    """Returns the steps of the challengers' trials."""
    return sum(record["steps"] for record in records if not is_of_kl(record))


def is_of_kl(record: TrialRecord) -> bool:
    return Family.named(record["family"]).is_kl


def _next_round(
    sampler: PowerSampler, known: list[list[Trial]], base: Tuning | None, size: int, cap: float
) -> list[list[Trial]]:
    """Returns the challengers' next trials, and as many for kl if the search tunes."""
    challengers, of_kl = known
    if base is None:
        return [rounds.of_powers(sampler, challengers, size), []]
    chosen = rounds.of_challengers(sampler, challengers, of_kl, base, size, cap)
    return [chosen, rounds.of_kl(of_kl, challengers, base, len(chosen), cap)]


def _affordable(options: Options, spent: int, steps: int) -> int:
    """Returns how many whole runs of `steps` steps the budget still allows, up to a round."""
    counts = range(1, options.round_size + 1)
    return sum(spent + count * steps <= options.budget * steps for count in counts)


def _run(
    trials: Trials,
    target: Target,
    taken: Sequence[Trial],
    known: Sequence[Trial],
    kl_results: dict[int | None, Result],
    base: Tuning | None,
) -> list[TrialRecord]:
    """Takes trials from stop to stop side by side, and leaves behind those that lag the `known`."""
    margin = _MARGIN if target.bucket is None else _BUCKET_MARGIN
    going = [
        (trials.point(trial.family, trial.power, trials.seed, trial.tuning), trial)
        for trial in taken
    ]
    records = {}
    for stop, kl_result in kl_results.items():
        trials.train_together([point for point, _ in going], stop)
        for point, trial in going:
            result = trials.result(point, stop)
            trial.observations[stop] = _observe(target, result, kl_result, stop is None)
            value = target.shown(result) if result else None
            steps = stop or trials.steps
            records[trial.family, trial.power, trial.tuning] = _record(
                point.name, trial, steps, value, base
            )
        if stop:
            allowed = margin * (1 - stop / trials.steps)
            going = [pair for pair in going if not _lags(pair[1], known, stop, allowed, target.cap)]
    return list(records.values())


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

    if trial.tuning is None:
        ended = [other for other in ended if other.tuning is None]
    else:
        margin *= _TUNING_MARGINS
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


def _record(
    name: str, trial: Trial, steps: int, value: float | None, base: Tuning | None
) -> TrialRecord:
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
    if base:
        record["learning_rate"], record["output_scale"] = trial.tuning or base
    if value is None:
        record["status"] = "diverged"
    return record
