"""A report's page, and the files of its tables and figures."""

import base64
import importlib.resources
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jinja2

from pdlm.study.report import formats
from pdlm.study.report.conclusion import Conclusion
from pdlm.study.report.formats import Table
from pdlm.study.report.style import Plot
from pdlm.system import drawing, visible

_PIXELS_PER_INCH = 100  # on the page


class Image(NamedTuple):
    """A figure as the page shows it."""

    name: str
    title: str
    caption: str
    data: str  # its PNG file, in base 64
    width: int  # in pixels


class Section(NamedTuple):
    title: str
    description: str
    tables: list[Table]
    images: list[Image]


class Page:
    """Collects the parts of a report.

    Attributes:
        files: The content of each table's and figure's file, by its path in the report's folder.
    """

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self._verdicts: list[Image] = []
        self._leading: list[Table] = []
        self._sections: list[Section] = []

    def add_verdicts(self, plots: Iterable[Plot | None]) -> None:
        """Adds the figures that follow the conclusions. They must be drawn as they are taken."""
        with drawing.styled():
            self._verdicts += [self._add_figure(plot.name, plot) for plot in plots if plot]

    def add_leading(self, tables: Iterable[Table]) -> None:
        """Adds tables that come before all sections."""
        for table in tables:
            self._leading.append(table)
            self._add_latex(table)

    def add_section(
        self,
        title: str,
        description: str,
        tables: Iterable[Table],
        plots: Iterable[Plot],
        *,
        prefix: str,
        context: str,
    ) -> None:
        """Adds a section.

        Args:
            title: Its heading.
            description: The paragraph below the heading.
            tables: Its tables.
            plots: Its figures. They must be drawn only as they are taken, to get the right style.
            prefix: Starts the name of each of its files.
            context: Ends the caption of each LaTeX table, which is read away from the section.
        """
        renamed = [table._replace(name=prefix + table.name) for table in tables]
        for table in renamed:
            self._add_latex(table._replace(caption=table.caption + context))
        with drawing.styled():
            images = [self._add_figure(prefix + plot.name, plot) for plot in plots]
        self._sections.append(Section(title, description, renamed, images))

    def html(
        self,
        title: str,
        conclusions: Sequence[Conclusion],
        summary: Sequence[str],
        runs: Sequence[Table],
        problems: Sequence[str],
    ) -> str:
        """Returns the page, which holds its figures and needs no other file."""
        environment = jinja2.Environment(
            autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_visible
        )
        source = importlib.resources.files(__package__).joinpath("page.html")
        template = environment.from_string(source.read_text(encoding="utf-8"))
        return template.render(
            title=title,
            conclusions=conclusions,
            summary=summary,
            verdicts=self._verdicts,
            leading=self._leading,
            sections=self._sections,
            runs=runs,
            problems=problems,
        )

    def _add_latex(self, table: Table) -> None:
        self.files[f"tables/{table.name}.tex"] = formats.latex(table).encode()

    def _add_figure(self, name: str, plot: Plot) -> Image:
        png = drawing.render(plot.figure, "png")
        self.files[f"figures/{name}.png"] = png
        self.files[f"figures/{name}.pdf"] = drawing.render(plot.figure, "pdf")
        width = round(_PIXELS_PER_INCH * plot.figure.get_figwidth())
        return Image(name, plot.title, plot.caption, base64.b64encode(png).decode(), width)


def _visible(value: object) -> object:
    # Jinja's markup is a subclass of `str`, and has been through here already.
    if type(value) is str and not (value.isascii() and value.isprintable()):
        return visible(value)
    return value
