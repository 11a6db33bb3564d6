"""Testing a search's winner on seeds that it was not chosen on, and wording the verdict."""

import math

import numpy as np

from pdlm.losses import KL, Family
from pdlm.objective import family_label
from pdlm.study import temperature
from pdlm.study.search.records import Comparison, Conclusion, SeedRecord, TrialRecord
from pdlm.study.search.target import Target
from pdlm.study.search.trials import Trials
from pdlm.study.statistics import Estimate, estimate

_SENTENCES = {
    "better": "That is better than {}.",
    "worse": "That is worse than {}.",
    "within_noise": "The difference from {} is within the noise.",
}
_LARGEST_EXPONENT = 700  # exp overflows a little above it


def confirm(trials: Trials, target: Target, winner: TrialRecord, seeds: int) -> Conclusion:
    """Trains the winner and kl on that many fresh seeds, and returns the verdict."""
    if Family.named(winner["family"]).is_kl:
        return _nothing_found(trials, target)
    label = family_label(winner["family"], winner["power"])
    records = []
    fresh = range(trials.seed + 1, trials.seed + 1 + seeds)
    if trials.have_company:
        pair = [(KL.name, 1.0), (winner["family"], winner["power"])]
        trials.train_together([trials.point(*one, seed) for seed in fresh for one in pair])
    for seed in fresh:
        kl_point = trials.point(KL.name, 1.0, seed)
        kl_result = trials.result(kl_point)
        result = trials.result(trials.point(winner["family"], winner["power"], seed))
        if result is None or kl_result is None:
            diverged = label if result is None else "kl"
            summary = (
                f"The best trial was {label}, but {diverged} diverged on seed {seed}, so nothing "
                "is confirmed. Search again with a lower optimizer.learning_rate."
            )
            return Conclusion(verdict="diverged", summary=summary)
        record = SeedRecord(
            seed=seed,
            winner=target.shown(result),
            kl=target.shown(kl_result),
            minus_kl=target.value(result) - target.value(kl_result),
            overall_minus_kl=target.overall(result) - target.overall(kl_result),
        )
        if target.bucket is not None:
            best, tempered_kl = _best_temperature(trials.curve(kl_point, kl_result), target)
            record["temperature"] = best
            record["minus_tempered_kl"] = target.value(result) - tempered_kl
        records.append(record)
    return _judge(label, target, records)


def _judge(label: str, target: Target, records: list[SeedRecord]) -> Conclusion:
    """Returns what the pairs of runs say of the winner, which is named `label`."""
    minus_kl = estimate(record["minus_kl"] for record in records)
    against_kl = _compare(minus_kl)
    conclusion = Conclusion(verdict=against_kl, confirmation=records, summary="")
    sentences = [
        f"The best trial was {label}. On {len(records)} fresh seeds its validation {target.name} "
        f"differs from kl's by {_amount(minus_kl, target)}.",
        _SENTENCES[against_kl].format("kl"),
    ]
    if target.bucket is not None:
        cost = estimate(record["overall_minus_kl"] for record in records).mean
        is_over_cap = cost > target.cap
        if is_over_cap and against_kl == "better":
            conclusion["verdict"] = "over_cap"
        best_temperature = estimate(record["temperature"] for record in records).mean
        minus_tempered = estimate(record["minus_tempered_kl"] for record in records)
        conclusion["temperature_verdict"] = _compare(minus_tempered)
        side = "over" if is_over_cap else "within"
        sentences += [
            f"Overall it differs by {cost:+.3f} nats, {side} the cap of {target.cap:g}.",
            f"From kl at its best temperature under that cap, {best_temperature:.2f}, it "
            f"differs by {_amount(minus_tempered, target)}.",
            _SENTENCES[conclusion["temperature_verdict"]].format("a temperature on kl"),
        ]
    conclusion["summary"] = " ".join([*sentences, _advice(conclusion)])
    return conclusion


def _advice(conclusion: Conclusion) -> str:
    if conclusion["verdict"] != "better":
        return "Keep kl."
    if conclusion.get("temperature_verdict", "better") != "better":
        return "Keep kl, and read it at that temperature."
    return "Both had one learning rate; `pdlm sweep --rates` gives each its own best."


def _nothing_found(trials: Trials, target: Target) -> Conclusion:
    """Returns the conclusion of a search that kl has won."""
    condition = "" if target.bucket is None else " under the cap"
    summary = (
        f"No trial beat kl's validation {target.name}{condition}, so this search found nothing to "
        "gain. Keep kl."
    )
    kl_point = trials.point(KL.name, 1.0, trials.seed)
    if target.bucket is not None and (kl_result := trials.result(kl_point)):
        best, tempered_kl = _best_temperature(trials.curve(kl_point, kl_result), target)
        summary += (
            f" At its best temperature under the cap, {best:.2f}, that bucket changes by "
            f"{tempered_kl - target.value(kl_result):+.3f} nats."
        )
    return Conclusion(verdict="nothing_found", summary=summary)


def _best_temperature(curve: temperature.Curve, target: Target) -> tuple[float, float]:
    """Returns the best temperature for the bucket under the cap, and the bucket's loss there."""
    temperatures = np.concatenate([[1.0], temperature.FINE])
    overall, buckets = temperature.interpolate(curve, temperatures)
    is_under_cap = overall <= overall[0] + target.cap
    losses = np.where(is_under_cap, buckets[:, target.bucket], np.inf)
    return float(temperatures[losses.argmin()]), float(losses.min())


def _compare(difference: Estimate) -> Comparison:
    if not difference.is_significant:
        return "within_noise"
    return "better" if difference.mean < 0 else "worse"


def _amount(difference: Estimate, target: Target) -> str:
    """Returns a difference and its interval as text: in nats for a bucket, or else in per cent."""
    mean = difference.mean
    low, high = mean - difference.margin, mean + difference.margin
    if target.bucket is not None:
        return f"{mean:+.3f} nats (95% interval {low:+.3f} to {high:+.3f})"
    return f"{_per_cent(mean)} (95% interval {_per_cent(low)} to {_per_cent(high)})"


def _per_cent(nats: float) -> str:
    """Returns the change of perplexity that goes with a change of cross-entropy."""
    return f"{math.expm1(min(nats, _LARGEST_EXPONENT)):+.2%}"
