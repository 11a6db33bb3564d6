"""The figure that shows how each objective trades frequent words for rare ones."""

from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from pdlm.study import scores, temperature
from pdlm.study.report import style
from pdlm.study.report.groups import Group, Setting
from pdlm.study.report.style import BARS_CAPTION, WIDEST, Plot

_LABEL_SIZE = (0.09, 0.04)  # as shares of a panel's width and height


class _Label(NamedTuple):
    text: str
    position: tuple[float, float]
    colour: str


def frequent_against_rare(setting: Setting, estimators: list[str]) -> Plot:
    """Draws each objective's loss on the two outer buckets, beside kl at other temperatures."""
    outer_buckets = [setting.buckets[0], setting.buckets[-1]]
    x_label = "most frequent bucket, nats"
    figure, grid = style.panels(["rarest bucket, nats"], estimators, x_label, share_y="none")
    for axes, estimator in zip(grid[0], estimators, strict=True):
        groups = setting.with_results(estimator)
        labels = _draw_objectives(axes, groups, outer_buckets)
        if kl := setting.kl(estimator):
            _draw_temperatures(axes, kl, outer_buckets, is_alone=len(groups) == 1)
        axes.margins(0.16, 0.1)
        _write_without_overlap(axes, labels)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    style.legend(figure)
    caption = (
        "Raw validation cross-entropy. The line is kl read at other temperatures T. Only a point "
        f"below the line does more than a temperature. {BARS_CAPTION} Runs with over {WIDEST} "
        "times the best perplexity are left out."
    )
    return Plot("frequent-rare", "Frequent against rare words", caption, figure)


def _draw_objectives(axes: Axes, groups: list[Group], outer_buckets: list[int]) -> list[_Label]:
    """Draws a point for each group, and returns the labels that give their powers."""
    perplexities = [group.over_seeds(scores.perplexity).mean for group in groups]
    labels = []
    for group, perplexity in zip(groups, perplexities, strict=True):
        x, y = (group.over_seeds(partial(scores.bucket, index=index)) for index in outer_buckets)
        if perplexity > WIDEST * min(perplexities) or not np.isfinite([x.mean, y.mean]).all():
            continue
        objective = group.objective
        colour, marker = style.family_style(objective.family)
        axes.errorbar(
            x.mean,
            y.mean,
            yerr=np.nan_to_num(y.spread),
            xerr=np.nan_to_num(x.spread),
            fmt=marker,
            color=colour,
            elinewidth=0.7,
            markersize=5,
            label=objective.family,
            zorder=4 if objective.is_kl else 3,
        )
        if powers := objective.label.removeprefix(objective.family).strip():
            labels.append(_Label(powers, (x.mean, y.mean), colour))
    return labels


def _draw_temperatures(axes: Axes, kl: Group, outer_buckets: list[int], is_alone: bool) -> None:
    """Draws kl's curve across the width of the points, and at least from T = 0.9 to 1.1.

    If kl is alone in the panel, the whole curve is drawn.
    """
    curves = [run.curve for run in kl.counted if run.curve]
    if not curves:
        return

    def positions(temperatures: np.ndarray) -> np.ndarray:
        """Returns the mean over seeds of the two buckets' losses, `[temperatures, 2]`."""
        by_seed = [temperature.interpolate(curve, temperatures)[1] for curve in curves]
        return np.mean(by_seed, axis=0)[:, outer_buckets]

    fine = temperature.FINE[::20]
    x, y = positions(fine).T
    left, right = axes.dataLim.intervalx
    is_near_one = np.abs(fine - 1) < 0.125
    is_among_points = (left <= x) & (x <= right)
    wanted = fine if is_alone else fine[is_near_one | is_among_points]
    lowest, highest = wanted.min(), wanted.max()
    is_drawn = (lowest <= fine) & (fine <= highest)
    axes.plot(x[is_drawn], y[is_drawn], color="grey", zorder=1, label="kl at temperature T")

    marked = [t for t in temperature.TEMPERATURES if lowest <= t <= highest and t != 1]
    for value, (mark_x, mark_y) in zip(marked, positions(np.array(marked)), strict=True):
        axes.plot(mark_x, mark_y, "|", color="grey", markersize=7, zorder=1)
        _write(axes, _Label(f"T={value:g}", (mark_x, mark_y), "dimgrey"), is_above=False)


def _write_without_overlap(axes: Axes, labels: list[_Label]) -> None:
    """Writes the labels, and skips each that would lie on an earlier one."""
    size = np.array(_LABEL_SIZE) * axes.dataLim.size
    taken: list[tuple[float, float]] = []
    for label in labels:
        distances = [np.abs(np.subtract(label.position, other)) for other in taken]
        if not any((distance < size).all() for distance in distances):
            _write(axes, label, is_above=True)
            taken.append(label.position)


def _write(axes: Axes, label: _Label, is_above: bool) -> None:
    """Writes a label above and to the right of its point, or else below and to the left."""
    axes.annotate(
        label.text,
        label.position,
        xytext=(4, 2) if is_above else (-4, -2),
        textcoords="offset points",
        color=label.colour,
        fontsize=7.5,
        horizontalalignment="left" if is_above else "right",
        verticalalignment="bottom" if is_above else "top",
    )
