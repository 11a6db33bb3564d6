"""Testing a search's winner on seeds that it was not chosen on, and wording the verdict."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pdlm.objective import family_label, is_scaled_kl
from pdlm.study import temperature
from pdlm.study.fair import UNTRAINED_UNK
from pdlm.study.search.exploration import best_trial, is_of_kl
from pdlm.study.search.records import Comparison, Conclusion, SeedRecord, TrialRecord
from pdlm.study.search.sampler import Trial
from pdlm.study.search.target import Target
from pdlm.study.search.trials import Trials
from pdlm.study.search.tuning import Tuning
from pdlm.study.statistics import Estimate, estimate

_SENTENCES = {
    "better": "That is better than {}.",
    "worse": "That is worse than {}.",
    "within_noise": "The difference from {} is within the noise.",
}


def confirm(
    trials: Trials, target: Target, explored: Sequence[TrialRecord], seeds: int
) -> Conclusion:
    """Trains the best trial and the best kl on that many fresh seeds, and returns the verdict."""
    conclusion = _conclude(trials, target, explored, seeds)
    if target.yardstick.doubt and conclusion["verdict"] != "diverged":
        conclusion["verdict"] = "no_fair_figure"
        conclusion["summary"] = f"No winner can be named. {target.yardstick.doubt}"
    elif target.yardstick.known_only:
        conclusion["summary"] += f" {UNTRAINED_UNK}, so those words are left out."
    return conclusion


def _conclude(
    trials: Trials, target: Target, explored: Sequence[TrialRecord], seeds: int
) -> Conclusion:
    winner = best_trial(explored, target)
    baseline = best_trial((one for one in explored if is_of_kl(one)), target)
    if winner is baseline:
        return _nothing_found(trials, target, baseline, explored)
    label = _label(winner, trials)
    records = []
    fresh = range(trials.seed + 1, trials.seed + 1 + seeds)
    points = trials.add([_trial(baseline), _trial(winner)], fresh)
    trials.train_together(points)
    for seed, kl_point, point in zip(fresh, points[::2], points[1::2], strict=True):
        kl_result = trials.result(kl_point)
        result = trials.result(point)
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
    conclusion = _judge(label, _label(baseline, trials), target, records)
    loss = dataclasses.replace(trials.loss, divergence=winner["family"], power=winner["power"])
    is_only_scale = target.bucket is None and not trials.has_teacher and is_scaled_kl(loss)
    if conclusion["verdict"] == "better" and is_only_scale:
        conclusion["verdict"], scale = "only_scale", loss.power * winner["output_scale"]
        conclusion["summary"] += (
            f" But {winner['family']} is kl with its logits multiplied by the power, so a scale "
            f"explains that. Keep kl, with model.output_scale={scale:g}."
        )
    else:
        conclusion["summary"] += f" {_advice(conclusion, explored)}"
    return conclusion


def _trial(record: TrialRecord) -> Trial:
    tuning = Tuning(record["learning_rate"], record["output_scale"])
    return Trial(record["family"], record["power"], tuning)


def _label(record: TrialRecord, trials: Trials) -> str:
    """Returns a trial's objective, and its tuning where that is not the config's."""
    changes = []
    if record["learning_rate"] != trials.tuning.rate:
        changes.append(f"optimizer.learning_rate={record['learning_rate']:g}")
    if record["output_scale"] != trials.tuning.scale:
        changes.append(f"model.output_scale={record['output_scale']:g}")
    objective = family_label(record["family"], record["power"])
    return f"{objective} with {' and '.join(changes)}" if changes else objective


def _judge(label: str, kl_label: str, target: Target, records: list[SeedRecord]) -> Conclusion:
    """Returns what the pairs of runs say of the winner, which is named `label`."""
    minus_kl = estimate(record["minus_kl"] for record in records)
    against_kl = _compare(minus_kl)
    conclusion = Conclusion(verdict=against_kl, confirmation=records, summary="")
    sentences = [
        f"The best trial was {label}. On {len(records)} fresh seeds its validation {target.name} "
        f"differs from that of {kl_label} by {target.amount(minus_kl)}.",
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
            f"differs by {target.amount(minus_tempered)}.",
            _SENTENCES[conclusion["temperature_verdict"]].format("a temperature on kl"),
        ]
    conclusion["summary"] = " ".join(sentences)
    return conclusion


def _advice(conclusion: Conclusion, explored: Sequence[TrialRecord]) -> str:
    if conclusion["verdict"] != "better":
        return "Keep kl."
    if conclusion.get("temperature_verdict", "better") != "better":
        return "Keep kl, and read it at that temperature."
    of_kl = sum(map(is_of_kl, explored))
    return f"Kl had {of_kl} of the {len(explored)} trials."


def _nothing_found(
    trials: Trials, target: Target, kl: TrialRecord, explored: Sequence[TrialRecord]
) -> Conclusion:
    """Returns the conclusion of a search that kl has won."""
    condition = "" if target.bucket is None else " under the cap"
    summary = (
        f"No trial beat kl's validation {target.name}{condition}, so this search found nothing to "
        f"gain. Keep {_label(kl, trials)}."
    )
    rival = best_trial((x for x in explored if not is_of_kl(x) or x is explored[0]), target)
    if rival is not explored[0]:
        of_kl, of_rival = (target.amount(estimate([one["minus_kl"]])) for one in (kl, rival))
        summary += (
            f" On the trials' one seed, that tuning changes kl by {of_kl}. So it explains the "
            f"{of_rival} of {_label(rival, trials)}."
        )
    (kl_point,) = trials.add([_trial(kl)], [trials.seed])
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
    overall, buckets = temperature.interpolate(target.along(curve), temperatures)
    is_under_cap = overall <= overall[0] + target.cap
    losses = np.where(is_under_cap, buckets[:, target.bucket], np.inf)
    return float(temperatures[losses.argmin()]), float(losses.min())


def _compare(difference: Estimate) -> Comparison:
    if not difference.is_significant:
        return "within_noise"
    return "better" if difference.mean < 0 else "worse"
