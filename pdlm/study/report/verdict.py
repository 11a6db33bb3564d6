"""What a report concludes: which objective won, and whether something cheaper explains that."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pdlm.losses import Family
from pdlm.objective import is_scaled_kl
from pdlm.study.points import RATE, SCALE
from pdlm.study.report.groups import Group, best
from pdlm.study.report.ranking import Ranking
from pdlm.study.scores import NEGLIGIBLE, SHARE_LEFT, UNTRAINED_UNK, Metric, is_only_temperature
from pdlm.study.statistics import Estimate

Verdict = Literal[
    "better",
    "worse",
    "within_noise",
    "one_seed",
    "one_rate",
    "no_fair_figure",
    "only_temperature",
    "only_scale",
]

_MANY_CUT = 0.05  # the share of cut answers from which the verdict warns of them


class Conclusion(NamedTuple):
    """A contest's outcome. It has no verdict unless both kl and a challenger have results."""

    verdict: Verdict | None
    headline: str
    paragraphs: list[str]
    warnings: list[str]

    @property
    def text(self) -> str:
        return " ".join([self.headline, *self.paragraphs])


def no_verdict(reason: str) -> Conclusion:
    return Conclusion(None, reason, [], [])


def conclude(ranking: Ranking) -> Conclusion:
    """Compares the best challenger with the best kl, and the better of them with their start."""
    conclusion = _among_objectives(ranking)
    start = conclude_on_start(ranking)
    if not start:
        return conclusion
    if start.verdict in ("better", "one_seed"):
        return conclusion._replace(paragraphs=[*conclusion.paragraphs, start.text])
    # Which objective is best matters less, if training has not helped.
    among_runs = f"Among the runs: {conclusion.text}"
    return conclusion._replace(headline=start.headline, paragraphs=[*start.paragraphs, among_runs])


def conclude_on_start(ranking: Ranking) -> Conclusion | None:
    """Compares the best fine-tuning with the starting model, if the runs have one."""
    metric = ranking.learning
    leader = best(ranking.groups, metric)
    if not ranking.start or not leader or not leader.start or metric.doubt:
        return None
    gap = ranking.gap(leader, leader.start, metric)
    changes = [
        change
        for group in ranking.groups
        if group.start
        for change in group.differences(group.start, metric.loss, ranking.split)
    ]
    verdict: Verdict
    if min(changes) >= -NEGLIGIBLE:
        verdict, headline = "worse", "No run beats the starting model."
    elif gap.mean < 0 and is_clear(gap):
        verdict, headline = "better", "Training beats the starting model."
    elif gap.mean < 0 and gap.count == 1:
        verdict, headline = "one_seed", "Training is ahead of the starting model, on one seed."
    else:
        verdict, headline = "within_noise", "No objective is shown to beat the starting model."
    sentences = [
        f"With {leader.label(ranking.tuned)}, the {ranking.name_of(metric)} changes by "
        f"{metric.amount(gap)}."
    ]
    if other := ranking.forgetting:
        sides = [group for group in (ranking.kl, ranking.rival) if group]
        amounts = [
            f"{other.amount(ranking.gap(group, group.start, other))} with {group.label()}"
            for group in sides
            if group.start
        ]
        sentences.append(f"Forgetting: the {other.name} changes by {', and by '.join(amounts)}.")
    return Conclusion(verdict, headline, [" ".join(sentences)], [])


def _among_objectives(ranking: Ranking) -> Conclusion:
    metric = ranking.metric
    kl = ranking.kl
    rival = ranking.rival
    unjudged = _unjudged(ranking)
    if not kl:
        return no_verdict("No run of kl has finished, so there is no verdict.")
    if not rival:
        cause = unjudged or "No objective but kl has finished."
        return no_verdict(f"There is no verdict. {cause}")
    gap = ranking.gap(rival, kl)
    if not gap.count:
        return no_verdict("Kl and its rivals share no seed, so there is no verdict.")
    verdict, headline = _judge(ranking, rival, kl, gap)
    sentences = [
        f"On {_evidence(ranking, kl, gap)}, the {ranking.name_of(metric)} of "
        f"{rival.label(ranking.tuned)} differs from that of {kl.label(ranking.tuned)} by "
        f"{metric.amount(gap)}.",
    ]
    if verdict == "better" and metric.is_tempered:
        sentences.append(f"A temperature does not explain it, since {_tempering(metric)}.")
    if verdict == "better" and SCALE in ranking.tuned:
        sentences.append("Nor does any output scale that kl has tried.")
    if metric.is_of_answers and verdict != "no_fair_figure":
        sentences += _at_temperature_one(ranking, rival, kl, verdict)
    if metric == ranking.forgetting:
        learned = ranking.learning.amount(ranking.gap(rival, kl, ranking.learning))
        sentences.append(
            "A run that learns less may forget less: their "
            f"{ranking.name_of(ranking.learning)} differs by {learned}."
        )
    if verdict == "one_rate":
        rates = ",".join(f"{factor * kl.value(RATE):g}" for factor in (0.5, 1, 2))
        sentences.append(
            f"To tune both, run `pdlm sweep` again with the same points and --rates={rates}."
        )
    if metric.known_only:
        sentences.append(f"{UNTRAINED_UNK}, so those words are left out.")
    if unjudged:
        sentences.append(unjudged)
    warnings = [] if verdict == "no_fair_figure" else list(_warnings(ranking, rival, kl, gap))
    return Conclusion(verdict, headline, [" ".join(sentences)], warnings)


def _evidence(ranking: Ranking, kl: Group, gap: Estimate) -> str:
    """Returns what a difference was measured on, which is what its interval covers."""
    seeds = "one seed" if gap.count == 1 else f"{gap.count} seeds"
    if not ranking.metric.is_of_answers:
        return seeds
    prompts = kl.over_seeds(lambda result: result["answers"]["prompts"], ranking.split).mean
    return f"{seeds} and {'one prompt' if prompts == 1 else f'{prompts:,.0f} prompts'}"


def _tempering(metric: Metric) -> str:
    return "both decode greedily" if metric.key == "greedy" else "each has its best one"


def _judge(ranking: Ranking, rival: Group, kl: Group, gap: Estimate) -> tuple[Verdict, str]:
    """Returns the verdict, and the sentences that open the conclusion."""
    metric = ranking.metric
    if metric.doubt:
        return "no_fair_figure", f"No winner can be named. {metric.doubt}"
    if metric.is_of_answers and not ranking.can_pair(rival, kl):
        return "no_fair_figure", (
            "No winner can be named. Some runs' answers are missing, or are to other prompts."
        )
    if headline := _scale_explains(ranking, rival, kl, gap):
        return "only_scale", headline
    if headline := _temperature_explains(ranking, kl, gap):
        return "only_temperature", headline
    leader = rival if gap.mean < 0 else kl
    loser = kl if leader is rival else rival
    name = leader.label()
    if gap.count == 1:
        standing = f"but {name} is ahead" if gap.mean else "and the two are level"
        return "one_seed", f"Nothing is shown yet, {standing}."
    if not is_clear(gap):
        noise = "prompts and seeds" if metric.is_of_answers else "seeds"
        return "within_noise", f"No objective beats kl by more than the noise of {noise}."
    # A rate often moves a model further than its objective does.
    if len(ranking.tried(loser, RATE)) == 1:
        return "one_rate", (
            f"No winner is shown yet: {name} leads at {RATE}={leader.value(RATE):g}, "
            f"but {loser.objective.label} has tried only one rate."
        )
    return "better" if leader is rival else "worse", f"The winner is {name}."


def _temperature_explains(ranking: Ranking, kl: Group, gap: Estimate) -> str | None:
    """Returns the sentence that says so, if a lead at temperature 1 is gone in `gap`."""
    untempered = ranking.untempered
    # The objective that looks best without temperatures need not be the best with them.
    seeming = best(ranking.challengers, untempered)
    if not seeming:
        return None
    name = seeming.label()
    at_one = ranking.gap(seeming, kl, untempered)
    if not untempered.is_of_answers:
        if not _is_explained(ranking.metric, at_one, gap):
            return None
        return (
            f"Keep kl, and read it at its temperature: that explains the gain of {name}, which "
            f"is {untempered.amount(at_one)} in {untempered.name}."
        )
    if is_only_temperature(at_one, gap) and _leads_by_temperature(ranking, seeming, kl):
        return f"The lead of {name} is only a temperature. No objective is shown to beat kl."
    return None


def _at_temperature_one(
    ranking: Ranking, rival: Group, kl: Group, verdict: Verdict
) -> Iterator[str]:
    """Yields what sampling at temperature 1 would have shown, and what is left of that."""
    metric = ranking.metric
    untempered = ranking.untempered
    at_one = ranking.gap(rival, kl, untempered)
    yield f"In {untempered.name}, the difference is {untempered.amount(at_one)}."
    if is_only_temperature(_negated(at_one), _negated(ranking.gap(rival, kl))):
        yield "So the lead of kl there is only a temperature."
    seeming = best(ranking.challengers, untempered) or rival
    if seeming is not rival and ranking.gap(seeming, kl).count:
        yield (
            f"There, {seeming.label(ranking.tuned)} differs from {kl.label()} by "
            f"{untempered.amount(ranking.gap(seeming, kl, untempered))}, and in {metric.name} by "
            f"{metric.amount(ranking.gap(seeming, kl))}."
        )
    explained = dict.fromkeys(
        group.label()
        for group in [*ranking.shown, seeming]
        if group in ranking.challengers and _leads_by_temperature(ranking, group, kl)
    )
    if verdict == "only_temperature":
        del explained[seeming.label()]  # The headline has said so.
    if explained:
        yield f"The lead of {' and of '.join(explained)} is only a temperature."


def _leads_by_temperature(ranking: Ranking, group: Group, kl: Group) -> bool:
    return is_only_temperature(ranking.gap(group, kl, ranking.untempered), ranking.gap(group, kl))


def _negated(gap: Estimate) -> Estimate:
    return gap._replace(mean=-gap.mean)


def _scale_explains(ranking: Ranking, rival: Group, kl: Group, gap: Estimate) -> str | None:
    """Returns the sentence that says so, if a factor on the logits explains the difference."""
    metric = ranking.metric
    name = rival.label()
    same_scale = [group for group in ranking.baselines if group.value(SCALE) == rival.value(SCALE)]
    if unscaled_kl := best(same_scale, metric):
        unscaled = ranking.gap(rival, unscaled_kl)
        if _is_explained(metric, unscaled, gap):
            return (
                f"Keep kl, with {SCALE}={kl.value(SCALE):g}: that scale explains the gain of "
                f"{name}, which is {metric.amount(unscaled)} without it."
            )
    if rival.config.distill.teacher or not is_scaled_kl(rival.config.loss):
        return None
    scale = rival.config.loss.power * rival.value(SCALE)
    if math.isclose(kl.value(SCALE), scale) and (_is_gain(metric, gap) or is_clear(gap)):
        return f"Keep kl, with {SCALE}={scale:g}: it and {name} are one objective."
    if _is_gain(metric, gap):
        return (
            f"A scale explains the lead of {name}, which is kl with its logits multiplied by "
            f"{scale:g}. Give kl {SCALE}={scale:g}."
        )
    return None


def _unjudged(ranking: Ranking) -> str:
    """Returns a sentence on the objectives that the metric cannot judge, if any."""
    unjudged = [
        group for group in ranking.challengers if not ranking.metric.can_judge(group.config)
    ]
    names = dict.fromkeys(group.objective.label for group in unjudged)
    if not names:
        return ""
    return f"Nothing calibrates {' or '.join(names)}, so {ranking.metric.name} cannot judge it."


def is_clear(gap: Estimate) -> bool:
    """Returns whether a difference is beyond both the noise and a rounding error."""
    return gap.is_significant and abs(gap.mean) > NEGLIGIBLE


def _is_gain(metric: Metric, gap: Estimate) -> bool:
    """Returns whether there is a lead to explain. On one seed, answers are too noisy to tell."""
    counts_alone = gap.count == 1 and not metric.is_of_answers
    return gap.mean < -NEGLIGIBLE and (counts_alone or gap.is_significant)


def _is_explained(metric: Metric, before: Estimate, after: Estimate) -> bool:
    return _is_gain(metric, before) and after.mean > SHARE_LEFT * before.mean


def _warnings(ranking: Ranking, rival: Group, kl: Group, gap: Estimate) -> Iterator[str]:
    if gap.count == 1:
        yield "One seed gives no interval. Add --grid=seed=0,1,2."
    for group in (rival, kl):
        if diverged := len(group.diverged):
            seeds = diverged + len(group.finished)
            yield f"{diverged} of the {seeds} seeds of {group.objective.label} diverged."
        if ranking.metric.is_of_answers and _tunings_tie(ranking, group):
            yield (
                f"Every tuning of {group.objective.label} has the same validation "
                f"{ranking.metric.name}, so none is best. If its runs have hardly moved, give them "
                "more steps or higher rates."
            )
        else:
            yield from _edge_warnings(ranking, group, is_behind_kl=gap.mean > 0)
    if ranking.metric.is_of_answers:
        yield from _answer_warnings(ranking, rival, kl)
    if ranking.metric == ranking.forgetting and len(ranking.groups) > 2:
        yield "The other text has no splits, so the best runs were chosen on the text that judges."
    baselines = len(ranking.baselines)
    challengers = len(ranking.challengers)
    if baselines < challengers and gap.mean < 0:
        yield (
            f"Kl got less tuning: its tunings number {baselines}, and its rivals' {challengers}. "
            f"Give it more of optimizer.learning_rate and {SCALE}, as `pdlm search` does."
        )


def _answer_warnings(ranking: Ranking, *sides: Group) -> Iterator[str]:
    for group in sides:
        cut = group.over_seeds(lambda result: result["answers"]["cut"], ranking.split).mean
        if cut > _MANY_CUT:
            yield (
                f"{cut:.0%} of the answers of {group.objective.label} reached the length limit, "
                "and were judged as they stood. answers.tokens sets it."
            )
    if not any(group.over_seeds(ranking.metric.value, ranking.split).mean for group in sides):
        yield (
            f"The {ranking.metric.name} of both is 0. Read some answers in the report, and see "
            "whether answers.checker suits them."
        )


def _tunings_tie(ranking: Ranking, group: Group) -> bool:
    """Returns whether an objective has several tunings, and all are level on validation."""
    gaps = [group.minus(other, ranking.metric.loss).mean for other in ranking.tunings(group)]
    return len(gaps) > 1 and not any(gaps)


def _edge_warnings(ranking: Ranking, group: Group, is_behind_kl: bool) -> Iterator[str]:
    """Yields a warning for each field whose best value has no tried value beyond it."""
    family = group.objective.family
    tried = {name: ranking.tried(group, name) for name in ranking.tuned}
    if not group.objective.is_kl:
        of_family = [other for other in ranking.challengers if other.objective.family == family]
        for name in ("loss.power", "loss.second_power"):
            tried[name] = {other.value(name) for other in of_family}
        if Family.named(family).is_kl_at_one:
            # Behind kl, the family's best power is 1, and going further from it would not help.
            tried["loss.power"] = set() if is_behind_kl else tried["loss.power"] | {1.0}
    for name, values in tried.items():
        value = group.value(name)
        if len(values) > 1 and value in (min(values), max(values)) and value != 0:
            side = "higher" if value == max(values) else "lower"
            yield (
                f"For {family}, the best {name}={value:g} is at the edge of the grid. "
                f"Try a {side} one."
            )
