"""Spending a search's budget, in rounds of trials. Each trial runs to its end."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from pdlm.losses import Family
from pdlm.study.points import Point
from pdlm.study.scores import Result
from pdlm.study.search import rounds
from pdlm.study.search.options import Options
from pdlm.study.search.records import TrialRecord
from pdlm.study.search.sampler import NO_RESULT, Observation, PowerSampler, Trial
from pdlm.study.search.target import Target
from pdlm.study.search.trials import Trials


def explore(
    trials: Trials, target: Target, options: Options, apart_from_kl: Sequence[str]
) -> Iterator[TrialRecord]:
    """Yields a record of each trial as it ends, beginning with those that the plan holds.

    The first is kl's. `apart_from_kl` are the families that are not kl at power 1.
    """
    low, high = options.powers
    sampler = PowerSampler(options.families, low, high, target.cap, apart_from_kl)
    batch = trials.planned()
    first = batch[0][1]
    challengers: list[Trial] = []
    of_kl: list[Trial] = []
    records: list[TrialRecord] = []
    while batch:
        trials.train_together([point for _, point in batch])
        for trial, point in batch:
            outcome, record = _run(trials, target, trial, point, first)
            side = of_kl if is_of_kl(record) else challengers
            side.append(dataclasses.replace(trial, outcome=outcome))
            records.append(record)
            yield record
        runs_left = options.budget - 1 - budgeted_steps(records) / trials.steps
        size = max(min(options.round_size, math.floor(runs_left)), 0)
        chosen = rounds.of_challengers(sampler, challengers, of_kl, trials.tuning, size, target.cap)
        if chosen or not trials.has_begun_confirming():
            owed = len(challengers) + len(chosen) - (len(of_kl) - 1)
            chosen += rounds.of_kl(of_kl, challengers, trials.tuning, owed, target.cap)
        batch = list(zip(chosen, trials.add(chosen, [trials.seed]), strict=True))


def budgeted_steps(records: Iterable[TrialRecord]) -> int:
    """Returns the steps of the challengers' trials."""
    return sum(record["steps"] for record in records if not is_of_kl(record))


def is_of_kl(record: TrialRecord) -> bool:
    return Family.named(record["family"]).is_kl


def best_trial(records: Iterable[TrialRecord], target: Target) -> TrialRecord:
    """Returns the best trial that ran to its end and stayed under the cap. It may be kl."""
    allowed = [
        record
        for record in records
        if record["status"] == "finished" and record["overall_minus_kl"] <= target.cap
    ]
    return min(allowed, key=lambda record: record["minus_kl"])


def _run(
    trials: Trials, target: Target, trial: Trial, point: Point, first: Point
) -> tuple[Observation, TrialRecord]:
    """Returns how a trial differs from the `first`, and its entry in `search.json`."""
    pruned_at = trials.pruned.get(point.name)
    if pruned_at:
        target = target.so_far()
    result = trials.result(point, pruned_at)
    outcome = _observe(target, result, trials.result(first, pruned_at), complete=not pruned_at)
    tuning = trial.tuning or trials.tuning
    record = TrialRecord(
        name=point.name,
        family=trial.family,
        power=trial.power,
        status="pruned" if pruned_at else "finished",
        steps=pruned_at or trials.steps,
        value=target.shown(result) if result else None,
        minus_kl=outcome.target,
        overall_minus_kl=outcome.overall,
        learning_rate=tuning.rate,
        output_scale=tuning.scale,
    )
    if outcome is NO_RESULT:
        record["status"] = "diverged"
    return outcome, record


def _observe(
    target: Target, result: Result | None, kl: Result | None, complete: bool
) -> Observation:
    if result is None or kl is None or not math.isfinite(target.overall(result)):
        return NO_RESULT
    return Observation(
        target=target.value(result) - target.value(kl),
        overall=target.overall(result) - target.overall(kl),
        complete=complete,
    )
