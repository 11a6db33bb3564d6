"""A user's text in a table: all of it can be seen, and none turns into a formula."""

import csv
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def visible(text: str) -> str:
    """Returns `text` with an escape for each character that is invisible, or moves others."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _INVISIBLE_CATEGORIES else char
        for char in text
    )


def write_csv(
    file: TextIO,
    columns: Sequence[str],
    records: Iterable[Mapping[str, object]],
    line_end: str = "\r\n",
) -> None:
    """Writes a header, and a row for each record."""
    # Text is quoted, or a spreadsheet that splits at semicolons could find a formula after one.
    writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end)
    writer.writeheader()
    for record in records:
        writer.writerow({key: _cell(value) for key, value in record.items()})


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = visible(value)
    looks_like_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if looks_like_formula else text
