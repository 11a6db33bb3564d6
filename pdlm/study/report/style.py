"""The panels, colours and scales of a report's figures."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdlm import losses

KL = "#111111"
# A colour and a marker for each family, in the order of `DIVERGENCES`: kl, alpha, beta, gamma and
# then a user's. Readers who are colour-blind can tell them apart, and the markers serve in grey.
_LOOKS = [
    (KL, "o"),
    ("#0072B2", "^"),
    ("#009E73", "s"),
    ("#D55E00", "D"),
    ("#CC79A7", "v"),
    ("#E69F00", "P"),
    ("#56B4E9", "X"),
    ("#7F7F7F", "*"),
]


class Plot(NamedTuple):
    name: str  # of its files
    title: str
    caption: str
    figure: Figure


def panels(
    rows: Sequence[str],
    columns: Sequence[str],
    x_label: str,
    *,
    share_y: Literal["row", "all", "none"] = "row",
) -> tuple[Figure, Any]:
    """A grid of axes, `[rows, columns]`, with `rows` as y labels and `columns` as titles."""
    size = (1.9 + max(2.9 * len(columns), 4.2), 0.6 + max(2.2 * len(rows), 3.0))
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(rows), len(columns), squeeze=False, sharey=share_y)
    for axes, title in zip(grid[0], columns, strict=True):
        axes.set_title(title)
    for axes, label in zip(grid[:, 0], rows, strict=True):
        axes.set_ylabel(label)
    for axes in grid[-1]:
        axes.set_xlabel(x_label)
    return figure, grid


def family_look(family: str) -> tuple[str, str]:
    """Returns a family's colour and marker."""
    return _LOOKS[losses.DIVERGENCES.index(family) % len(_LOOKS)]


def power_colours(powers: Sequence[float]) -> dict[float, Any]:
    """Blues below 1 and reds above it, darker with the distance."""
    colours: dict[float, Any] = {}
    below = sorted({power for power in powers if power < 1}, reverse=True)
    above = sorted({power for power in powers if power >= 1})
    for side, name in ((below, "Blues"), (above, "Oranges")):
        shades = np.linspace(0.4, 0.95, len(side)) if len(side) > 1 else [0.7] * len(side)
        colours |= dict(zip(side, map(matplotlib.colormaps[name], shades), strict=True))
    return colours


def legend(figure: Figure) -> None:
    """One legend for all panels, with numbers in order before names."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    powers = [label for label in entries if label.startswith("power ")]
    order = sorted(powers, key=lambda label: float(label.split()[1]))
    order += [label for label in entries if label not in powers]
    handles = [entries[label] for label in order]
    figure.legend(handles, order, loc="outside right upper", ncols=1 + len(order) // 17)


def log_scale(axes: Axes, widest: float = np.inf) -> None:
    """Where values span over a factor of 2. Those over `widest` times the least are cut off."""
    values = np.array([y for line in axes.lines for y in np.asarray(line.get_ydata())], float)
    values = values[np.isfinite(values) & (values > 0)]
    if not len(values) or values.max() <= 2 * values.min():
        return
    low, high = values.min(), values[values <= widest * values.min()].max()
    axes.set_yscale("log")
    axes.set_ylim(low * (low / high) ** 0.1 / 1.02, high * (high / low) ** 0.1 * 1.02)
    steps = (1, 1.5, 2, 3, 5, 7) if high < 20 * low else (1, 3) if high < 1e4 * low else (1,)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
    _plain_ticks(axes)


def difference_scale(row: Sequence[Axes], linear: float = 0.1) -> None:
    """Logarithmic beyond ±`linear` where a collapsed run would flatten the others."""
    if (
        np.nan_to_num(np.abs([axes.dataLim.intervaly for axes in row]), posinf=0).max()
        > 10 * linear
    ):
        row[0].set_yscale("symlog", linthresh=linear)
        marks = [linear * step * 10**order for order in range(4) for step in (1, 3)]
        row[0].yaxis.set_major_locator(ticker.FixedLocator([*(-np.array(marks)), 0, *marks]))
        _plain_ticks(row[0])


def _plain_ticks(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
