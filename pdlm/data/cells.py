"""Splits one line of a small table into cells, and reads the numbers in them."""

import csv
import re

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
SEPARATORS = ("\t", ";", ",", "|", " ")  # Of two that fit a file equally, the earlier is chosen.

_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


def split(line: str, separator: str) -> list[str]:
    """Returns a line's cells by the quoting rules of CSV, or literally if it breaks those rules."""
    if '"' not in line:
        return split_literally(line, separator)
    text = line.replace("\t", " ") if separator == " " else line
    reader = csv.reader([text.strip(" ")], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return _trimmed(next(reader))
    except csv.Error:
        return split_literally(line, separator)


def split_literally(line: str, separator: str) -> list[str]:
    """Returns a line's cells, with quotes as ordinary characters.

    The separator " " stands for any run of spaces and tabs. No other white space separates, so a
    no-break space is part of a word.
    """
    if separator == " ":
        return list(filter(None, line.replace("\t", " ").split(" ")))
    return _trimmed(line.split(separator))


def _trimmed(cells: list[str]) -> list[str]:
    """Returns the cells without the spaces around them, and without empty ones at the end."""
    cells = [cell.strip(" \t") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def plain_number(cell: str) -> str:
    """Returns a cell with a decimal point and an ASCII minus sign, as `float` needs them."""
    return _DECIMAL_COMMA.sub(".", cell.strip().strip('"')).replace("−", "-")


def is_number(cell: str) -> bool:
    """Returns whether a cell holds a number, NaN or an infinity."""
    return NUMBER.fullmatch(plain_number(cell)) is not None
