"""`pdlm report`: choosing what a report shows, and writing its files."""

import base64
import importlib.resources
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from pdlm import kinds
from pdlm.errors import UserError, os_errors
from pdlm.objective import is_kl
from pdlm.study import temperature
from pdlm.study.own_files import OwnFiles
from pdlm.study.report import (
    answers,
    examples,
    figures,
    formats,
    groups,
    noise,
    on_policy,
    overview,
    runs,
    standings,
    verdict,
)
from pdlm.study.report.examples import Examples
from pdlm.study.report.formats import Table
from pdlm.study.report.groups import Setting
from pdlm.study.report.ranking import Ranking, rank
from pdlm.study.report.style import Plot
from pdlm.study.report.tables import tables
from pdlm.study.report.verdict import Conclusion, no_verdict
from pdlm.study.scores import metric_name
from pdlm.system import drawing, files, say, visible

_RECORD = ".written.json"


class _Section(NamedTuple):
    """A part of the page. The first has no title, and backs the conclusions."""

    title: str
    description: str
    tables: Iterable[Table]
    plots: Iterable[Plot | None]
    prefix: str = ""  # of the names of its files
    context: str = ""  # A LaTeX table is read away from its section, so this ends its caption.
    examples: Examples | None = None

    def save(self, report_files: dict[str, bytes]) -> "_Section":
        """Adds its files, and returns it with each table and figure named as its file is."""
        tables = [table._replace(name=self.prefix + table.name) for table in self.tables]
        sample_tables = [self.examples.table] if self.examples else []
        if self.examples:
            text = formats.csv_text(self.examples.records)
            report_files[f"tables/{self.examples.name}.csv"] = text.encode()
        for table in tables + sample_tables:
            latex = formats.latex(table._replace(caption=table.caption + self.context))
            report_files[f"tables/{table.name}.tex"] = latex.encode()
        plots = [plot._replace(name=self.prefix + plot.name) for plot in self.plots if plot]
        for plot in plots:
            for suffix in ("png", "pdf"):
                report_files[f"figures/{plot.name}.{suffix}"] = drawing.render(plot.figure, suffix)
            plot.figure.clear()  # A large sweep has hundreds, and the page needs only the width.
        return self._replace(tables=tables, plots=plots)


def _visible(value: object) -> object:
    # Jinja's markup is a subclass of `str`, and has been through here already.
    if type(value) is str and not (value.isascii() and value.isprintable()):
        return visible(value)
    return value


class Written(NamedTuple):
    """A report that has been written."""

    page: Path
    conclusions: list[str]  # and their warnings, as lines for a terminal


def report(
    workdir: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    metric: str | None = None,
) -> Path:
    """Writes the report of a run, a sweep or a search, finished or not.

    Args:
        workdir: The folder that `train`, `sweep` or `search` wrote to.
        output: The report's folder, if not `report` in `workdir`.
        metric: What the verdict is about: `perplexity`, `greedy`, `pass@1`, `pass@4`, `pass@16`
            or `other`. By default it is the study's own, or else `greedy` if the runs have a
            checker, or else `perplexity`.

    Returns:
        The path of the page, `index.html`. Beside it are `runs.csv`, `tables/` and `figures/`.
        A file that was changed by hand is kept, and its new version gets a name such as
        `index.new.html`.
    """
    written = write_report(workdir, output, metric)
    for line in written.conclusions:
        say(line)
    return written.page


def write_report(
    workdir: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    metric: str | None = None,
) -> Written:
    """Does what `report` does, but returns its conclusions in place of printing them."""
    folder = files.local_path(workdir) / "report"
    if output:
        folder = files.local_path(output, "--output")
    contents = runs.read(workdir)
    for run in contents.runs:
        kinds.require_figure(run.config, "A report")
    if warning := overview.other_text_warning(contents):
        say(warning)
    settings = groups.settings(_compared_runs(contents), _metric_to_use(contents, metric))
    rankings = rank(settings)
    conclusions = _conclusions(contents, rankings)
    report_files: dict[str, bytes] = {}
    with drawing.styled():
        sections = [x.save(report_files) for x in _sections(contents, settings, rankings)]
    records = [overview.csv_record(run) for run in contents.runs]
    report_files["runs.csv"] = formats.csv_text(records).encode()
    report_files["index.html"] = _html(contents, conclusions, sections, report_files).encode()

    with os_errors(f"write to {folder}", "Free some space, or choose another --output."):
        own = OwnFiles(folder, _RECORD)
        taken = [folder / name for name in report_files if (folder / name).exists()]
        if taken and not own.has_record:
            raise UserError(f"{taken[0]} is not from a report. Choose another --output.")
        return Written(own.replace(report_files)["index.html"], _lines(conclusions))


def _metric_to_use(contents: runs.Contents, asked: str | None) -> str | None:
    """Returns the metric that was asked for, or else the study's. A search has only its own."""
    if contents.kind == "search" and contents.runs and asked:
        config = contents.runs[0].config
        own = metric_name(config, contents.metric)
        if metric_name(config, asked) != own:
            raise UserError(
                f"--metric={asked} does not suit this search, which chose its trials by {own}. "
                f"Leave it out, or search with --metric={asked} in a new --workdir."
            )
    return asked or contents.metric


def _lines(conclusions: Iterable[Conclusion]) -> list[str]:
    lines = []
    for conclusion in conclusions:
        lines += [conclusion.text, *(f"Warning: {warning}" for warning in conclusion.warnings)]
    return [visible(line) for line in lines]


def _html(
    contents: runs.Contents,
    conclusions: list[Conclusion],
    sections: list[_Section],
    report_files: dict[str, bytes],
) -> str:
    """Returns the page, which holds its figures and needs no other file."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_visible
    )
    source = importlib.resources.files(__package__).joinpath("page.html")
    return environment.from_string(source.read_text(encoding="utf-8")).render(
        title=f"pdlm {contents.kind}: {contents.name}",
        conclusions=conclusions,
        summary=overview.summary(contents),
        sections=sections,
        png=lambda plot: base64.b64encode(report_files[f"figures/{plot.name}.png"]).decode(),
        runs=overview.runs_tables(contents.runs),
        problems=contents.problems,
        shorten=examples.shorten,
    )


def _compared_runs(contents: runs.Contents) -> list[runs.Run]:
    compared = [run for run in contents.runs if run.status != runs.OTHER_TEXT]
    if contents.kind != "search":
        return compared
    # Only a search's first seed has every objective. The others are in its confirmation.
    return [run for run in compared if run.config.seed == contents.runs[0].config.seed]


def _conclusions(contents: runs.Contents, rankings: Sequence[Ranking]) -> list[Conclusion]:
    """Returns the first lines of the report."""
    if contents.kind == "search":
        if any(run.status == runs.OTHER_TEXT for run in contents.runs):
            return [no_verdict("The search's runs mix two texts, so it has no verdict.")]
        search = contents.search or {}
        return [no_verdict(search.get("summary") or "The search has not finished.")]
    has_rivals = contents.kind != "run" and not all(is_kl(run.config.loss) for run in contents.runs)
    if has_rivals and not rankings:
        return [no_verdict("No run has finished, so there is no verdict.")]
    has_runs_left = any(run.status in ("started", "pending") for run in contents.runs)
    conclusions = []
    for ranking in rankings:
        conclusion = verdict.conclude(ranking) if has_rivals else verdict.conclude_on_start(ranking)
        if not conclusion:
            continue
        if ranking.title:
            headline = f"With {ranking.title}: {conclusion.headline}"
            conclusion = conclusion._replace(headline=headline)
        conclusions.append(conclusion)
    conclusions += on_policy.conclusions(rankings)
    if has_runs_left or contents.pending:
        for conclusion in conclusions:
            conclusion.warnings.append("Some runs have not finished, and may change this.")
    return conclusions


def _sections(
    contents: runs.Contents, settings: Sequence[Setting], rankings: Sequence[Ranking]
) -> Iterator[_Section]:
    suffixes = [str(number) if len(rankings) > 1 else "" for number in range(1, len(rankings) + 1)]
    leading: list[Table] = []
    verdicts = [standings.search_plot(contents.search or {})]
    if contents.kind != "search":
        for suffix, ranking in zip(suffixes, rankings, strict=True):
            verdicts.append(standings.plot(ranking, f"verdict{suffix}"))
            leading += standings.tables(ranking, suffix)
    # All but the answers is of perplexities, which only language models have.
    settings = [setting for setting in settings if kinds.has_perplexity(setting.example.config)]
    if len(settings) > 1:
        leading += overview.settings_tables(settings)
    if contents.search:
        leading += overview.search_tables(contents.search)
    yield _Section("", "", leading, verdicts)

    for suffix, ranking in zip(suffixes, rankings, strict=True):
        if ranking.chosen and ranking.chosen[0].config.answers.checker:
            yield _Section(
                ranking.titled("Answers"),
                answers.description(ranking),
                [answers.table(ranking, f"answers{suffix}")],
                answers.plots(ranking, suffix),
                context=f" Setting: {ranking.title}." if ranking.title else "",
                examples=examples.choose(ranking, f"examples{suffix}"),
            )

    comparisons = noise.comparisons(settings)
    for number, comparison in enumerate(comparisons, 1):
        yield _Section(
            f"Noise: {comparison.title}" if comparison.title else "Noise",
            overview.description(comparison.settings[0], with_noise=False),
            noise.tables(comparison, contents.studies),
            noise.plots(comparison),
            prefix=f"noise{number}-" if len(comparisons) > 1 else "",
            context=f" Setting: {comparison.title}." if comparison.title else "",
        )

    compared = [setting for comparison in comparisons for setting in comparison.settings]
    are_several = len(settings) > 1
    for number, setting in enumerate(settings, 1):
        if setting in compared and not any(contest.challengers for contest in setting.contests):
            continue  # Only its noise varies, so it has nothing to add to its comparison.
        contents.problems += _measure_missing_curves(setting)
        context = f" Setting: {setting.title}." if are_several else ""
        title = "Perplexity" if setting.example.config.answers.checker else "Results"
        yield _Section(
            f"Setting {number}: {setting.title}" if are_several else title,
            overview.description(setting),
            tables(setting),
            figures.plots(setting),
            prefix=f"setting{number}-" if are_several else "",
            context=f"{context} No run has finished." if setting.provisional else context,
        )


def _measure_missing_curves(setting: Setting) -> Iterator[str]:
    """Reads a setting's kl runs at other temperatures, and yields a message for each failure."""
    for contest in setting.contests:
        # A run in training is left alone, since it may need all of the device's memory.
        for run in contest.kl.finished if contest.kl else []:
            if run.curve is None and run.valid:
                say(f"Reading {visible(run.name)} at other temperatures.")
                try:
                    run.curve = temperature.measure_curve(run.folder, run.valid["step"])
                except UserError as error:
                    yield f"{run.name} could not be read at other temperatures: {error}"
