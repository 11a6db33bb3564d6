"""The figure that a report opens with: the pair of its verdict, seed by seed."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdlm.objective import family_label
from pdlm.study.plan import JsonObject
from pdlm.study.report import style
from pdlm.study.report.conclusion import SPLITS
from pdlm.study.report.contests import Contest, Entry, best
from pdlm.study.report.style import Plot
from pdlm.study.statistics import estimate

_LEAST_REACH = 0.003  # of the axis of differences, so that a tie does not look like a gap


def of_contest(contest: Contest, name: str) -> Plot | None:
    """Draws the best challenger beside the best kl, and each objective's difference from kl."""
    fair = contest.fair
    split = contest.split
    kl = best(contest.baselines, fair)
    rival = best(contest.challengers, fair)
    if not kl or not rival or not rival.differences(kl, fair, split):
        return None
    objectives = dict.fromkeys(entry.objective for entry in contest.challengers)
    candidates = [best(contest.of_objective(objective), fair) for objective in objectives]
    challengers = [one for one in candidates if one and one.differences(kl, fair, split)]

    figure = Figure((10, max(3.4, 1.6 + 0.25 * len(challengers))), layout="constrained")
    left, right = figure.subplots(1, 2)
    seeds = sorted(kl.losses(fair).keys() & rival.losses(fair).keys())
    for entry in (kl, rival):
        values = {run.config.seed: fair.value(getattr(run, split)) for run in entry.finished}
        family = entry.config.loss.divergence
        _draw_seeds(left, seeds, [values[seed] for seed in seeds], family, contest.label(entry))
    left.set_title(f"{SPLITS[split]} {fair.name}")
    _draw_differences(right, contest, challengers, kl)
    figure.legend(loc="outside lower center", ncols=2)
    caption = (
        "Left: the best kl and its best challenger, on each seed. Right: each objective at its "
        "best tuning, against that kl. Dots are seeds, and a bar is the 95% interval of their mean."
    )
    return Plot(name, f"Verdict: {contest.title}" if contest.title else "Verdict", caption, figure)


def of_search(state: JsonObject) -> Plot | None:
    """Draws a search's best trial beside its best kl, on the fresh seeds."""
    records = state.get("confirmation")
    if not records:
        return None
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    seeds = [record["seed"] for record in records]
    family = state["winner"]["family"]
    label = family_label(family, state["winner"]["power"])
    _draw_seeds(axes, seeds, [record["kl"] for record in records], "kl", "kl")
    _draw_seeds(axes, seeds, [record["winner"] for record in records], family, label)
    axes.set_title(f"validation {state['target']}")
    figure.legend(loc="outside lower center", ncols=2)
    caption = "The best trial and the best kl, on seeds that no trial used."
    return Plot("verdict", "Verdict", caption, figure)


def _draw_seeds(
    axes: Axes, seeds: Sequence[int], values: Sequence[float], family: str, label: str
) -> None:
    colour, marker = style.family_style(family)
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


def _draw_differences(
    axes: Axes, contest: Contest, challengers: Sequence[Entry], kl: Entry
) -> None:
    for row, entry in enumerate(challengers):
        differences = entry.differences(kl, contest.fair, contest.split)
        found = estimate(differences)
        if not math.isfinite(found.mean):
            continue
        colour, marker = style.family_style(entry.config.loss.divergence)
        axes.plot(differences, [row + 0.15] * len(differences), ".", color=colour, alpha=0.5)
        margin = np.nan_to_num(found.margin)
        axes.errorbar(found.mean, row, xerr=margin, fmt=marker, color=colour, capsize=3)
    axes.axvline(0, color=style.KL_COLOUR, linewidth=0.8)
    axes.set_yticks(range(len(challengers)), [entry.objective for entry in challengers])
    axes.set_ylim(len(challengers) - 0.5, -0.5)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, -_LEAST_REACH), max(high, _LEAST_REACH))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda loss, _: contest.fair.figure.describe_change(loss))
    axes.set_title("difference from kl")
    axes.set_xlabel("left of the line is better")
