"""`pdlm report`: putting the page and its files together."""

import base64
import contextlib
import importlib.resources
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from pdlm import kinds
from pdlm.errors import UserError, os_errors
from pdlm.study import temperature
from pdlm.study.report import figures, formats, groups, noise, overview, runs
from pdlm.study.report.formats import Table
from pdlm.study.report.groups import Setting
from pdlm.study.report.search_tables import search_tables
from pdlm.study.report.style import Plot
from pdlm.study.report.tables import tables
from pdlm.system import drawing, files, say

_MANIFEST = ".written.json"


def report(workdir: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Writes the report of a run, a sweep or a search, finished or not.

    Args:
        workdir: The folder that `train`, `sweep` or `search` wrote to.
        output: The report's folder, if not `report` in `workdir`.

    Returns:
        The path of `index.html`. Beside it are `runs.csv`, `tables/` and `figures/`.
    """
    contents = runs.read(workdir)
    for run in contents.runs:
        kinds.require_perplexity(run.config, "A report")
    # Only a search's first seed has every objective; the others are in its confirmation.
    is_search = contents.kind == "search"
    settings = groups.settings(
        r for r in contents.runs if not is_search or r.config.seed == contents.runs[0].config.seed
    )
    problems = [f"{run.name} ({run.status}): {run.error}" for run in contents.runs if run.error]
    comparisons = noise.comparisons(settings)
    # Where only the noise varies, a setting has nothing to add to its comparison.
    compared = {id(setting) for comparison in comparisons for setting in comparison.settings}
    detailed = [s for s in settings if s.has_powers or id(s) not in compared]
    problems += _add_curves(detailed)

    written: dict[str, bytes] = {}
    leading = [overview.settings_table(settings)] if len(settings) > 1 else []
    leading += search_tables(contents.search) if contents.search else []
    _add_latex(written, leading)
    sections = []
    for number, comparison in enumerate(comparisons, 1):
        prefix = f"noise{number}-" if len(comparisons) > 1 else ""
        own = noise.tables(comparison, contents.studies)
        context = f" Setting: {comparison.title}." * bool(comparison.title)
        title = "Noise" + f": {comparison.title}" * bool(comparison.title)
        about = {
            "title": title,
            "description": overview.description(comparison.settings[0], noise=False),
        }
        sections.append(about | _section(own, noise.plots(comparison), prefix, context, written))
    for number, setting in enumerate(settings, 1):
        if any(setting is other for other in detailed):
            prefix = f"setting{number}-" if len(settings) > 1 else ""
            context = f" Setting: {setting.title}." * bool(prefix)
            context += " No run has finished." * setting.provisional
            title = f"Setting {number}: {setting.title}" if prefix else "Results"
            about = {"title": title, "description": overview.description(setting)}
            own, plots = tables(setting), figures.plots(setting)
            sections.append(about | _section(own, plots, prefix, context, written))
    written["runs.csv"] = formats.csv_text([overview.record(r) for r in contents.runs]).encode()
    written["index.html"] = _page(
        title=f"pdlm {contents.kind}: {contents.name}",
        summary=list(overview.summary(contents)),
        leading=leading,
        sections=sections,
        runs=overview.runs_table(contents.runs),
        problems=problems,
    ).encode()

    folder = Path(output or Path(workdir, "report")).expanduser()
    with os_errors(
        f"write to {folder}", "Free some space, or choose another folder with --output."
    ):
        _replace(folder, written)
    return folder / "index.html"


def _add_curves(settings: Sequence[Setting]) -> Iterator[str]:
    """Gives each kl run that is shown its temperatures, and yields what stood in the way."""
    for setting in settings:
        for run in (r for e in setting.estimators for g in setting.baselines(e) for r in g.counted):
            # A run in training is left alone, since it may need all of the device's memory.
            if run.curve is None and run.valid and run.status == "finished":
                say(f"Reading {formats.visible(run.name)} at other temperatures.")
                try:
                    run.curve = temperature.measure_curve(run.folder, run.valid["step"])
                except UserError as error:
                    yield f"{run.name} could not be read at other temperatures: {error}"


def _section(
    found: Iterable[Table],
    plots: Iterable[Plot],
    prefix: str,
    context: str,
    written: dict[str, bytes],
) -> dict[str, Any]:
    """Adds the files, and gives what the page shows. A LaTeX table needs its `context` said."""
    own = [table._replace(name=prefix + table.name) for table in found]
    _add_latex(written, [table._replace(caption=table.caption + context) for table in own])
    images = []
    with drawing.styled():
        for plot in plots:
            name = prefix + plot.name
            rendered = {suffix: drawing.render(plot.figure, suffix) for suffix in ("png", "pdf")}
            written |= {f"figures/{name}.{suffix}": data for suffix, data in rendered.items()}
            data, width = base64.b64encode(rendered["png"]).decode(), plot.figure.get_figwidth()
            shown = {"name": name, "title": plot.title, "caption": plot.caption}
            images.append(shown | {"data": data, "width": str(round(100 * width))})
    return {"tables": own, "images": images}


def _add_latex(written: dict[str, bytes], own: Sequence[Table]) -> None:
    written |= {f"tables/{table.name}.tex": formats.latex(table).encode() for table in own}


def _page(**values: Any) -> str:
    def seen(value: Any) -> Any:
        is_text = type(value) is str and not (value.isascii() and value.isprintable())
        return formats.visible(value) if is_text else value

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=seen
    )
    template = importlib.resources.files(__package__).joinpath("page.html")
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)


def _replace(folder: Path, written: dict[str, bytes]) -> None:
    """Removes what only the last report wrote. A user's own files stay."""
    before = set()
    with contextlib.suppress(OSError, ValueError, TypeError):
        before = set(json.loads((folder / _MANIFEST).read_bytes()))
    if foreign := [name for name in written if (folder / name).exists() and not before]:
        raise UserError(f"{folder / foreign[0]} is not from a report. Choose another --output.")
    # First too, so that a report which is cut short is still known as one.
    files.write_json(folder / _MANIFEST, sorted({*before, *written}))
    for name, content in written.items():
        files.write_bytes(folder / name, content)
    for path in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
        if path.relative_to(folder).as_posix() in before - written.keys():
            path.unlink(missing_ok=True)
    files.write_json(folder / _MANIFEST, sorted(written))
