"""`pdlm report`: putting the page and its files together."""

import base64
import contextlib
import importlib.resources
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from pdlm import files
from pdlm.console import say
from pdlm.errors import UserError, os_errors
from pdlm.study import temperature
from pdlm.study.report import figures, formats, groups, overview, runs, style
from pdlm.study.report.formats import Table
from pdlm.study.report.groups import Setting
from pdlm.study.report.search_tables import search_tables
from pdlm.study.report.tables import tables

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
    settings = groups.settings(contents.runs)
    problems = [f"{run.name} ({run.status}): {run.error}" for run in contents.runs if run.error]
    problems += _add_curves(settings)

    written: dict[str, bytes] = {}
    leading = [overview.settings_table(settings)] if len(settings) > 1 else []
    leading += search_tables(contents.search) if contents.search else []
    _add_latex(written, leading)
    sections = []
    for number, setting in enumerate(settings, 1):
        prefix = f"setting{number}-" if len(settings) > 1 else ""
        title = f"Setting {number}: {setting.title}" if prefix else "Results"
        sections.append(_section(setting, prefix, written) | {"title": title})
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
        for run in (r for e in setting.estimators for g in setting.of(e, "kl") for r in g.counted):
            # A run in training is left alone, since it may need all of the device's memory.
            if run.curve is None and run.valid and run.status == "finished":
                say(f"Reading {formats.visible(run.name)} at other temperatures.")
                try:
                    run.curve = temperature.measure_curve(run.folder, run.valid["step"])
                except UserError as error:
                    yield f"{run.name} could not be read at other temperatures: {error}"


def _section(setting: Setting, prefix: str, written: dict[str, bytes]) -> dict[str, Any]:
    own = [table._replace(name=prefix + table.name) for table in tables(setting)]
    context = f" Setting: {setting.title}." * bool(prefix)
    context += " No run has finished." * setting.provisional
    _add_latex(written, [table._replace(caption=table.caption + context) for table in own])
    images = []
    with style.styled():
        for plot in figures.plots(setting):
            name, rendered = prefix + plot.name, style.render(plot.figure)
            written |= {f"figures/{name}.{suffix}": data for suffix, data in rendered.items()}
            data, width = base64.b64encode(rendered["png"]).decode(), plot.figure.get_figwidth()
            shown = {"name": name, "title": plot.title, "caption": plot.caption}
            images.append(shown | {"data": data, "width": str(round(100 * width))})
    return {"description": overview.description(setting), "tables": own, "images": images}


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
    for name, content in written.items():
        files.write_bytes(folder / name, content)
    for path in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
        if path.relative_to(folder).as_posix() in before - written.keys():
            path.unlink(missing_ok=True)
    files.write_json(folder / _MANIFEST, sorted(written))
