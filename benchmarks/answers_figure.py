"""The figure of `docs/results.md`: each objective's lead over kl, at temperatures 1 and 0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.fresh_seeds import Scores, challengers
from pdlm.system import drawing

_READINGS: dict[str, dict[str, Any]] = {
    "at_one": {"label": "sampled at temperature 1", "color": "#D55E00", "fillstyle": "none"},
    "greedy": {"label": "greedy", "color": "#111111"},
}
_COLUMNS = 3


def write(conditions: Mapping[str, Mapping[str, Scores]], path: Path) -> None:
    """Draws a panel for each condition, from the scores of its objectives."""
    with drawing.styled():
        figure = Figure((9, 5.2), layout="constrained")
        panels = figure.subplots(len(conditions) // _COLUMNS, _COLUMNS, sharex=True, sharey=True)
        for axes, (title, scores) in zip(panels.flat, conditions.items(), strict=True):
            axes.set_title(title)
            _draw(axes, scores)
        figure.supxlabel("right answers minus kl's, in points, with 95% intervals", size="medium")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
        path.write_bytes(drawing.render(figure, "png"))


def _draw(axes: Axes, scores: Mapping[str, Scores]) -> None:
    rows = challengers(scores)
    heights = -np.arange(len(rows))
    axes.axvline(0, color="#7F7F7F", linewidth=1)
    axes.set_yticks(heights, list(rows))
    for shift, (reading, style) in zip((0.15, -0.15), _READINGS.items(), strict=True):
        leads = [own.minus(scores["kl"], reading) for own in rows.values()]
        means = [lead.mean for lead in leads]
        margins = [lead.margin for lead in leads]
        axes.errorbar(means, heights + shift, xerr=margins, fmt="o", linewidth=1, **style)
