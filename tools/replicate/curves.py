"""The figure of each run's validation perplexity by epoch, beside the paper's final values."""

import textwrap
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes

from pdlm.study.report import style
from pdlm.study.report.groups import Objective
from pdlm.study.report.runs import Run
from pdlm.system import drawing
from tools.replicate import table
from tools.replicate.table import OBJECTIVES, curve

_MOST_MARKERS = 12  # A line through more epochs than this has none.
_TITLE_WIDTH = 60  # characters, so that it stays clear of the legend


def draw(runs: Sequence[Run], title: str) -> bytes:
    """Returns a PNG file with a column for each estimator that has finished an epoch."""
    drawn = [objective for objective in OBJECTIVES if table.by_seed(runs, objective)]
    estimators = list(dict.fromkeys(objective.estimator for objective in drawn))
    with drawing.styled():
        labels = ["raw validation perplexity", "minus kl on the same seed"]
        figure, grid = style.panels(labels, estimators, "epoch")
        for (above, below), estimator in zip(grid.T, estimators, strict=True):
            for objective in OBJECTIVES:
                if objective.estimator == estimator:
                    _draw_objective(above, below, runs, objective)
            below.set_xlim(above.get_xlim())
        for axes in grid.flat:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
        style.log_scale(max(grid[0], key=lambda axes: axes.dataLim.ymax))  # The row shares it.
        style.difference_scale(grid[1], linear=1)
        style.legend(figure)
        title = textwrap.fill(title, _TITLE_WIDTH)
        figure.suptitle(title, x=0.01, horizontalalignment="left", fontsize="medium")
        return drawing.render(figure, "png")


def _draw_objective(above: Axes, below: Axes, runs: Sequence[Run], objective: Objective) -> None:
    lines = [curve(run) for run in table.by_seed(runs, objective).values()]
    _draw_lines(above, objective, lines, table.means(runs, objective).papers_valid)
    if not objective.is_kl:
        differences = [
            [a - b for a, b in zip(curve(run), curve(kl), strict=False)]
            for run, kl in table.paired_with_kl(runs, objective)
        ]
        _draw_lines(below, objective, differences, table.minus_kl(runs, objective).papers_valid)


def _draw_lines(axes: Axes, objective: Objective, lines: list[list[float]], paper: float) -> None:
    colour, marker = style.family_style(objective.family)
    for values in lines:
        axes.plot(
            range(1, len(values) + 1),
            values,
            color=colour,
            linewidth=0.8,
            marker=marker if len(values) <= _MOST_MARKERS else None,
            label=objective.label,
        )
    label = f"{objective.label}, paper's result"
    axes.axhline(paper, color=colour, linestyle="--", linewidth=0.8, label=label)
