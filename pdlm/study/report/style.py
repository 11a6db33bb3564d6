"""The panels, colours, labels and scales of a report's figures."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from pdlm import losses, registry
from pdlm.study.report.groups import Group, StartingModel

Look = tuple[str, str]  # a colour and a marker

KL_COLOUR = "#111111"
# A colour and a marker for each family, in the order of registration: the built-in ones, and
# then a user's. Readers who are colour-blind can tell them apart, and the markers serve in grey.
_FAMILY_STYLES = [
    (KL_COLOUR, "o"),
    ("#0072B2", "^"),
    ("#009E73", "s"),
    ("#D55E00", "D"),
    ("#CC79A7", "v"),
    ("#E69F00", "P"),
    ("#56B4E9", "X"),
    ("#7F7F7F", "*"),
]
_START_LOOK = ("#999999", "h")
_LEGEND_ROWS = 17


class Plot(NamedTuple):
    """A figure with its texts."""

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
) -> tuple[Figure, np.ndarray]:
    """Returns a figure and its array of axes, with `rows` as y labels and `columns` as titles."""
    width = 1.9 + max(2.9 * len(columns), 4.2)
    height = 0.6 + max(2.2 * len(rows), 3.0)
    figure = Figure((width, height), layout="constrained")
    grid = figure.subplots(len(rows), len(columns), squeeze=False, sharey=share_y)
    for axes, title in zip(grid[0], columns, strict=True):
        axes.set_title(title)
    for axes, label in zip(grid[:, 0], rows, strict=True):
        axes.set_ylabel(label)
    for axes in grid[-1]:
        axes.set_xlabel(x_label)
    return figure, grid


def family_style(family: str, variant: int = 0) -> Look:
    """Returns a family's colour and marker. Its further variants take those that follow."""
    place = registry.names(losses.Family.field).index(family) + variant
    return _FAMILY_STYLES[place % len(_FAMILY_STYLES)]


def looks(groups: Sequence[Group]) -> dict[Group, Look]:
    """Returns each group's family's look. While others are free, no two groups share one."""
    found = {group: family_style(group.objective.family) for group in groups}
    free = [look for look in _every_look() if look not in found.values()]
    taken = set()
    for group, look in found.items():
        if isinstance(group, StartingModel):
            found[group] = _START_LOOK
        elif look in taken and free:
            found[group] = free.pop(0)
        taken.add(look)
    return found


def _every_look() -> Iterator[Look]:
    """Yields the families' looks, and then their colours with each other marker."""
    colours, markers = zip(*_FAMILY_STYLES[1:], strict=True)  # Black is for kl.
    for shift in range(len(markers)):
        yield from zip(colours, markers[shift:] + markers[:shift], strict=True)


def power_colours(powers: Sequence[float]) -> dict[float, ColorType]:
    """Returns a colour for each power: blue below 1 and orange above, darker with the distance."""
    below = sorted({power for power in powers if power < 1}, reverse=True)
    above = sorted({power for power in powers if power >= 1})
    colours: dict[float, ColorType] = {}
    for side, colour_map in ((below, "Blues"), (above, "Oranges")):
        shades = [0.7] if len(side) == 1 else np.linspace(0.4, 0.95, len(side)).tolist()
        for power, shade in zip(side, shades, strict=True):
            colours[power] = matplotlib.colormaps[colour_map](float(shade))
    return colours


def legend(figure: Figure) -> None:
    """Adds one legend for all panels. It lists the powers in order, and then the other labels."""
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        own_handles, own_labels = axes.get_legend_handles_labels()
        handles.update(zip(own_labels, own_handles, strict=True))
    powers = [label for label in handles if label.startswith("power ")]
    labels = sorted(powers, key=lambda label: float(label.removeprefix("power ")))
    labels += [label for label in handles if label not in powers]
    columns = 1 + len(labels) // _LEGEND_ROWS
    figure.legend([handles[x] for x in labels], labels, loc="outside right upper", ncols=columns)


def write(axes: Axes, text: str, point: tuple[float, float], colour: str, is_above: bool) -> None:
    """Writes a text above and to the right of a point, or else below and to the left."""
    offset = (4, 2) if is_above else (-4, -2)
    written = axes.annotate(text, point, offset, textcoords="offset points", color=colour, size=7.5)
    written.set(ha="left" if is_above else "right", va="bottom" if is_above else "top")


def log_scale(axes: Axes, widest: float = np.inf) -> None:
    """Makes the y axis logarithmic if its values span more than a factor of 2.

    Values over `widest` times the least are cut off.
    """
    values = np.array([y for line in axes.lines for y in np.asarray(line.get_ydata())], float)
    values = values[np.isfinite(values) & (values > 0)]
    if not len(values) or values.max() <= 2 * values.min():
        return
    low = values.min()
    high = values[values <= widest * low].max()
    axes.set_yscale("log")
    padding = (high / low) ** 0.1 * 1.02
    axes.set_ylim(low / padding, high * padding)
    in_decade = (1, 1.5, 2, 3, 5, 7) if high / low < 20 else (1, 3)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=in_decade))
    _plain_ticks(axes)


def difference_scale(row: Sequence[Axes] | np.ndarray, linear: float = 0.1) -> None:
    """Makes a shared y axis logarithmic beyond ±`linear`, if one run would flatten the others."""
    extents = np.abs([axes.dataLim.intervaly for axes in row])
    if np.nan_to_num(extents, posinf=0).max() <= 10 * linear:
        return
    row[0].set_yscale("symlog", linthresh=linear)
    ticks = [linear * step * 10**order for order in range(4) for step in (1, 3)]
    row[0].yaxis.set_major_locator(ticker.FixedLocator([*(-tick for tick in ticks), 0, *ticks]))
    _plain_ticks(row[0])


def _plain_ticks(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
