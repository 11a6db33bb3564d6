"""Comparing settings that differ only in their noise: the tables and the figure of the lecture."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import matplotlib
import numpy as np

from pdlm import losses
from pdlm.config import Config
from pdlm.language import LOG_BILINEAR
from pdlm.losses import Estimator
from pdlm.noise import NoiseKind
from pdlm.study import scores
from pdlm.study.report import cells, curves, groups, paper, style
from pdlm.study.report.formats import Table
from pdlm.study.report.groups import Group, Setting
from pdlm.study.report.style import Plot
from pdlm.study.scores import CALIBRATED
from pdlm.training import Kind

_VARIED = {"loss.noise": "unigram", "loss.distortion": 1, "loss.samples": 1}
# Published results of kl: by estimator and noise, then by k.
_Known = dict[tuple[str, str], dict[int | None, float]]

# Test perplexity of the log-bilinear model on the Penn Treebank.
_MNIH_AND_TEH: _Known = {
    ("exact", ""): {None: 163.5},
    ("nce", "unigram"): {1: 192.5, 5: 172.6, 25: 163.1, 100: 159.1},
    ("nce", "uniform"): {1: 291.0, 5: 233.7, 25: 195.1, 100: 173.2},
}
# Negative log-likelihood after one epoch.
_LABEAU_AND_ALLAUZEN: _Known = {
    ("nce", "uniform"): {25: 20.9, 100: 10.5, 200: 8.1, 500: 7.1},
    ("nce", "unigram"): {25: 29.7, 100: 32.9, 200: 30.5, 500: 18.5},
    ("nce", "unigram^0.25"): {25: 25.0, 100: 8.1, 200: 6.9, 500: 6.6},
    ("nce", "bigram"): {25: 6.6, 100: 6.5, 200: 6.5, 500: 6.5},
}


class Cell(NamedTuple):
    noise: str  # empty for `exact`
    samples: int | None
    group: Group


class Comparison(NamedTuple):
    """Two or more settings that are the same but for noise and k."""

    title: str  # what tells it from the others
    settings: list[Setting]

    @property
    def cells(self) -> list[Cell]:
        every = [group for setting in self.settings for group in setting.groups.values()]
        return [Cell(*_sampling(group.runs[0].config), group) for group in every]


def comparisons(settings: Sequence[Setting]) -> list[Comparison]:
    """Those that have results."""
    alike = groups.sharing(settings, lambda s: s.example.config, groups.ANY_OBJECTIVE | _VARIED)
    return [
        Comparison(title, own)
        for title, own in alike
        if len(own) > 1 and any(setting.example.valid for setting in own)
    ]


def tables(comparison: Comparison, studies: Sequence[str]) -> Iterator[Table]:
    """A row for each objective and noise, and a column for each k."""
    config = comparison.settings[0].example.config
    is_theirs = Kind.of(config) is LOG_BILINEAR and (config.model.features, config.window) == (
        100,
        2,
    )
    is_theirs &= any(paper.is_ptb(setting.example) for setting in comparison.settings)
    yield _table(
        comparison,
        "test",
        "Test perplexity by noise",
        partial(cells.mean, measure=partial(scores.perplexity, kind=CALIBRATED), digits=1),
        ("Mnih and Teh", _MNIH_AND_TEH) if is_theirs else None,
    )
    is_theirs = "noise" in studies and config.epochs == 1
    yield _table(
        comparison,
        "valid",
        "Validation cross-entropy by noise, in nats",
        partial(cells.mean, measure=partial(scores.overall, kind=CALIBRATED), digits=2),
        ("Labeau and Allauzen, on their corpus", _LABEAU_AND_ALLAUZEN) if is_theirs else None,
    )


def _table(
    comparison: Comparison,
    split: str,
    title: str,
    shown: partial[str],
    source: tuple[str, _Known] | None,
) -> Table:
    by_row: dict[tuple[groups.Objective, str], dict[int | None, Group]] = {}
    for noise, samples, group in comparison.cells:
        by_row.setdefault((group.objective, noise), {})[samples] = group
    sizes = sorted({k for own in by_row.values() for k in own}, key=lambda k: k or np.inf)
    rows = []
    for (objective, noise), own in sorted(
        by_row.items(), key=lambda row: losses.ESTIMATORS.index(row[0][0].estimator)
    ):
        row = [objective.estimator, objective.label, noise or cells.NONE]
        row += [shown(own.get(k), split=split) for k in sizes]
        if source:
            known = source[1].get((objective.estimator, noise), {}) if objective.is_kl else {}
            row += [cells.plain(known.get(k), 1) for k in sizes]
        rows.append(row)
    tops = ["samples", source[0]] if source else ["samples"]
    header = [("", name) for name in ("estimator", "objective", "noise")]
    header += [(top, str(k or "exact")) for top in tops for k in sizes]
    caption = "Calibrated; mean ± standard deviation over seeds. ^ gives the noise's distortion."
    return Table(f"by-noise-{split}", title, caption, header, rows, labels=3)


def plots(comparison: Comparison) -> Iterator[Plot]:
    """Learning curves by noise, with a panel for each k, once there are several epochs."""
    sampled = [cell for cell in comparison.cells if cell.samples]
    if not any(len(run.rows) > 1 for cell in sampled for run in cell.group.runs):
        return
    sizes = sorted({cell.samples or 0 for cell in sampled})
    figure, grid = style.panels(["validation, nats"], [f"k = {k}" for k in sizes], "epoch")
    several = len({cell.group.objective for cell in sampled}) > 1
    colours: dict[str, object] = {}
    for noise, samples, group in sampled:
        label = noise + f", {group.objective.estimator}, {group.objective.label}" * several
        colour = colours.setdefault(label, matplotlib.colormaps["tab10"](len(colours) % 10))
        series = curves.series(group, partial(scores.overall, kind=CALIBRATED))
        curves.draw(grid[0, sizes.index(samples or 0)], series, {"color": colour, "label": label})
    style.legend(figure)
    caption = "Calibrated validation cross-entropy. Bands are one standard deviation over seeds."
    yield Plot("by-noise", "Learning curves by noise", caption, figure)


def _sampling(config: Config) -> tuple[str, int | None]:
    loss = config.loss
    if not Estimator.named(loss.estimator).samples:
        return "", None
    is_distorted = loss.distortion != 1 and NoiseKind.named(loss.noise).uses_distortion
    return loss.noise + f"^{loss.distortion:g}" * is_distorted, loss.samples
