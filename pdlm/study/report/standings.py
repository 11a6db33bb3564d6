"""The tables and the figure that back a verdict. The report opens with them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdlm.objective import family_label
from pdlm.study.plan import JsonObject
from pdlm.study.report import formats, groups, style
from pdlm.study.report.formats import NONE, Table, headings
from pdlm.study.report.groups import Group, best
from pdlm.study.report.ranking import Ranking
from pdlm.study.report.style import Look, Plot
from pdlm.study.scores import OTHER, Metric

_LEAST_REACH = 0.003  # of the axis of differences, so that a tie does not look like a gap
_APART = 0.2  # two marks of one objective, as a share of the distance between objectives


def tables(ranking: Ranking, suffix: str) -> Iterator[Table]:
    """Yields those of a contest's tables that have something to compare."""
    if len(ranking.groups) > 1 or ranking.start:
        yield fair_table(ranking, f"fair{suffix}")
    if ranking.forgetting and ranking.chosen:
        yield forgetting_table(ranking, f"forgetting{suffix}")


def fair_table(ranking: Ranking, name: str) -> Table:
    """Returns each objective at its best tuning, by the ranking's metric."""
    metric = ranking.metric
    splits = {"valid": "valid", ranking.split: ranking.split}
    if metric == ranking.forgetting:
        splits = {ranking.split: "other text"}
    references = [_kl_label(ranking), *(["the start"] if ranking.start else [])]

    def cells(group: Group) -> list[str]:
        figures = [_mean(group, metric, split) for split in splits]
        gaps = [_gap(ranking, group, other, metric) for other in (ranking.kl, group.start)]
        return figures + gaps[: len(references)]

    rows = []
    for tunings in groups.by_terms(ranking.groups):
        if group := best(tunings, metric):
            counts = [str(len(tunings)), str(len(group.finished))]
            rows.append([group.label(ranking.tuned), *counts, *cells(group)])
            continue
        cause = "diverged" if metric.can_judge(tunings[0].config) else "not judged"
        blanks = [NONE] * (len(splits) + len(references))
        rows.append([tunings[0].label(), str(len(tunings)), cause, *blanks])
    if ranking.start:
        rows.append([ranking.start.label(), NONE, NONE, *cells(ranking.start)])
    against = [f"{splits[ranking.split]} against {other}" for other in references]
    columns = headings("objective", "tunings tried", "seeds", *splits.values(), *against)
    caption = (
        f"The {formats.with_unit(metric)} of each objective, at the tuning that is best on "
        "validation. Mean ± standard deviation over seeds. Differences are paired by "
        f"{'prompt and seed' if metric.is_of_answers else 'seed'}."
    )
    return Table(name, ranking.titled("Fair comparison"), caption, columns, rows, labels=1)


def forgetting_table(ranking: Ranking, name: str) -> Table:
    """Returns each objective's perplexity on the other text, and how training has changed it."""
    config = ranking.chosen[0].config
    as_read = Metric.untempered(config, name=OTHER)
    tempered = Metric.fair(config, name=OTHER)
    rows = []
    for group in ranking.shown:
        figures = [_mean(group, metric, ranking.split) for metric in (as_read, tempered)]
        gaps = [_gap(ranking, group, other, tempered) for other in (group.start, ranking.kl)]
        rows.append([group.label(ranking.tuned), *figures, *gaps])
    against = ("against the start", f"against {_kl_label(ranking)}")
    columns = headings("objective", "as read", "tempered", *against)
    caption = (
        f"Perplexity of the other text, {config.eval.other}. Lower is better. Tempered is at that "
        "text's own best temperature, so a model that is only sharper has not forgotten. "
        "Differences are of the tempered figure, paired by seed."
    )
    return Table(name, ranking.titled("Forgetting"), caption, columns, rows, labels=1)


def _kl_label(ranking: Ranking) -> str:
    return ranking.kl.label() if ranking.kl else "kl"


def _mean(group: Group, metric: Metric, split: str) -> str:
    return group.over_seeds(formats.in_unit(metric), split).to_text(formats.decimals(metric), NONE)


def _gap(ranking: Ranking, group: Group, other: Group | None, metric: Metric) -> str:
    gap = ranking.gap(group, other, metric) if other and other is not group else None
    return metric.amount(gap) if gap and gap.count else NONE


def plot(ranking: Ranking, name: str) -> Plot | None:
    """Draws each objective's difference from kl, and the best challenger beside the best kl."""
    metric = ranking.metric
    kl = ranking.kl
    rival = ranking.rival
    if not kl or not rival or not ranking.gap(rival, kl).count:
        return None
    others = [group for group in ranking.shown if group is not kl and ranking.gap(group, kl).count]
    looks = style.looks(ranking.shown)

    row_height = 0.45 if metric.is_of_answers else 0.25
    figure = Figure((10, max(3.4, 1.6 + row_height * len(others))), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])  # A phone shows the left one.
    value = formats.in_unit(metric)
    seeds = sorted(kl.by_seed(value).keys() & rival.by_seed(value).keys())
    for group in (kl, rival):
        by_seed = group.by_seed(value, ranking.split)
        values = [by_seed[seed] for seed in seeds]
        _draw_seeds(right, seeds, values, looks[group], group.label(ranking.tuned))
    right.set_title(formats.with_unit(metric, ranking.name_of(metric)))
    _draw_differences(left, ranking, {group: looks[group] for group in others}, kl)
    figure.legend(loc="outside lower center", ncols=4)
    caption = (
        "Left: each objective at its best tuning, against the best kl. Dots are seeds, and a bar "
        "is the 95% interval of their mean. "
    )
    if metric.is_of_answers:
        caption += "It covers the prompts too. Hollow marks are sampled at temperature 1. "
    caption += "Right: that kl and its best challenger, on each seed."
    return Plot(name, ranking.titled("Verdict"), caption, figure)


def search_plot(state: JsonObject) -> Plot | None:
    """Draws a search's best trial beside its best kl, on the fresh seeds."""
    records = state.get("confirmation")
    if not records:
        return None
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    seeds = [record["seed"] for record in records]
    family = state["winner"]["family"]
    label = family_label(family, state["winner"]["power"])
    _draw_seeds(axes, seeds, [record["kl"] for record in records], style.family_style("kl"), "kl")
    _draw_seeds(
        axes, seeds, [record["winner"] for record in records], style.family_style(family), label
    )
    axes.set_title(f"validation {state['target']}")
    figure.legend(loc="outside lower center", ncols=2)
    caption = "The best trial and the best kl, on seeds that no trial used."
    return Plot("verdict", "Verdict", caption, figure)


def _draw_seeds(
    axes: Axes, seeds: Sequence[int], values: Sequence[float], look: Look, label: str
) -> None:
    colour, marker = look
    # Hollow markers of two shapes both show where the runs tie.
    axes.plot(
        [str(seed) for seed in seeds],
        np.array(values, float),
        marker,
        color=colour,
        markerfacecolor="none",
        markersize=8,
        label=label,
    )
    axes.set_xlabel("seed")
    axes.set_xlim(-0.5, len(seeds) - 0.5)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(10, integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)


def _draw_differences(axes: Axes, ranking: Ranking, looks: dict[Group, Look], kl: Group) -> None:
    """Draws a row for each group. Answers get a second, hollow mark for temperature 1."""
    metric = ranking.metric
    readings = [metric, ranking.untempered] if metric.is_of_answers else [metric]
    for row, (group, (colour, marker)) in enumerate(looks.items()):
        for place, reading in enumerate(readings):
            gap = ranking.gap(group, kl, reading)
            if not math.isfinite(gap.mean):
                continue
            y = row + _APART * (2 * place - len(readings) + 1)
            differences = group.differences(kl, reading.loss, ranking.split)
            axes.plot(differences, [y + 0.12] * len(differences), ".", color=colour, alpha=0.5)
            axes.errorbar(
                gap.mean,
                y,
                xerr=np.nan_to_num(gap.margin),
                fmt=marker,
                color=colour,
                markerfacecolor="white" if reading.at_one else colour,
                markersize=6,
                capsize=3,
            )
    axes.axvline(0, color=style.KL_COLOUR, linewidth=0.8)
    axes.set_yticks(range(len(looks)), [group.label() for group in looks])
    axes.set_ylim(len(looks) - 0.5, -0.5)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, -_LEAST_REACH), max(high, _LEAST_REACH))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(
        lambda loss, _: metric.figure.describe_change(loss).removesuffix(" points")
    )
    axes.set_title(f"difference from {kl.label()}")
    axes.set_xlabel("left of the line is better")
    if metric.is_of_answers:
        axes.invert_xaxis()  # So a gain in points lies on the right, as on any axis.
        axes.set_xlabel("points; right of the line is better")
        for reading in readings:  # only for the legend
            fill = "white" if reading.at_one else "grey"
            axes.plot([], [], "o-", color="grey", markerfacecolor=fill, label=reading.name)
