"""Spending a search's budget, on Optuna."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from pdlm.errors import UserError
from pdlm.study.sampler import LagPruner, Observation, PowerSampler
from pdlm.study.scores import Result
from pdlm.study.target import Options, Target
from pdlm.study.trials import Trials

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
    stops, kl = [*trials.pauses, None], trials.point("kl", 1.0, trials.seed)
    baseline: dict[int | None, Result] = {}
    for stop in stops:
        if (result := trials.result(kl, stop)) is None:
            raise UserError(
                "kl itself diverged, so there is nothing to compare with. Lower "
                "optimizer.learning_rate, and search in a new --workdir."
            )
        baseline[stop] = result
    params = {"family": "kl", "power": 1.0}
    yield _record(
        kl.name, params, trials.steps, Observation(0, 0, True), target.shown(baseline[None])
    )

    low, high = options.powers
    sampler = PowerSampler(options.families, low, high, target.cap, apart)
    # A bucket moves several times as far as the whole.
    margin = _MARGIN if target.bucket is None else 3 * _MARGIN
    study = _study(sampler, LagPruner({p: margin * (1 - p / trials.steps) for p in trials.pauses}))
    space = {
        "family": CategoricalDistribution(options.families),
        "power": FloatDistribution(low, high, log=True),
    }
    spent = trials.steps
    while spent + trials.steps <= options.budget * trials.steps and sampler.propose(study):
        trial = study.ask(space)
        point = trials.point(trial.params["family"], trial.params["power"], trials.seed)
        for stop in stops:
            result = trials.result(point, stop)
            seen = _observe(target, result, baseline[stop], complete=stop is None)
            value = seen.target + _PENALTY * max(0, seen.overall - target.cap)
            if stop is not None:
                trial.report(value, stop)
                if trial.should_prune():
                    break
        trial.set_user_attr("seen", dataclasses.asdict(seen))
        if seen.complete:
            study.tell(trial, value)
        else:
            study.tell(trial, state=TrialState.PRUNED)
        steps = stop or trials.steps
        spent += steps
        yield _record(point.name, trial.params, steps, seen, result and target.shown(result))


def _study(sampler: PowerSampler, pruner: LagPruner) -> optuna.Study:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # It would announce the study.
    try:
        return optuna.create_study(sampler=sampler, pruner=pruner)
    finally:
        optuna.logging.set_verbosity(before)


def _observe(target: Target, result: Result | None, kl: Result, complete: bool) -> Observation:
    if result is None or not math.isfinite(target.overall(result)):
        return _DIVERGED
    overall = target.overall(result) - target.overall(kl)
    return Observation(target.value(result) - target.value(kl), overall, complete)


def _record(
    name: str, params: dict[str, Any], steps: int, seen: Observation, value: Any
) -> dict[str, Any]:
    return {
        "name": name,
        **params,
        "status": "diverged" if value is None else "finished" if seen.complete else "pruned",
        "steps": steps,
        "value": value,
        "minus_kl": seen.target,
        "overall_minus_kl": seen.overall,
    }
