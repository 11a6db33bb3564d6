"""Tables as LaTeX and CSV, in which a user's text stays text."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """Cells of plain text."""

    name: str  # of its file
    title: str
    caption: str
    columns: Sequence[tuple[str, str]]  # a heading that neighbours may share, and its own
    rows: Sequence[Sequence[str]]
    labels: int = 1  # leading columns that hold names, not figures

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The shared headings with their widths; none if no column has one."""
        tops = [top for top, _ in self.columns]
        return [(top, len(list(run))) for top, run in itertools.groupby(tops)] if any(tops) else []


_LATEX = {
    **{char: "\\" + char for char in "#$%&_{}"},
    # In braces, these can neither join into a ligature nor be an argument of `\\`.
    **{char: "{" + char + "}" for char in "[]*`'"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
}
_SAFE_LETTERS = "".join(chr(c) for c in range(0xC0, 0x100) if chr(c) not in "ÐðÞþ") + "Œœ"


def visible(text: str) -> str:
    """`text` with an escape for each character that would be unseen, or would move others."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text
    )


def latex_text(text: str) -> str:
    r"""Text that any LaTeX engine sets as it is, or as code points where it lacks the script.

    >>> print(latex_text(r"50% of \input{x}"))
    50\% of \textbackslash{}input\{x\}
    """

    def escape(found: re.Match[str]) -> str:
        if found[0] in _LATEX:
            return _LATEX[found[0]]
        if found[0] == "-":
            return "-{}"
        codes = "".join(f"{{[}}U+{ord(char):04X}{{]}}" for char in found[0])
        return rf"\ifdefined\Umathchar {found[0]}\else {codes}\fi{{}}"

    special = re.escape("".join(_LATEX))
    return re.sub(f"[{special}]|-(?=-)|[^ -~{special}{_SAFE_LETTERS}]+", escape, visible(text))


def latex(table: Table) -> str:
    """A `table` float, for `\\input`. It needs the packages booktabs and graphicx."""

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    head, start, rules = [], 1, ""
    for top, width in table.spans:
        rules += rf"\cmidrule(lr){{{start}-{start + width - 1}}}" * bool(top)
        start += width
    if table.spans:
        tops = (rf"\multicolumn{{{n}}}{{c}}{{{latex_text(top)}}}" for top, n in table.spans)
        head = [line(tops), rules]
    alignment = "l" * table.labels + "r" * (len(table.columns) - table.labels)
    lines = [
        "% Needs the packages booktabs and graphicx.",
        r"\begin{table}[htbp]",
        r"\centering\small",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        *head,
        line(latex_text(name) for _, name in table.columns),
        r"\midrule",
        *(line(map(latex_text, row)) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        # The short form is what moves to the list of tables, so the long one needs no guard.
        rf"\caption[{latex_text(table.name)}]{{{latex_text(f'{table.title}. {table.caption}')}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def csv_text(records: Sequence[dict[str, Any]]) -> str:
    """One row for each record, under all their keys."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run such a cell as a formula.
        return "'" * visible(value).lstrip().startswith(tuple("=+-@")) + visible(value)

    text = io.StringIO()
    keys = dict.fromkeys(key for record in records for key in record)
    # Quoted, or a spreadsheet that splits at semicolons could find a formula after one.
    writer = csv.DictWriter(text, list(keys), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in record.items()} for record in records)
    return text.getvalue()
