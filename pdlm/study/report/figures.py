"""The figures of a setting, and those among them that compare perplexities and buckets."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from pdlm.losses import Family
from pdlm.study import scores
from pdlm.study.report import curves, style
from pdlm.study.report.groups import Group, Setting, Variant, variants
from pdlm.study.report.style import BARS_CAPTION, WIDEST, Plot
from pdlm.study.report.trade_off import frequent_against_rare
from pdlm.study.scores import CALIBRATED, RAW

_BARS_WIDTH = 0.8  # of all the bars of one bucket


def plots(setting: Setting) -> Iterator[Plot]:
    """Yields the figures that the setting has results for."""
    with_results = [name for name in setting.estimators if setting.with_results(name)]
    if with_results:
        yield power(setting, with_results)
    if with_results and len(setting.buckets) > 1:
        yield frequent_against_rare(setting, with_results)
    if setting.buckets:
        for estimator in with_results:
            yield buckets(setting, estimator)
    validated = [name for name in setting.estimators if _has_validated(setting, name)]
    for estimator in validated:
        yield curves.learning(setting, estimator)
    for estimator in validated:
        yield curves.counterpart(setting, estimator)


def _has_validated(setting: Setting, estimator: str) -> bool:
    return any(run.rows for group in setting.groups_of(estimator) for run in group.runs)


def power(setting: Setting, estimators: list[str]) -> Plot:
    """Draws the paper's Figure 4: perplexity against power, with a line for each family."""
    labels = [f"{split} perplexity" for split in setting.splits]
    figure, grid = style.panels(labels, estimators, "power", share_y="none")
    for (row, column), axes in np.ndenumerate(grid):
        split, estimator = setting.splits[row], estimators[column]
        shown = variants(setting.with_results(estimator))
        for variant in shown:
            line = _groups_on_line(setting, estimator, variant)
            look = style.family_style(variant.family, _place_in_family(variant, shown))
            _draw_family(axes, line, variant.label, look, RAW, split)
            if Family.named(variant.family).calibration:
                _draw_family(axes, line, variant.label, look, CALIBRATED, split)
        if kl := setting.kl(estimator):
            level = kl.over_seeds(scores.perplexity, split).mean
            axes.axhline(level, color=style.KL_COLOUR, linewidth=0.8, label="kl")
        style.log_scale(axes, WIDEST)
    style.legend(figure)
    caption = (
        "As in the paper's Figure 4. Solid lines are raw, and dashed ones calibrated. "
        f"{BARS_CAPTION} Points over {WIDEST} times the best are left above the panel."
    )
    return Plot("power", "Perplexity against power", caption, figure)


def _place_in_family(variant: Variant, shown: list[Variant]) -> int:
    return [other for other in shown if other.family == variant.family].index(variant)


def _groups_on_line(setting: Setting, estimator: str, variant: Variant) -> list[Group]:
    """Returns a family's groups in the order of their powers. kl may stand for power 1."""
    line = [one for one in setting.with_results(estimator) if one.objective.variant == variant]
    has_power_one = any(group.objective.power == 1 for group in line)
    kl = setting.kl(estimator)
    if kl and Family.named(variant.family).is_kl_at_one and not has_power_one:
        line.append(kl)
    return sorted(line, key=lambda group: group.objective.power)


def _draw_family(
    axes: Axes, groups: list[Group], label: str, look: tuple[str, str], kind: str, split: str
) -> None:
    estimates = [group.over_seeds(partial(scores.perplexity, kind=kind), split) for group in groups]
    colour, marker = look
    axes.errorbar(
        [group.objective.power for group in groups],
        np.nan_to_num([found.mean for found in estimates], nan=np.nan, posinf=np.nan),
        # A bar that reached below 0 could not be drawn on a log scale.
        [found.spread if found.spread < found.mean else 0 for found in estimates],
        color=colour,
        marker=marker,
        markerfacecolor=colour if kind == RAW else "white",
        linestyle="-" if kind == RAW else "--",
        elinewidth=0.8,
        label=label if kind == RAW else f"{label}, calibrated",
    )


def buckets(setting: Setting, estimator: str) -> Plot:
    """Draws the paper's Figures 2, 3 and 6 to 9, as differences from kl."""
    groups = setting.with_results(estimator)
    columns = variants(groups)
    has_challengers = any(not group.objective.is_kl for group in groups)
    kl = setting.kl(estimator) if has_challengers else None
    labels = [f"{name} minus kl, nats" if kl else f"{name}, nats" for name in ("raw", "calibrated")]
    x_label = "bucket, from frequent to rare words"
    figure, grid = style.panels(labels, [one.label for one in columns], x_label, share_y="all")
    colours = style.power_colours(setting.powers(estimator))
    for (row, column), axes in np.ndenumerate(grid):
        of_family = [group for group in groups if group.objective.variant == columns[column]]
        _draw_bars(axes, of_family, kl, setting.buckets, (RAW, CALIBRATED)[row], colours)
        axes.axhline(0, color=style.KL_COLOUR, linewidth=0.8)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(False, axis="x")
    if kl:
        style.difference_scale(grid.ravel())
        reference = "minus that of kl on the same seed; below 0 is better"
    else:
        reference = "with no kl to subtract"
    style.legend(figure)
    caption = f"Each bucket's validation cross-entropy, {reference}. {BARS_CAPTION}"
    return Plot(f"buckets-{estimator}", f"Buckets, {estimator}", caption, figure)


def _draw_bars(
    axes: Axes,
    groups: list[Group],
    kl: Group | None,
    indices: list[int],
    kind: str,
    colours: dict[float, ColorType],
) -> None:
    """Draws a bar for each group at each bucket. With `kl`, it shows the difference from that."""
    width = _BARS_WIDTH / len(groups)
    measures = [partial(scores.bucket, index=index, kind=kind) for index in indices]
    for place, group in enumerate(groups):
        estimates = [
            group.minus(kl, measure) if kl else group.over_seeds(measure) for measure in measures
        ]
        objective = group.objective
        offset = (place - (len(groups) - 1) / 2) * width
        axes.bar(
            np.array(indices) + offset,
            np.nan_to_num([found.mean for found in estimates], posinf=0),
            width,
            yerr=np.nan_to_num([found.spread for found in estimates], posinf=0),
            color="grey" if objective.is_kl else colours[objective.power],
            error_kw={"elinewidth": 0.7},
            label=objective.family if objective.is_kl else f"power {objective.power:g}",
        )
