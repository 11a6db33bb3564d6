"""What a student gains from its own answers, where a sweep has distilled on fixed text too."""

from collections.abc import Iterator, Sequence

from pdlm.config import Config
from pdlm.study.points import RATE
from pdlm.study.report import groups
from pdlm.study.report.ranking import Ranking
from pdlm.study.report.verdict import Conclusion, Verdict, is_clear
from pdlm.study.statistics import Estimate

_SHARE = "distill.on_policy"


def conclusions(rankings: Sequence[Ranking]) -> Iterator[Conclusion]:
    """Yields one for each on-policy contest that has a twin on fixed text."""
    ignored = (*groups.IN_CONTEST, _SHARE)
    for title, twins in groups.by_shared_fields(rankings, _planned, ignored):
        by_share = {_planned(ranking).distill.on_policy: ranking for ranking in twins}
        fixed = by_share.pop(0, None)
        for share, ranking in by_share.items():
            if fixed and (conclusion := _conclude(ranking, fixed)):
                where = ", ".join(filter(None, [title, f"{_SHARE}={share:g} against 0"]))
                yield conclusion._replace(headline=f"With {where}: {conclusion.headline}")


def _planned(ranking: Ranking) -> Config:
    return ranking.groups[0].runs[0].config


def _conclude(on_policy: Ranking, fixed: Ranking) -> Conclusion | None:
    """Compares each objective that both have finished, at its best tuning in either."""
    metric = on_policy.metric
    twins = {group.objective: group for group in fixed.chosen}
    pairs = [(own, twins[own.objective]) for own in on_policy.chosen if own.objective in twins]
    if not pairs or metric.doubt:
        return None
    gap = on_policy.mean_gap(pairs)
    if not gap.count:
        return None
    loser = fixed if gap.mean < 0 else on_policy
    is_loser_tuned = all(len(loser.tried(own, RATE)) > 1 for own, _ in pairs)
    subject = "On average over the objectives, the" if len(pairs) > 1 else "The"
    verdict, headline = _judge(f"{subject} student's own answers", gap, is_loser_tuned)
    each = [
        f"{metric.amount(on_policy.gap(own, twin))} for {own.objective.label}"
        for own, twin in pairs
    ]
    text = f"The {on_policy.name_of(metric)} differs by {', and by '.join(each)}."
    if len(pairs) > 1:
        text += f" Their mean is {metric.amount(gap)}."
    return Conclusion(verdict, headline, [text], [])


def _judge(subject: str, gap: Estimate, is_loser_tuned: bool) -> tuple[Verdict, str]:
    if not is_clear(gap):
        return "within_noise", f"{subject} are not shown to differ from fixed text."
    verdict: Verdict = "better" if gap.mean < 0 else "worse"
    if not is_loser_tuned:
        return "one_rate", f"{subject} look {verdict} than fixed text, but at only one rate."
    return verdict, f"{subject} are {verdict} than fixed text."
