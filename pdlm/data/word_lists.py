"""Reads the small tables that judge word vectors: similarities, analogies and dictionaries."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from pdlm.data import cells, word_rows
from pdlm.data.word_rows import Row, Shape, Table
from pdlm.errors import UserError
from pdlm.system import say


class Pair(NamedTuple):
    """Two words, and how similar people judged them to be."""

    first: str
    second: str
    score: float


class Analogy(NamedTuple):
    """A question: a is to b as c is to d."""

    section: str
    words: tuple[str, ...]  # a, b, c and d


def similarities(path: Path, encoding: str, decimal_mark: str | None = None) -> list[Pair]:
    """Returns the pairs of a file with two words and a score on each line.

    Args:
        path: The score is in the column with a name such as Score or Similarity. Without
            one, it is the first number after the words.
        encoding: That of a file without a byte-order mark.
        decimal_mark: `point` or `comma`: whether the score of `tiger,cat,7,35` is 7 or 7.35.
            Without it, such a row is refused unless the rest of the file settles the matter.
    """
    shape = Shape("two words and a score, as in: tiger cat 7.35", 2, _is_pair, has_score=True)
    table = word_rows.read(path, encoding, shape)
    if len(table.header) > 3 and table.rows:
        before_score = len(table.rows[0].cells) - len(_from_score(table.rows[0].cells))
        say(f"Note: the scores of {path} are those under {table.header[before_score]!r}.")
    doubtful = [row for row in table.rows if table.separator == "," and _may_be_cut(row)]
    if doubtful and decimal_mark is None:
        decimal_mark = _evident_decimal_mark(path, table, doubtful)
    cut_lines = {row.line for row in doubtful} if decimal_mark == "comma" else set()
    pairs = []
    for line, row in table.rows:
        score = ".".join(_from_score(row)[:2]) if line in cut_lines else _from_score(row)[0]
        pairs.append(Pair(row[0], row[1], float(cells.plain_number(score))))
    return pairs


def analogies(path: Path, encoding: str) -> list[Analogy]:
    """Returns the questions of a file with four words on each line. `: NAME` starts a section."""
    description = "four words, as in: man king woman queen"
    shape = Shape(description, 4, _is_question, is_section=_is_section)
    section, questions = "", []
    for _, row in word_rows.read(path, encoding, shape).rows:
        if _is_section(row):
            section = " ".join(row).removeprefix(":").strip()
        else:
            questions.append(Analogy(section, tuple(row)))
    if not questions:
        raise UserError(f"{path} holds no analogy. Each line needs {description}.")
    return questions


def dictionary(path: Path, encoding: str) -> list[tuple[str, str]]:
    """Returns the pairs of a file with a word and one of its translations on each line.

    Numbers after the two words are ignored.
    """
    shape = Shape("a word and its translation, as in: cat chat", 2, _is_translation)
    return [(row[0], row[1]) for _, row in word_rows.read(path, encoding, shape).rows]


def _is_pair(row: list[str]) -> bool:
    rest = _from_score(row)
    return bool(rest) and all(row[:2]) and _is_finite(rest[0])


def _is_question(row: list[str]) -> bool:
    return len(row) == 4 and all(row)


def _is_section(row: list[str]) -> bool:
    """Returns whether a row names a section. A question may start with a word such as `:)`."""
    if not row or not row[0].startswith(":"):
        return False
    name = " ".join(row).removeprefix(":").lstrip()
    return not _is_question(row) or name[0].isalnum()


def _is_translation(row: list[str]) -> bool:
    return len(row) >= 2 and all(row[:2]) and all(map(_is_finite, row[2:]))


def _is_finite(cell: str) -> bool:
    return cells.is_number(cell) and math.isfinite(float(cells.plain_number(cell)))


def _from_score(row: list[str]) -> list[str]:
    """Returns a pair's cells from its score on. SimLex-999 has a part of speech before that."""
    has_part_of_speech = len(row) > 2 and re.fullmatch("[A-Za-z]", row[2])
    return row[3:] if has_part_of_speech else row[2:]


def _may_be_cut(row: Row) -> bool:
    """Returns whether a row's score and the next cell could be one number with a decimal comma."""
    return re.fullmatch(r"[-+−]?\d+,\d+", ",".join(_from_score(row.cells)[:2])) is not None


def _evident_decimal_mark(path: Path, table: Table, doubtful: list[Row]) -> str:
    """Returns the decimal mark that the number of columns shows, and refuses the file otherwise."""
    if len(table.header) >= 3:
        widths = {len(table.header)}
        ends_with_score = len(table.header) == 3
    else:  # A row whose score has a fraction was not cut.
        widths = {len(row) for _, row in table.rows if re.search("[.,]", _from_score(row)[0])}
        ends_with_score = False
    if all(len(row.cells) in widths for row in doubtful):
        return "point"
    if ends_with_score and all(len(row.cells) == 4 for row in doubtful):
        return "comma"
    line, row = next(row for row in doubtful if len(row.cells) not in widths)
    whole, fraction = _from_score(row)[:2]
    raise UserError(
        f"{path}, line {line}: the score may be {whole}.{fraction} with a decimal comma, or "
        f"{whole} with another column after it. Give --decimal_mark=comma for the first reading, "
        "or --decimal_mark=point for the second."
    )
