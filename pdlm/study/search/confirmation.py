"""Testing a search's winner on seeds that it was not chosen on, and saying what came of it."""

import math
from typing import Any

import numpy as np

from pdlm.losses import KL, Family
from pdlm.objective import family_label
from pdlm.study import temperature
from pdlm.study.search.target import Target
from pdlm.study.search.trials import Trials
from pdlm.study.statistics import Estimate, estimate

_VERDICTS = {
    "better": "That is better than {}.",
    "worse": "That is worse than {}.",
    "within_noise": "The difference from {} is within the noise.",
}


def confirm(trials: Trials, target: Target, winner: dict[str, Any], seeds: int) -> dict[str, Any]:
    """`verdict`, a `summary` in words, and the paired differences behind them, in nats."""
    if Family.named(winner["family"]).is_kl:
        return _nothing_found(trials, target)
    label, pairs = family_label(winner["family"], winner["power"]), []
    for seed in range(trials.seed + 1, trials.seed + 1 + seeds):
        kl_point = trials.point(KL.name, 1.0, seed)
        kl = trials.result(kl_point)
        ours = trials.result(trials.point(winner["family"], winner["power"], seed))
        if ours is None or kl is None:
            which = label if ours is None else "kl"
            summary = (
                f"The best trial was {label}, but {which} diverged on seed {seed}, so nothing is "
                "confirmed. Search again with a lower optimizer.learning_rate."
            )
            return {"verdict": "diverged", "summary": summary}
        pair = {"seed": seed, "winner": target.shown(ours), "kl": target.shown(kl)}
        pair["minus_kl"] = target.value(ours) - target.value(kl)
        pair["overall_minus_kl"] = target.overall(ours) - target.overall(kl)
        if target.bucket is not None:
            pair["temperature"], best = _best_temperature(trials.curve(kl_point, kl), target)
            pair["minus_tempered_kl"] = target.value(ours) - best
        pairs.append(pair)
    return judge(label, target, pairs)


def judge(label: str, target: Target, pairs: list[dict[str, Any]]) -> dict[str, Any]:
    """What the pairs of runs say of the winner."""

    def mean(key: str) -> Estimate:
        return estimate(pair[key] for pair in pairs)

    verdict = _verdict(mean("minus_kl"))
    outcome = {"verdict": verdict, "confirmation": pairs}
    said = [
        f"The best trial was {label}. On {len(pairs)} fresh seeds its validation {target.name} "
        f"differs from kl's by {_amount(mean('minus_kl'), target)}.",
        _VERDICTS[verdict].format("kl"),
    ]
    if target.bucket is not None:
        if (cost := mean("overall_minus_kl").mean) > target.cap:
            outcome["verdict"] = "over_cap" if verdict == "better" else verdict
        side = "over" if cost > target.cap else "within"
        outcome["temperature_verdict"] = tempered = _verdict(mean("minus_tempered_kl"))
        said += [
            f"Overall it differs by {cost:+.3f} nats, {side} the cap of {target.cap:g}.",
            f"From kl at its best temperature under that cap, {mean('temperature').mean:.2f}, it "
            f"differs by {_amount(mean('minus_tempered_kl'), target)}.",
            _VERDICTS[tempered].format("a temperature on kl"),
        ]
    if outcome["verdict"] != "better":
        said.append("Keep kl.")
    elif outcome.get("temperature_verdict", "better") != "better":
        said.append("Keep kl, and read it at that temperature.")
    else:
        said.append("Both had one learning rate; `pdlm sweep --rates` gives each its own best.")
    return outcome | {"summary": " ".join(said)}


def _nothing_found(trials: Trials, target: Target) -> dict[str, Any]:
    summary = f"No trial beat kl's validation {target.name}"
    summary += " under the cap" * (target.bucket is not None)
    summary += ", so this search found nothing to gain. Keep kl."
    point = trials.point(KL.name, 1.0, trials.seed)
    if target.bucket is not None and (kl := trials.result(point)):
        best, value = _best_temperature(trials.curve(point, kl), target)
        summary += (
            f" At its best temperature under the cap, {best:.2f}, that bucket changes by "
            f"{value - target.value(kl):+.3f} nats."
        )
    return {"verdict": "nothing_found", "summary": summary}


def _best_temperature(curve: temperature.Curve, target: Target) -> tuple[float, float]:
    """The temperature that is best for the bucket under the cap, and the bucket's loss there."""
    temperatures = np.r_[1.0, temperature.FINE]
    overall, buckets = temperature.interpolate(curve, temperatures)
    values = np.where(overall <= overall[0] + target.cap, buckets[:, target.bucket], np.inf)
    return float(temperatures[values.argmin()]), float(values.min())


def _verdict(difference: Estimate) -> str:
    if not difference.is_clear:
        return "within_noise"
    return "better" if difference.mean < 0 else "worse"


def _amount(difference: Estimate, target: Target) -> str:
    ends = [difference.mean + side * difference.margin for side in (0, -1, 1)]
    if target.bucket is None:
        mean, low, high = (f"{math.expm1(min(nats, 700)):+.2%}" for nats in ends)
        return f"{mean} (95% interval {low} to {high})"
    return "{:+.3f} nats (95% interval {:+.3f} to {:+.3f})".format(*ends)
