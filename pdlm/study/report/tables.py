"""The tables of one setting, in the paper's shapes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from pdlm.config import load_config
from pdlm.errors import UserError
from pdlm.losses import KL, Estimator
from pdlm.study import scores, temperature
from pdlm.study.report import cells, paper
from pdlm.study.report.formats import Table
from pdlm.study.report.groups import Group, Objective, Setting, families, rate_scores
from pdlm.study.scores import CALIBRATED, COUNTERPART, RAW
from pdlm.study.statistics import estimate

_KINDS = {"raw": RAW, "calibrated": CALIBRATED}
_SPREAD = "Mean ± standard deviation over seeds; (2/3) means that 2 of 3 seeds have a result."
_PAIRED = "paired by seed, ± the half-width of its 95% interval"
_NAMES = [("", "estimator"), ("", "objective")]
_EXAMPLE_WORDS = 5

Column = Callable[[Group | None], str]


def tables(setting: Setting) -> Iterator[Table]:
    """Those that the setting has results for."""
    if not setting.example.valid:
        return
    known = paper.matching(setting)
    makers = (_objectives, _perplexity, _counterpart, _buckets, _temperature, _rates, _words)
    for make in makers:
        if (table := make(setting, known)) and table.rows:
            yield table


def _perplexities(kind: str, split: str = "valid") -> Column:
    return lambda group: cells.mean(group, partial(scores.perplexity, kind=kind), 1, split)


def _papers(value: Callable[[Objective], float | None]) -> Column:
    return lambda group: cells.plain(value(group.objective) if group else None, 1)


def _source(setting: Setting, known: paper.Paper | None, table: int | None = None) -> str:
    if known is None:
        return ""
    theirs = load_config(known.preset).epochs
    ours = max(row["epoch"] for run in setting.runs for row in run.rows or [{"epoch": 0}])
    shorter = f", after {theirs} epochs; these runs reached epoch {ours}" * (ours < theirs)
    return f" Paper: the raw values of its Table {table or known.grid_table}{shorter}."


def _by_power(
    setting: Setting, estimators: Sequence[str], columns: dict[str, Column]
) -> tuple[list[tuple[str, str]], list[list[str]]]:
    """A row for each estimator and power, and `columns` for each family."""
    shown = families(group for estimator in estimators for group in setting.of(estimator))
    rows = []
    for estimator in estimators:
        # At power 1, kl comes before a family that has a limit of its own.
        keys = {(g.objective.power, not g.objective.is_kl) for g in setting.of(estimator)}
        for power, has_power in sorted(keys):
            row = [estimator, f"{power:g}" if has_power else "kl"]
            for family in shown:
                objective = Objective(estimator, family if has_power else KL.name, power)
                row += [column(setting.groups.get(objective)) for column in columns.values()]
            rows.append(row)
    names = [("", "estimator"), ("", "power")]
    return [*names, *((family, name) for family in shown for name in columns)], rows


def _perplexity(setting: Setting, known: paper.Paper | None) -> Table:
    columns = {name: _perplexities(kind) for name, kind in _KINDS.items()}
    if known:
        columns["paper"] = _papers(known.perplexity)
    caption = f"As in the paper's Tables 2 and 3. {_SPREAD}{_source(setting, known)}"
    shaped = _by_power(setting, setting.estimators, columns)
    return Table("perplexity", "Validation perplexity by power", caption, *shaped, labels=2)


def _counterpart(setting: Setting, known: paper.Paper | None) -> Table:
    columns = {"raw": _perplexities(RAW), "counterpart": _perplexities(COUNTERPART)}
    exact = [name for name in setting.estimators if not Estimator.named(name).samples]
    known = known if exact else None
    if known:
        columns["paper's counterpart"] = _papers(known.counterpart)
    caption = (
        "As in the paper's Table 4. The counterpart is the size of the uniform distribution with "
        f"the same exact loss, so two objectives' cannot be compared.{_source(setting, known, 4)}"
    )
    shaped = _by_power(setting, exact or setting.estimators, columns)
    return Table("counterpart", "Counterpart perplexity on validation", caption, *shaped, labels=2)


def _objectives(setting: Setting, known: paper.Paper | None) -> Table:
    def against_kl(kind: str, split: str, group: Group | None) -> str:
        kl = group and setting.kl(group.objective.estimator)
        if not group or not kl or group is kl:
            return cells.NONE
        return cells.difference(group.minus(kl, partial(scores.perplexity, kind=kind), split), 1)

    columns: dict[tuple[str, str], Column] = {}
    splits = ["valid", "test"] if any(run.test for run in setting.runs) else ["valid"]
    for index, split in enumerate(splits):
        columns |= {(split, name): _perplexities(kind, split) for name, kind in _KINDS.items()}
        if known:
            values = {key: both[index] for key, both in known.seeds.items()}
            columns[split, "paper"] = _papers(values.get)
    if len(setting.groups) > len(setting.estimators):
        top = f"{splits[-1]} minus kl"
        columns |= {(top, n): partial(against_kl, kind, splits[-1]) for n, kind in _KINDS.items()}
    rows = [
        [*_names(group), str(len(group.counted)), *(column(group) for column in columns.values())]
        for group in setting.groups.values()
    ]
    caption = (
        f"As in the paper's Table 5. {_SPREAD} A difference is from kl with the same estimator, "
        f"{_PAIRED}.{_source(setting, known, 5)}"
    )
    header = [*_NAMES, ("", "seeds"), *columns]
    return Table("objectives", "Perplexity by objective", caption, header, rows, labels=2)


def _buckets(setting: Setting, known: paper.Paper | None) -> Table:
    pairs = [(index, name) for index in setting.buckets for name in _KINDS]
    measures = [partial(scores.bucket, index=index, kind=_KINDS[name]) for index, name in pairs]
    rows = [
        [*_names(group), *(cells.mean(group, measure, 3) for measure in measures)]
        for group in setting.groups.values()
        if group.counted
    ]
    header = [*_NAMES, *((f"bucket {index}", name) for index, name in pairs)]
    caption = f"In nats, on validation. Bucket 0 holds the most frequent words. {_SPREAD}"
    return Table("buckets", "Cross-entropy by word frequency", caption, header, rows, labels=2)


def _temperature(setting: Setting, known: paper.Paper | None) -> Table | None:
    if len(setting.buckets) < 2:
        return None
    rarest, rows = setting.buckets[-1], []
    for group in setting.groups.values():
        kl = setting.kl(group.objective.estimator)
        if not kl or group is kl or not group.counted:
            continue
        rare = partial(scores.bucket, index=rarest)
        row = [cells.difference(group.minus(kl, measure), 3) for measure in (rare, scores.overall)]
        curves = {run.config.seed: run.curve for run in kl.counted if run.curve}
        rares, overalls = group.by_seed(rare), group.by_seed(scores.overall)
        seeds = [seed for seed in rares if seed in curves]
        matches = [temperature.matching(curves[seed], rarest, rares[seed]) for seed in seeds]
        gaps = [overalls[seed] - overall for seed, (_, overall) in zip(seeds, matches, strict=True)]
        found = estimate(temperature_ for temperature_, _ in matches).mean
        rows.append(
            [*_names(group), *row, cells.plain(found, 2), cells.difference(estimate(gaps), 3)]
        )
    header = [
        *_NAMES,
        *(("minus kl", name) for name in ("rarest bucket", "overall")),
        *(("kl at the same rarest bucket", name) for name in ("temperature", "overall minus it")),
    ]
    caption = (
        f"Raw validation cross-entropy in nats, {_PAIRED}. The last columns read kl at the "
        "temperature that equals the objective on the rarest bucket: a last column of 0 means that "
        f"a temperature does as much, and {cells.NONE} that none reaches that far."
    )
    return Table("temperature", "Rare words against a temperature", caption, header, rows, labels=2)


def _rates(setting: Setting, known: paper.Paper | None) -> Table | None:
    rates = sorted({rate for group in setting.groups.values() for rate in group.by_rate})
    if len(rates) < 2:
        return None
    rows = []
    for group in setting.groups.values():
        means = rate_scores(group.by_rate)
        shown = [
            "diverged" if means.get(r) == math.inf else cells.plain(means.get(r), 1) for r in rates
        ]
        rows.append([*_names(group), f"{group.rate:g}", *shown])
    header = [*_NAMES, ("", "chosen"), *(("learning rate", f"{rate:g}") for rate in rates)]
    caption = (
        f"The {setting.example.config.monitor} perplexity, on the seeds that all of a row's rates "
        "have. Every other table and figure shows each objective at its chosen rate."
    )
    return Table("rates", "Validation perplexity by learning rate", caption, header, rows, labels=2)


def _words(setting: Setting, known: paper.Paper | None) -> Table | None:
    run, rows, start = setting.example, [], 0
    try:
        vocabulary = run.folder.vocabulary()
    except UserError:
        return None
    ranked = np.argsort(-np.asarray(vocabulary.counts, float), kind="stable")
    for index, bucket in enumerate(run.valid["buckets"] if run.valid else []):
        members, start = ranked[start : start + bucket["types"]], start + bucket["types"]
        spaced = np.unique(
            np.linspace(0, len(members) - 1, min(len(members), _EXAMPLE_WORDS)).round()
        )
        words = " ".join(vocabulary.words[members[int(place)]][:40] for place in spaced)
        counts = "{:,}–{:,}".format(*bucket["counts"]) if bucket["counts"] else cells.NONE
        rows.append([str(index), words, counts, f"{bucket['types']:,}", f"{bucket['tokens']:,}"])
    names = ("bucket", "some words", "training count", "types", "validation tokens")
    caption = "Words that the vocabulary lacks are in no bucket."
    return Table("words", "The buckets", caption, [("", name) for name in names], rows, labels=2)


def _names(group: Group) -> list[str]:
    return [group.objective.estimator, group.objective.label]
