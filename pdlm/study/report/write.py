"""`pdlm report`: choosing what a report shows, and writing its files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pdlm import kinds
from pdlm.errors import UserError, os_errors
from pdlm.objective import is_kl
from pdlm.study import temperature
from pdlm.study.own_files import OwnFiles, note_kept
from pdlm.study.report import figures, formats, groups, noise, overview, runs, verdict_figure
from pdlm.study.report.conclusion import Conclusion, conclude, table
from pdlm.study.report.contests import Contest, contests
from pdlm.study.report.groups import Setting
from pdlm.study.report.page import Page
from pdlm.study.report.search_tables import search_tables
from pdlm.study.report.style import Plot
from pdlm.study.report.tables import tables
from pdlm.system import files, say, visible

_RECORD = ".written.json"


def report(workdir: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Writes the report of a run, a sweep or a search, finished or not.

    Args:
        workdir: The folder that `train`, `sweep` or `search` wrote to.
        output: The report's folder, if not `report` in `workdir`.

    Returns:
        The path of the page, `index.html`. Beside it are `runs.csv`, `tables/` and `figures/`.
        A file that was changed by hand is kept, and its new version gets a name such as
        `index.new.html`.
    """
    folder = files.local_path(workdir) / "report"
    if output:
        folder = files.local_path(output, "--output")
    contents = runs.read(workdir)
    for run in contents.runs:
        kinds.require_figure(run.config, "A report")
    if warning := overview.other_text_warning(contents):
        say(warning)
    found = contests(_compared_runs(contents))
    conclusions = _conclusions(contents, found)
    report_files = _report_files(contents, found, conclusions)
    for lead in conclusions:
        for line in [lead.text, *(f"Warning: {warning}" for warning in lead.warnings)]:
            say(visible(line))
    fix = "Free some space, or choose another folder with --output."
    with os_errors(f"write to {folder}", fix):
        return _write(folder, report_files)["index.html"]


def _write(folder: Path, report_files: dict[str, bytes]) -> dict[str, Path]:
    """Replaces the last report in a folder, and returns the path that each file got."""
    own = OwnFiles(folder, _RECORD)
    taken = [folder / name for name in report_files if (folder / name).exists()]
    if taken and not own.has_record:
        raise UserError(f"{taken[0]} is not from a report. Choose another --output.")
    written = own.replace(report_files)
    for name, path in written.items():
        note_kept(folder / name, path)
    return written


def _conclusions(contents: runs.Contents, found: Sequence[Contest]) -> list[Conclusion]:
    """Returns the first lines of the report."""
    if contents.kind == "search":
        if any(run.status == runs.OTHER_TEXT for run in contents.runs):
            return [Conclusion(None, "The search's runs mix two texts, so it has no verdict.", [])]
        search = contents.search or {}
        return [Conclusion(None, search.get("summary") or "The search has not finished.", [])]
    if all(is_kl(run.config.loss) for run in contents.runs) or contents.kind == "run":
        return []
    if not found:
        return [Conclusion(None, "No run has finished, so there is no verdict.", [])]
    is_unfinished = contents.pending or any(
        x.status in ("started", "pending") for x in contents.runs
    )
    conclusions = []
    for contest in found:
        own = conclude(contest)
        text = f"With {contest.title}: {own.text}" if contest.title else own.text
        early = ["Some runs have not finished, and may change this."] if is_unfinished else []
        conclusions.append(own._replace(text=text, warnings=[*own.warnings, *early]))
    return conclusions


def _report_files(
    contents: runs.Contents, found: Sequence[Contest], conclusions: Sequence[Conclusion]
) -> dict[str, bytes]:
    """Returns the content of each of the report's files, by its path in the report's folder."""
    settings = groups.settings(
        x for x in _compared_runs(contents) if kinds.has_perplexity(x.config)
    )
    comparisons = noise.comparisons(settings)
    problems = list(contents.problems)
    problems += [f"{run.name} ({run.status}): {run.error}" for run in contents.runs if run.error]

    page = Page()
    page.add_verdicts(_verdict_plots(contents, found))
    if contents.kind == "sweep":
        for number, contest in enumerate(found, 1):
            if len(contest.entries) > 1:
                page.add_leading([table(contest, f"fair{number}" if found[1:] else "fair")])
    if len(settings) > 1:
        page.add_leading(overview.settings_tables(settings))
    if contents.search:
        page.add_leading(search_tables(contents.search))
    for number, comparison in enumerate(comparisons, 1):
        prefix = f"noise{number}-" if len(comparisons) > 1 else ""
        _add_comparison(page, comparison, contents.studies, prefix)
    compared = {id(setting) for comparison in comparisons for setting in comparison.settings}
    for number, setting in enumerate(settings, 1):
        # Where only the noise varies, a setting has nothing to add to its comparison.
        if setting.has_powers or id(setting) not in compared:
            problems += _measure_missing_curves(setting)
            _add_setting(page, setting, number if len(settings) > 1 else None)

    html = page.html(
        title=f"pdlm {contents.kind}: {contents.name}",
        conclusions=conclusions,
        summary=list(overview.summary(contents)),
        runs=list(overview.runs_tables(contents.runs)),
        problems=problems,
    )
    csv = formats.csv_text([overview.csv_record(run) for run in contents.runs])
    return page.files | {"runs.csv": csv.encode(), "index.html": html.encode()}


def _verdict_plots(contents: runs.Contents, found: Sequence[Contest]) -> Iterator[Plot | None]:
    if contents.kind == "search":
        yield verdict_figure.of_search(contents.search or {})
        return
    for number, contest in enumerate(found, 1):
        yield verdict_figure.of_contest(contest, f"verdict{number}" if found[1:] else "verdict")


def _compared_runs(contents: runs.Contents) -> list[runs.Run]:
    compared = [run for run in contents.runs if run.status != runs.OTHER_TEXT]
    if contents.kind != "search":
        return compared
    # Only a search's first seed has every objective. The others are in its confirmation.
    return [run for run in compared if run.config.seed == contents.runs[0].config.seed]


def _add_comparison(
    page: Page, comparison: noise.Comparison, studies: Sequence[str], prefix: str
) -> None:
    page.add_section(
        f"Noise: {comparison.title}" if comparison.title else "Noise",
        overview.description(comparison.settings[0], with_noise=False),
        noise.tables(comparison, studies),
        noise.plots(comparison),
        prefix=prefix,
        context=f" Setting: {comparison.title}." if comparison.title else "",
    )


def _add_setting(page: Page, setting: Setting, number: int | None) -> None:
    """Adds a setting's section. It has no `number` if it is the only setting."""
    context = f" Setting: {setting.title}." if number else ""
    if setting.provisional:
        context += " No run has finished."
    page.add_section(
        f"Setting {number}: {setting.title}" if number else "Results",
        overview.description(setting),
        tables(setting),
        figures.plots(setting),
        prefix=f"setting{number}-" if number else "",
        context=context,
    )


def _measure_missing_curves(setting: Setting) -> Iterator[str]:
    """Reads a setting's kl runs at other temperatures, and yields a message for each failure."""
    for estimator in setting.estimators:
        kl = setting.kl(estimator)
        for run in kl.counted if kl else []:
            # A run in training is left alone, since it may need all of the device's memory.
            if run.curve is None and run.valid and run.status == "finished":
                say(f"Reading {visible(run.name)} at other temperatures.")
                try:
                    run.curve = temperature.measure_curve(run.folder, run.valid["step"])
                except UserError as error:
                    yield f"{run.name} could not be read at other temperatures: {error}"
