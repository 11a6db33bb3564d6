"""Choosing the trials of a search's next round, from those that have ended."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from pdlm.losses import KL, Family
from pdlm.study.search.sampler import PowerSampler, Trial
from pdlm.study.search.tuning import Tuning, next_tuning, rounded

_RATE_EVERY = 3  # Of so many challengers' trials, one is of a learning rate.


def of_challengers(
    sampler: PowerSampler,
    ended: Sequence[Trial],
    of_kl: Sequence[Trial],
    base: Tuning,
    size: int,
    cap: float,
) -> list[Trial]:
    """Returns trials of powers and, for the best power so far, of learning rates."""
    untuned = [trial for trial in ended if trial.tuning is None]
    powers = [Trial(family, power) for family, power in sampler.propose_round(untuned, size)]
    leader = _best(untuned, cap)
    # A rate that has served another objective is the likeliest to serve this one.
    hints = [base._replace(rate=_best_tuning(side, base, cap).rate) for side in (ended, of_kl)]
    chosen: list[Trial] = []
    for index in range(len(ended), len(ended) + size):
        if leader and (index % _RATE_EVERY == _RATE_EVERY - 1 or not powers):
            own = [
                x for x in [*ended, *chosen] if (x.family, x.power) == (leader.family, leader.power)
            ]
            tried = {trial.tuning or base for trial in own}
            if tuning := next_tuning(_best_tuning(own, base, cap), tried, hints, with_scale=False):
                chosen.append(Trial(leader.family, leader.power, tuning))
                continue
        if powers:
            chosen.append(powers.pop(0))
    return chosen


def of_kl(
    ended: Sequence[Trial], challengers: Sequence[Trial], base: Tuning, size: int, cap: float
) -> list[Trial]:
    """Returns trials of kl's learning rate and output scale."""
    best, tried = _best_tuning(ended, base, cap), {trial.tuning or base for trial in ended}
    hints = []
    leader = _best(challengers, cap)
    if leader and leader.outcome.target < 0 and (factor := Family.named(leader.family).calibration):
        # Its calibrated logits have this factor, which may be all that it has over kl.
        scale = rounded(base.scale * float(factor(jnp.float32(leader.power))))
        hints.append(best._replace(scale=scale))
    chosen: list[Trial] = []
    while len(chosen) < size and (tuning := next_tuning(best, tried, hints, with_scale=True)):
        tried.add(tuning)
        chosen.append(Trial(KL.name, 1.0, tuning))
    return chosen


def _best(trials: Sequence[Trial], cap: float) -> Trial | None:
    """Returns the best trial under the cap. One that has finished beats any other."""
    allowed = [
        trial
        for trial in trials
        if trial.outcome.overall <= cap and math.isfinite(trial.outcome.target)
    ]
    return min(allowed, key=lambda x: (not x.outcome.complete, x.outcome.target), default=None)


def _best_tuning(trials: Sequence[Trial], base: Tuning, cap: float) -> Tuning:
    best = _best(trials, cap)
    return best.tuning if best and best.tuning else base
