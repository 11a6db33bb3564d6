"""The figures that follow training, epoch by epoch."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from pdlm.study import scores
from pdlm.study.report import style
from pdlm.study.report.groups import Group, Measure, Setting, families
from pdlm.study.report.runs import Run
from pdlm.study.report.style import Plot
from pdlm.study.statistics import estimate

Series = dict[int, dict[int, float]]  # a figure by seed, and then by epoch

_MOST_MARKERS = 12  # A line through more epochs than this has none.


def learning(setting: Setting, estimator: str) -> Plot:
    """Draws the paper's Figure 1, and below it the difference from kl on the rarest bucket."""
    kl = setting.kl(estimator)
    labels = ["overall, nats"]
    if setting.buckets:
        labels.append("rarest bucket, nats")
    has_differences = bool(kl and setting.buckets and setting.challengers(estimator))
    if has_differences:
        labels.append("rarest bucket minus kl")
    figure, grid = style.panels(labels, families(setting.groups_of(estimator)), "epoch")

    for column, group, colour, label in _lines(setting, estimator):
        draw(grid[0, column], series(group, scores.overall), colour, label)
        if not setting.buckets:
            continue
        rarest = partial(scores.bucket, index=setting.buckets[-1])
        draw(grid[1, column], series(group, rarest), colour, label)
        if kl and has_differences:
            differences = _minus(series(group, rarest), series(kl, rarest))
            draw(grid[2, column], differences, colour, label)
    if has_differences:
        style.difference_scale(grid[2])
    style.legend(figure)
    caption = (
        "Raw validation cross-entropy, as in the paper's Figure 1. Bands are one standard "
        "deviation over seeds."
    )
    return Plot(f"learning-{estimator}", f"Learning curves, {estimator}", caption, figure)


def counterpart(setting: Setting, estimator: str) -> Plot:
    """Draws the paper's Figure 5: each objective's counterpart perplexity, and its raw one."""
    columns = families(setting.groups_of(estimator))
    figure, grid = style.panels(["counterpart perplexity"], columns, "epoch", share_y="none")
    for column, group, colour, label in _lines(setting, estimator):
        axes = grid[0, column]
        counterparts = series(group, partial(scores.perplexity, kind=scores.COUNTERPART))
        draw(axes, counterparts, colour, label)
        epochs, raw, _ = _over_seeds(series(group, scores.perplexity))
        if epochs:
            axes.plot(epochs, raw, color=colour, linestyle=":", linewidth=1)
    for axes in grid[0]:
        style.log_scale(axes)
    grid[0, 0].plot([], [], ":", color="grey", label="raw perplexity")  # only for the legend
    style.legend(figure)
    caption = (
        "Each objective's counterpart perplexity on validation, as in the paper's Figure 5. Two "
        "objectives' cannot be compared."
    )
    return Plot(f"counterpart-{estimator}", f"Counterparts by epoch, {estimator}", caption, figure)


def series(group: Group, measure: Measure) -> Series:
    """Returns a figure from each validation of each of a group's seeds."""

    def by_epoch(run: Run) -> dict[int, float]:
        # An epoch's last row wins over those where `max_steps` paused it.
        return {row["epoch"]: measure(scores.validation(row)) for row in run.rows}

    # A trial that was stopped within an epoch has no point to put on this axis.
    runs = group.counted or [run for run in group.runs if run.status != "pruned"]
    return {run.config.seed: by_epoch(run) for run in runs if run.rows}


def draw(axes: Axes, by_seed: Series, colour: ColorType, label: str) -> None:
    """Draws the mean over seeds, with a band of one standard deviation."""
    epochs, mean, spread = _over_seeds(by_seed)
    if not epochs:
        return
    marker = "o" if len(epochs) <= _MOST_MARKERS else None
    axes.plot(epochs, mean, color=colour, marker=marker, label=label)
    if len(by_seed) > 1:
        low, high = mean - spread, mean + spread
        axes.fill_between(epochs, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))


def _lines(setting: Setting, estimator: str) -> Iterator[tuple[int, Group, ColorType, str]]:
    """Yields the column, group, colour and label of each line: a family's powers, then kl."""
    colours = style.power_colours(setting.powers(estimator))
    for column, family in enumerate(families(setting.groups_of(estimator))):
        for group in setting.challengers(estimator):
            if group.objective.family == family:
                power = group.objective.power
                yield column, group, colours[power], f"power {power:g}"
        for group in setting.baselines(estimator):
            yield column, group, style.KL_COLOUR, "kl"


def _over_seeds(by_seed: Series) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Returns the epochs that all seeds have, and the mean and standard deviation at each.

    With the other epochs, the mean would jump where one of the seeds ends.
    """
    epochs = sorted(set.intersection(*map(set, by_seed.values()))) if by_seed else []
    estimates = [estimate(by_epoch[epoch] for by_epoch in by_seed.values()) for epoch in epochs]
    means = np.array([found.mean for found in estimates])
    spreads = np.array([found.spread for found in estimates])
    return epochs, means, spreads


def _minus(ours: Series, theirs: Series) -> Series:
    """Returns the differences at the seeds and epochs that both have."""
    differences = {}
    for seed, by_epoch in ours.items():
        if seed in theirs:
            shared = [epoch for epoch in by_epoch if epoch in theirs[seed]]
            differences[seed] = {epoch: by_epoch[epoch] - theirs[seed][epoch] for epoch in shared}
    return differences
