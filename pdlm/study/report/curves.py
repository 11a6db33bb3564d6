"""The figures that follow training, epoch by epoch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from pdlm.study import scores
from pdlm.study.report import style
from pdlm.study.report.groups import Group, Measure, Setting, families
from pdlm.study.report.runs import Run
from pdlm.study.report.style import Plot
from pdlm.study.statistics import estimate

_Series = dict[int, dict[int, float]]  # by seed, then by epoch


def learning(setting: Setting, estimator: str) -> Plot:
    """The paper's Figure 1, and below it what is too small to see there."""
    measures: dict[str, Measure] = {"overall, nats": scores.overall}
    if setting.buckets:
        measures["rarest bucket, nats"] = partial(scores.bucket, index=setting.buckets[-1])
    kl, shown = setting.kl(estimator), families(setting.of(estimator))
    relative = bool(kl and setting.buckets and setting.challengers(estimator))
    labels = [*measures, *["rarest bucket minus kl"] * relative]
    figure, grid = style.panels(labels, shown, "epoch")
    for column, group, look in _lines(setting, estimator):
        for axes, measure in zip(grid[:, column], measures.values(), strict=False):
            draw(axes, series(group, measure), look)
        if relative and kl:
            rare = measures["rarest bucket, nats"]
            draw(grid[-1, column], _minus(series(group, rare), series(kl, rare)), look)
    if relative:
        style.difference_scale(grid[-1])
    style.legend(figure)
    caption = (
        "Raw validation cross-entropy, as in the paper's Figure 1. Bands are one standard "
        "deviation over seeds."
    )
    return Plot(f"learning-{estimator}", f"Learning curves, {estimator}", caption, figure)


def counterpart(setting: Setting, estimator: str) -> Plot:
    """The paper's Figure 5."""
    shown = families(setting.of(estimator))
    figure, grid = style.panels(["counterpart perplexity"], shown, "epoch", share_y="none")
    for column, group, look in _lines(setting, estimator):
        own = series(group, partial(scores.perplexity, kind=scores.COUNTERPART))
        draw(grid[0, column], own, look)
        dotted = look | {"linestyle": ":", "marker": None, "label": None, "linewidth": 1}
        draw(grid[0, column], series(group, scores.perplexity), dotted, band=False)
    for axes in grid[0]:
        style.log_scale(axes)
    grid[0, 0].plot([], [], ":", color="grey", label="raw perplexity")
    style.legend(figure)
    caption = (
        "Each objective's counterpart perplexity on validation, as in the paper's Figure 5. Two "
        "objectives' cannot be compared."
    )
    return Plot(f"counterpart-{estimator}", f"Counterparts by epoch, {estimator}", caption, figure)


def _lines(setting: Setting, estimator: str) -> Iterator[tuple[int, Group, dict[str, Any]]]:
    """For each family's panel its powers, then kl."""
    groups = setting.of(estimator)
    colours = style.power_colours(setting.powers(estimator))
    for column, family in enumerate(families(groups)):
        for group in setting.challengers(estimator):
            if group.objective.family != family:
                continue
            power = group.objective.power
            yield column, group, {"color": colours[power], "label": f"power {power:g}"}
        for group in setting.baselines(estimator):
            yield column, group, {"color": style.KL, "label": "kl"}


def series(group: Group, measure: Measure) -> _Series:
    """A measure of each seed's validations."""

    def by_epoch(run: Run) -> dict[int, float]:
        # An epoch's last row wins over those where `max_steps` paused it.
        return {row["epoch"]: measure(scores.validation(row)) for row in run.rows}

    # A trial that was stopped within an epoch has no point to put on this axis.
    runs = group.counted or [run for run in group.runs if run.status != "pruned"]
    return {run.config.seed: by_epoch(run) for run in runs if run.rows}


def _minus(ours: _Series, theirs: _Series) -> _Series:
    return {
        seed: {epoch: x - theirs[seed][epoch] for epoch, x in own.items() if epoch in theirs[seed]}
        for seed, own in ours.items()
        if seed in theirs
    }


def draw(axes: Axes, lines: _Series, look: dict[str, Any], band: bool = True) -> None:
    """The mean over seeds, with a band of one standard deviation."""
    # Only epochs that all seeds have, or the mean would jump where one of them ends.
    epochs = sorted(set.intersection(*map(set, lines.values()))) if lines else []
    if not epochs:
        return
    found = [estimate(own[epoch] for own in lines.values()) for epoch in epochs]
    mean, spread = np.array([(one.mean, one.spread) for one in found]).T
    look = {"marker": "o" if len(epochs) <= 12 else None, **look}
    axes.plot(epochs, mean, **look)
    if band and len(lines) > 1:
        axes.fill_between(
            epochs, mean - spread, mean + spread, color=look["color"], alpha=0.15, lw=0
        )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
