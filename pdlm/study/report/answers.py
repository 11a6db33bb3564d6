"""A contest's figures of answers: their table, and how they move with the temperature."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdlm.config import PASS_AT
from pdlm.runs import GREEDY
from pdlm.study.report import style
from pdlm.study.report.formats import NONE, Heading, Table, headings
from pdlm.study.report.groups import Group, Measure, StartingModel
from pdlm.study.report.ranking import Ranking
from pdlm.study.report.style import Look, Plot
from pdlm.study.scores import Result
from pdlm.study.statistics import Estimate, estimate

_SIZE = (5.4, 3.9)  # Two stand side by side on a desktop, and one can be read on a phone.
_LEGEND_COLUMNS = 2  # A third would cut long names off.
_RINGED = {GREEDY: ("s", "greedy"), 1.0: ("o", "T = 1")}  # a marker and its label, by temperature

Curve = dict[float, Estimate]  # a pass@k in percent, by rising temperature


def description(ranking: Ranking) -> str:
    """Returns a paragraph on how the answers were drawn and judged."""
    facts = getattr(ranking.chosen[0].finished[0], ranking.split)["answers"]
    return (
        f"Checker: {facts['checker']}. Prompts of the {ranking.split_name} split: "
        f"{facts['prompts']:,}. Samples for each prompt and temperature: {facts['samples']:,}. "
        "Greedy is the share of right answers at temperature 0, and pass@k the chance that k "
        "samples hold a right one. Each objective is shown at the tuning with the best validation "
        f"{ranking.metric.name}."
    )


def table(ranking: Ranking, name: str) -> Table:
    """Returns every figure of each objective's answers, on the split of the verdict."""
    columns: dict[Heading, tuple[Measure, int]] = {
        ("", "greedy"): (partial(_figure, ["greedy"], 100), 1)
    }
    for k in _tries(ranking):
        key = f"pass@{k}"
        columns[key, "at T = 1"] = (partial(_figure, [key, "at_1"], 100), 1)
        columns[key, "tuned"] = (partial(_figure, [key, "tuned"], 100), 1)
        columns[key, "T"] = (partial(_figure, [key, "temperature"], 1), 2)
    columns["", "distinct"] = (partial(_figure, ["distinct"], 1), 2)
    columns["", "cut"] = (partial(_figure, ["cut"], 100), 1)
    rows = []
    for group in ranking.shown:
        row = [group.label(ranking.tuned)]
        for (_, heading), (measure, digits) in columns.items():
            mean = group.over_seeds(measure, ranking.split)
            has_spread = heading not in ("T", "cut")
            row.append((mean if has_spread else estimate([mean.mean])).to_text(digits, NONE))
        rows.append(row)
    caption = (
        f"On the {ranking.split_name} split. Mean ± standard deviation over seeds. Greedy, pass@k "
        "and cut are in percent. Tuned is at each run's best temperature on validation, and T is "
        "the mean of those. Distinct counts a prompt's different right answers at T = 1. Cut "
        "answers reached the length limit, and were judged as they stood."
    )
    return Table(name, "Figures of answers", caption, [*headings("objective"), *columns], rows)


def _figure(keys: list[str], factor: float, result: Result) -> float:
    value = result["answers"]
    for key in keys:
        value = value[key]
    return factor * value


def _tries(ranking: Ranking) -> list[int]:
    """Returns each k for which there are enough samples."""
    return [k for k in PASS_AT.values() if k <= ranking.chosen[0].config.answers.samples]


def plots(ranking: Ranking, suffix: str) -> Iterator[Plot]:
    """Yields the figures of the groups whose answers are stored."""
    looks = {
        group: look
        for group, look in style.looks(ranking.shown).items()
        if all(run.answers for run in group.finished)
    }
    if not looks:
        return
    yield accuracy(looks, f"accuracy{suffix}")
    if (k := max(_tries(ranking))) > 1:
        yield coverage(looks, k, f"coverage{suffix}")


def accuracy(looks: dict[Group, Look], name: str) -> Plot:
    """Draws each objective's pass@1 against the temperature."""
    figure, axes = _panel("temperature (0 is greedy)", "validation pass@1 (%)")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    for group, look in looks.items():
        points = curve(group, 1)
        means = np.array([point.mean for point in points.values()])
        spreads = np.array([point.spread for point in points.values()])
        _draw_line(axes, list(points), means.tolist(), group, look)
        axes.fill_between(
            list(points), means - spreads, means + spreads, color=look[0], alpha=0.12, linewidth=0
        )
    figure.legend(loc="outside lower center", ncols=_LEGEND_COLUMNS)
    caption = (
        "If lines are apart at the dotted temperature of 1, but peak at one height, a temperature "
        "explains the gap. Bands are one standard deviation over seeds."
    )
    return Plot(name, "Accuracy against temperature", caption, figure)


def coverage(looks: dict[Group, Look], k: int, name: str) -> Plot:
    """Draws the path of each objective's pass@1 and pass@k, as the temperature rises."""
    figure, axes = _panel("validation pass@1 (%)", f"validation pass@{k} (%)")
    for group, look in looks.items():
        x = {temperature: point.mean for temperature, point in curve(group, 1).items()}
        y = {temperature: point.mean for temperature, point in curve(group, k).items()}
        _draw_line(axes, list(x.values()), list(y.values()), group, look)
        for temperature, (marker, _) in _RINGED.items():
            point = (x[temperature], y[temperature])
            axes.plot(*point, marker, color=look[0], markerfacecolor="none", markersize=10)
    for marker, label in _RINGED.values():  # only for the legend
        axes.plot([], [], marker, color="grey", markerfacecolor="none", markersize=8, label=label)
    axes.margins(0.06, 0.08)
    figure.legend(loc="outside lower center", ncols=_LEGEND_COLUMNS)
    caption = (
        "Each line starts at the greedy answer, and has a mark for each higher temperature T. Up "
        "and right is better, and objectives on one path differ only by a temperature."
    )
    return Plot(name, f"Pass@1 against pass@{k}", caption, figure)


def curve(group: Group, k: int) -> Curve:
    """Returns a group's validation pass@k, at the temperatures that all its seeds have tried."""
    by_seed = [run.answers["valid"] for run in group.finished]
    shared = sorted(set.intersection(*(set(answers.scores) for answers in by_seed)))
    return {
        temperature: estimate(100 * one.per_prompt(k, temperature).mean() for one in by_seed)
        for temperature in shared
    }


def _panel(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(_SIZE, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def _draw_line(axes: Axes, x: list[float], y: list[float], group: Group, look: Look) -> None:
    colour, marker = look
    dashes = "--" if isinstance(group, StartingModel) else "-"
    axes.plot(x, y, color=colour, marker=marker, linestyle=dashes, label=group.label())
