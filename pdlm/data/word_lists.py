"""Reading the small tables that judge word vectors: similarities, analogies and dictionaries."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from pdlm.data.decoding import decode_file, numbered_lines
from pdlm.errors import UserError
from pdlm.system import say

_Record = TypeVar("_Record")
_SEPARATORS = ("\t", ";", ",", "|", " ")
_MOST_HEADINGS = 3
_SAMPLED_LINES = 200


class Pair(NamedTuple):
    first: str
    second: str
    score: float


class Analogy(NamedTuple):
    section: str
    words: tuple[str, ...]  # a is to b as c is to d


def similarities(path: Path, encoding: str) -> list[Pair]:
    """Two words on each line; the score is the first number after them."""

    def parse(fields: list[str]) -> Pair | None:
        # SimLex-999 and SimVerb have a part of speech before the score.
        scores = [_number(field) for field in fields[2:4] if not re.fullmatch("[A-Za-z]", field)]
        if scores and scores[0] is not None and all(fields[:2]):
            return Pair(fields[0], fields[1], scores[0])
        return None

    return _records(path, encoding, parse, "two words and a score, as in: tiger cat 7.35", True)


def analogies(path: Path, encoding: str) -> list[Analogy]:
    """Four words on each line. A line `: NAME` starts a section."""

    def parse(fields: list[str]) -> str | tuple[str, ...] | None:
        if fields[0].startswith(":"):
            return " ".join(fields)[1:].strip()
        return tuple(fields) if len(fields) == 4 and all(fields) else None

    section, found = "", []
    shape = "four words, as in: man king woman queen"
    for record in _records(path, encoding, parse, shape, False):
        if isinstance(record, str):
            section = record
        else:
            found.append(Analogy(section, record))
    if not found:
        raise UserError(f"{path} holds no analogy. Each line needs {shape}.")
    return found


def dictionary(path: Path, encoding: str) -> list[tuple[str, str]]:
    """A word and one of its translations on each line; numbers after them are ignored."""

    def parse(fields: list[str]) -> tuple[str, str] | None:
        fits = len(fields) >= 2 and all(fields[:2]) and None not in map(_number, fields[2:])
        return (fields[0], fields[1]) if fits else None

    return _records(path, encoding, parse, "a word and its translation, as in: cat chat", False)


def _records(
    path: Path,
    encoding: str,
    parse: Callable[[list[str]], _Record | None],
    shape: str,
    has_headings: bool,
) -> list[_Record]:
    """Splits the lines at whichever separator suits most of them."""
    lines = [
        (number, unicodedata.normalize("NFC", line))
        for number, line in numbered_lines(decode_file(path, encoding, "--encoding"))
        if not re.fullmatch(r'[\s;,"]*|\s*"?#.*|sep=.', line)
    ]
    # pandas and R write a column of row numbers, under an empty heading.
    numbered = bool(lines and re.match(r'("")?[,;\t]"?[^\W\d]', lines[0][1]))

    def read(line: str, separator: str) -> _Record | None:
        fields = _split(line, separator)[numbered:]
        return parse(fields) if fields else None

    sample = [line for _, line in lines[:_SAMPLED_LINES]]
    separator = max(_SEPARATORS, key=lambda s: sum(read(line, s) is not None for line in sample))
    records: list[_Record] = []
    skipped: list[int] = []
    for number, line in lines[numbered:]:
        record = read(line, separator)
        if record is None and separator == "\t":  # Typed tables mix tabs and spaces.
            record = read(line, " ")
        if record is not None:
            records.append(record)
        elif has_headings and not records and len(skipped) < _MOST_HEADINGS:
            skipped.append(number)
        else:
            number, line = (number, line) if records else lines[numbered]
            raise UserError(f"{path}, line {number}: expected {shape}. Found {line[:60]!r}.")
    if not records:
        place = f", line {skipped[0]}" if skipped else " is empty"
        raise UserError(f"{path}{place}: expected {shape}.")
    for number in skipped:
        say(f"Note: {path}, line {number} has no score, so it is read as a heading.")
    return records


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        fields = re.findall(r"[^ \t]+", line)
        fields = [f[1:-1] if len(f) > 2 and f[0] == f[-1] == '"' else f for f in fields]
    else:
        try:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return []
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _number(text: str) -> float | None:
    try:
        value = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
