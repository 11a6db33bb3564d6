"""The figures that compare trained models."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from pdlm.losses import Family
from pdlm.study import scores, temperature
from pdlm.study.report import curves, style
from pdlm.study.report.groups import Group, Setting, families
from pdlm.study.report.style import Plot
from pdlm.study.scores import CALIBRATED, RAW

_BARS = "Bars are one standard deviation over seeds."
_WIDEST = 50  # A collapsed run would flatten all others.


def plots(setting: Setting) -> Iterator[Plot]:
    """Those that the setting has results for."""
    started = [e for e in setting.estimators if any(r.rows for g in setting.of(e) for r in g.runs)]
    ended = [e for e in setting.estimators if any(group.counted for group in setting.of(e))]
    if ended:
        yield power(setting, ended)
    if ended and len(setting.buckets) > 1:
        yield frequent_against_rare(setting, ended)
    yield from (buckets(setting, estimator) for estimator in ended if setting.buckets)
    yield from (curves.learning(setting, estimator) for estimator in started)
    yield from (curves.counterpart(setting, estimator) for estimator in started)


def power(setting: Setting, estimators: list[str]) -> Plot:
    """The paper's Figure 4."""
    splits = ["valid", "test"] if any(run.test for run in setting.runs) else ["valid"]
    figure, grid = style.panels(
        [f"{s} perplexity" for s in splits], estimators, "power", share_y="none"
    )
    for (row, column), axes in np.ndenumerate(grid):
        estimator, kl = estimators[column], setting.kl(estimators[column])
        for family in families(group for group in setting.of(estimator) if group.counted):
            own = [group for group in setting.of(estimator, family) if group.counted]
            record = Family.named(family)
            joins_kl = record.is_kl_at_one and all(group.objective.power != 1 for group in own)
            line = sorted([*own, kl] if kl and joins_kl else own, key=lambda g: g.objective.power)
            for kind in (RAW, CALIBRATED) if record.calibration else (RAW,):
                _draw_family(axes, line, family, kind, splits[row])
        if kl:
            level = kl.over_seeds(scores.perplexity, splits[row]).mean
            axes.axhline(level, color=style.KL, linewidth=0.8, label="kl")
        style.log_scale(axes, _WIDEST)
    style.legend(figure)
    caption = (
        f"As in the paper's Figure 4. Solid lines are raw, and dashed ones calibrated. {_BARS} "
        f"Points over {_WIDEST} times the best are left above the panel."
    )
    return Plot("power", "Perplexity against power", caption, figure)


def _draw_family(axes: Axes, groups: list[Group], family: str, kind: str, split: str) -> None:
    found = [group.over_seeds(partial(scores.perplexity, kind=kind), split) for group in groups]
    colour, marker = style.family_look(family)
    axes.errorbar(
        [group.objective.power for group in groups],
        np.nan_to_num([one.mean for one in found], nan=np.nan, posinf=np.nan),
        [one.spread if one.spread < one.mean else 0 for one in found],
        color=colour,
        marker=marker,
        markerfacecolor=colour if kind == RAW else "white",
        linestyle="-" if kind == RAW else "--",
        elinewidth=0.8,
        label=family if kind == RAW else f"{family}, calibrated",
    )


def buckets(setting: Setting, estimator: str) -> Plot:
    """The paper's Figures 2, 3 and 6 to 9, as differences."""
    groups = [group for group in setting.of(estimator) if group.counted]
    shown = families(groups)
    kl = setting.kl(estimator) if any(not group.objective.is_kl for group in groups) else None
    labels = [f"{name}{' minus kl' * bool(kl)}, nats" for name in ("raw", "calibrated")]
    figure, grid = style.panels(labels, shown, "bucket, from frequent to rare words", share_y="all")
    colours = style.power_colours(setting.powers(estimator))
    for (row, column), axes in np.ndenumerate(grid):
        own = [group for group in groups if group.objective.family == shown[column]]
        width = 0.8 / len(own)
        for place, group in enumerate(own):
            kind, (_, family, its_power) = (RAW, CALIBRATED)[row], group.objective
            measures = [partial(scores.bucket, index=i, kind=kind) for i in setting.buckets]
            found = [group.minus(kl, m) if kl else group.over_seeds(m) for m in measures]
            axes.bar(
                np.array(setting.buckets) + (place - (len(own) - 1) / 2) * width,
                np.nan_to_num([one.mean for one in found], posinf=0),
                width,
                yerr=np.nan_to_num([one.spread for one in found], posinf=0),
                color="grey" if group.objective.is_kl else colours[its_power],
                error_kw={"elinewidth": 0.7},
                label=family if group.objective.is_kl else f"power {its_power:g}",
            )
        axes.axhline(0, color=style.KL, linewidth=0.8)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(False, axis="x")
    if kl:
        style.difference_scale(grid.ravel())
    style.legend(figure)
    what = (
        "minus that of kl on the same seed; below 0 is better" if kl else "with no kl to subtract"
    )
    caption = f"Each bucket's validation cross-entropy, {what}. {_BARS}"
    return Plot(f"buckets-{estimator}", f"Buckets, {estimator}", caption, figure)


def frequent_against_rare(setting: Setting, estimators: list[str]) -> Plot:
    """Whether an objective trades frequent words for rare ones better than a temperature does."""
    ends = [setting.buckets[0], setting.buckets[-1]]
    x_label = "most frequent bucket, nats"
    figure, grid = style.panels(["rarest bucket, nats"], estimators, x_label, share_y="none")
    for axes, estimator in zip(grid[0], estimators, strict=True):
        groups = [group for group in setting.of(estimator) if group.counted]
        means, notes = [group.over_seeds(scores.perplexity).mean for group in groups], []
        for group in (g for g, m in zip(groups, means, strict=True) if m <= _WIDEST * min(means)):
            x, y = (group.over_seeds(partial(scores.bucket, index=index)) for index in ends)
            if not np.isfinite([x.mean, y.mean]).all():
                continue
            _, family, its_power = group.objective
            colour, marker = style.family_look(family)
            y_bar, x_bar = np.nan_to_num([y.spread, x.spread])
            look = {"color": colour, "elinewidth": 0.7, "markersize": 5, "label": family}
            look["zorder"] = 4 if group.objective.is_kl else 3
            axes.errorbar(x.mean, y.mean, y_bar, x_bar, fmt=marker, **look)
            if Family.named(family).has_power:
                notes.append((f"{its_power:g}", (x.mean, y.mean), colour))
        if kl := setting.kl(estimator):
            _trace(axes, kl, ends, alone=len(groups) == 1)
        axes.margins(0.16, 0.1)
        _label_apart(axes, notes)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    style.legend(figure)
    caption = (
        "Raw validation cross-entropy. The line is kl read at other temperatures T. Only a point "
        f"below the line does more than a temperature. {_BARS} Runs with over {_WIDEST} times the "
        "best perplexity are left out."
    )
    return Plot("frequent-rare", "Frequent against rare words", caption, figure)


def _trace(axes: Axes, kl: Group, ends: list[int], alone: bool) -> None:
    """kl's curve, over the width of the points and at least from T = 0.9 to 1.1."""
    known = [run.curve for run in kl.counted if run.curve]
    if not known:
        return

    def mean_at(temperatures: np.ndarray) -> np.ndarray:
        return np.mean([temperature.interpolate(c, temperatures)[1][:, ends] for c in known], 0).T

    fine, marked = temperature.FINE[::20], np.array(temperature.TEMPERATURES)
    (x, y), (left, right) = mean_at(fine), axes.dataLim.intervalx
    near = fine[alone | (np.abs(fine - 1) < 0.125) | ((left <= x) & (x <= right))]
    drawn = (near.min() <= fine) & (fine <= near.max())
    axes.plot(x[drawn], y[drawn], color="grey", zorder=1, label="kl at temperature T")
    marked = marked[(near.min() <= marked) & (marked <= near.max()) & (marked != 1)]
    for value, point in zip(marked, mean_at(marked).T, strict=True):
        axes.plot(*point, "|", color="grey", markersize=7, zorder=1)
        _note(axes, f"T={value:g}", tuple(point), "dimgrey", -4)


def _label_apart(axes: Axes, notes: list[tuple[str, tuple[float, float], str]]) -> None:
    """Labels the points, but for those whose label would lie on another."""
    room = np.array([0.09, 0.04]) * axes.dataLim.size
    placed: list[tuple[float, float]] = []
    for text, point, colour in notes:
        if not any((np.abs(np.subtract(point, other)) < room).all() for other in placed):
            _note(axes, text, point, colour, 4)
            placed.append(point)


def _note(axes: Axes, text: str, point: tuple[float, ...], colour: str, offset: int) -> None:
    """Above and to the right of the point, or below and to the left if `offset` is negative."""
    corner = {"ha": "left", "va": "bottom"} if offset > 0 else {"ha": "right", "va": "top"}
    look = {"textcoords": "offset points", "color": colour, "fontsize": 7.5, **corner}
    axes.annotate(text, point, (offset, offset / 2), **look)  # type: ignore[arg-type]
