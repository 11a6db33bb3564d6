"""The figures that follow training, by epoch or by step."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from pdlm.study import scores
from pdlm.study.report import style
from pdlm.study.report.groups import Group, Measure, Setting, variants
from pdlm.study.report.runs import Run
from pdlm.study.report.style import Plot
from pdlm.study.statistics import estimate

Series = dict[int, dict[int, float]]  # a figure by seed, and then by epoch or by step
Unit = Literal["epoch", "step"]  # of the horizontal axis

_MOST_MARKERS = 12  # A line through more points than this has none.


def learning(setting: Setting, estimator: str) -> Plot:
    """Draws the paper's Figure 1, and below it the difference from kl on the rarest bucket."""
    kl, unit = setting.kl(estimator), unit_for(setting.runs)
    labels = ["overall, nats"]
    if setting.buckets:
        labels.append("rarest bucket, nats")
    has_differences = bool(kl and setting.buckets and setting.challengers(estimator))
    if has_differences:
        labels.append("rarest bucket minus kl")
    figure, grid = style.panels(labels, _titles(setting, estimator), unit)

    for column, group, colour, label in _lines(setting, estimator):
        draw(grid[0, column], series(group, scores.overall, unit), colour, label)
        if not setting.buckets:
            continue
        rarest = partial(scores.bucket, index=setting.buckets[-1])
        draw(grid[1, column], series(group, rarest, unit), colour, label)
        if kl and has_differences:
            differences = _minus(series(group, rarest, unit), series(kl, rarest, unit))
            draw(grid[2, column], differences, colour, label)
    if has_differences:
        style.difference_scale(grid[2])
    style.legend(figure)
    caption = (
        "Raw validation cross-entropy, as in the paper's Figure 1. Bands are one standard "
        "deviation over seeds."
    )
    if setting.example.config.early_stopping:
        caption += " A line ends where the first of its seeds stopped."
    return Plot(f"learning-{estimator}", f"Learning curves, {estimator}", caption, figure)


def counterpart(setting: Setting, estimator: str) -> Plot:
    """Draws the paper's Figure 5: each objective's counterpart perplexity, and its raw one."""
    columns = _titles(setting, estimator)
    unit = unit_for(setting.runs)
    figure, grid = style.panels(["counterpart perplexity"], columns, unit, share_y="none")
    for column, group, colour, label in _lines(setting, estimator):
        axes = grid[0, column]
        counterparts = series(group, partial(scores.perplexity, kind=scores.COUNTERPART), unit)
        draw(axes, counterparts, colour, label)
        times, raw, _ = _over_seeds(series(group, scores.perplexity, unit))
        if times:
            axes.plot(times, raw, color=colour, linestyle=":", linewidth=1)
    for axes in grid[0]:
        style.log_scale(axes)
    grid[0, 0].plot([], [], ":", color="grey", label="raw perplexity")  # only for the legend
    style.legend(figure)
    caption = (
        "Each objective's counterpart perplexity on validation, as in the paper's Figure 5. Two "
        "objectives' cannot be compared."
    )
    return Plot(f"counterpart-{estimator}", f"Counterparts by {unit}, {estimator}", caption, figure)


def unit_for(runs: Iterable[Run]) -> Unit:
    """Returns "step" if `eval.every` has made runs validate within their epochs."""
    for run in runs:
        every = run.config.eval.every
        if every and any(row["step"] % every == 0 for row in run.rows):
            return "step"
    return "epoch"


def series(group: Group, measure: Measure, unit: Unit) -> Series:
    """Returns a figure from each validation of each of a group's seeds."""

    def by_time(run: Run) -> dict[int, float]:
        # An epoch's last row wins over those where `max_steps` paused it.
        return {row[unit]: measure(scores.validation(row)) for row in run.rows}

    # A trial that was stopped within an epoch has no point to put on this axis.
    runs = group.counted or [run for run in group.runs if run.status != "pruned"]
    return {run.config.seed: by_time(run) for run in runs if run.rows}


def draw(axes: Axes, by_seed: Series, colour: ColorType, label: str) -> None:
    """Draws the mean over seeds, with a band of one standard deviation."""
    times, mean, spread = _over_seeds(by_seed)
    if not times:
        return
    marker = "o" if len(times) <= _MOST_MARKERS else None
    axes.plot(times, mean, color=colour, marker=marker, label=label)
    if len(by_seed) > 1:
        low, high = mean - spread, mean + spread
        axes.fill_between(times, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))


def _titles(setting: Setting, estimator: str) -> list[str]:
    return [variant.label for variant in variants(setting.groups_of(estimator))]


def _lines(setting: Setting, estimator: str) -> Iterator[tuple[int, Group, ColorType, str]]:
    """Yields the column, group, colour and label of each line: a family's powers, then kl."""
    colours = style.power_colours(setting.powers(estimator))
    for column, variant in enumerate(variants(setting.groups_of(estimator))):
        for group in setting.challengers(estimator):
            if group.objective.variant == variant:
                power = group.objective.power
                yield column, group, colours[power], f"power {power:g}"
        for group in setting.baselines(estimator):
            yield column, group, style.KL_COLOUR, "kl"


def _over_seeds(by_seed: Series) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Returns the epochs or steps that all seeds have, and the mean and spread at each.

    With the others, the mean would jump where one of the seeds ends.
    """
    times = sorted(set.intersection(*map(set, by_seed.values()))) if by_seed else []
    estimates = [estimate(by_time[time] for by_time in by_seed.values()) for time in times]
    means = np.array([found.mean for found in estimates])
    spreads = np.array([found.spread for found in estimates])
    return times, means, spreads


def _minus(ours: Series, theirs: Series) -> Series:
    """Returns the differences at the seeds and times that both have."""
    differences = {}
    for seed, by_time in ours.items():
        if seed in theirs:
            shared = [time for time in by_time if time in theirs[seed]]
            differences[seed] = {time: by_time[time] - theirs[seed][time] for time in shared}
    return differences
