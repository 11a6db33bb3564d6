"""Reads the entries of a vector file in text: word2vec's, GloVe's, fastText's or a CSV table."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.data import cells
from pdlm.errors import UserError
from pdlm.system import say

Matrix = NDArray[np.float32]

MOST_HEADINGS = 5  # lines above the first vector

_SEPARATORS = (" ", ";", ",", "|")  # Of two that fit a file equally, the earlier is chosen.
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 12, 2_000
_FEWEST_NUMBERED_COLUMNS = 8  # Fewer could be a vector.
_SIZES = re.compile(r'\s*"?([0-9]{1,12})[ \t,;|"]+([0-9]{1,12})[ \t,;|"]*')
_EMPTY_ROW = re.compile(r'[\s,;|"]*|sep=.')

_Line = tuple[int, str]


class Entry(NamedTuple):
    """A word with its vector."""

    place: str  # in the file, for messages
    word: str
    vector: Matrix


class _Layout(NamedTuple):
    """What the first lines of a file say about it."""

    separator: str
    features: int
    promised: int | None  # the number of vectors, if it has a line of sizes
    start: int  # how many lines stand above the first vector


def entries(lines: Iterable[_Line], name: str) -> Iterator[Entry]:
    """Yields the entries in the numbered lines of a file. `name` is what messages call it."""
    lines = ((n, line.removeprefix("\ufeff") if n == 1 else line) for n, line in lines)
    lines = ((n, line) for n, line in lines if not _EMPTY_ROW.fullmatch(line))
    sample = list(itertools.islice(lines, _SAMPLED_LINES))
    if not sample:
        return
    layout = _layout(sample, name)
    titles = sample[: layout.start if layout.promised is None else layout.start - 1]
    for number, line in titles:
        say(f"Note: {name}, line {number} is read as a heading: {line[:60]!r}.")

    found, number, word = 0, sample[-1][0], ""
    for number, line in itertools.chain(sample[layout.start :], lines):
        word, vector = _parsed(line, layout, f"{name}, line {number}")
        found += 1
        yield Entry(f"line {number}", word, vector)

    if layout.promised is None:
        return
    if found < layout.promised:
        raise UserError(
            f"{name}, line {number}: the file ends after {found:,} vectors, and its first line "
            f"promises {layout.promised:,}. Copy it again, or mend or remove its first line."
        )
    # GloVe adds a vector for unknown words, which its line of sizes does not count.
    expected = layout.promised + 1 if word == "<unk>" else layout.promised
    if found > expected:
        raise UserError(
            f"{name} has {found:,} vectors, and its first line promises {layout.promised:,}. Mend "
            "or remove its first line."
        )


def trailing_numbers(row: list[str]) -> int:
    """Returns how many numbers a row ends with. Its first cell counts as a word."""
    return sum(1 for _ in itertools.takewhile(cells.is_number, reversed(row[1:])))


def _split(line: str, separator: str) -> list[str]:
    # word2vec's and GloVe's formats have no quoting.
    return cells.split_literally(line, " ") if separator == " " else cells.split(line, separator)


def _layout(sample: list[_Line], name: str) -> _Layout:
    def numbers_found(separator: str) -> int:
        ends = (line[-_SAMPLED_CHARACTERS:] for _, line in sample)
        return sum(trailing_numbers(cells.split_literally(end, separator)) for end in ends)

    separator = max(_SEPARATORS, key=numbers_found)
    rows = [_split(line, separator) for _, line in sample]
    layout = _stated_layout(sample, rows, separator) or _usual_layout(rows, separator)
    if layout is None or not layout.features:
        raise UserError(
            f"{name}, line {sample[0][0]}: expected a word and its numbers, with spaces between. "
            "Give a word2vec, GloVe or fastText .vec file."
        )
    if separator == "," and layout.promised is None and _may_be_cut(rows, layout):
        raise UserError(
            f"{name}, line {sample[layout.start][0]}: the commas may be decimal commas, or may "
            "separate whole numbers. Save the file with tabs or spaces between the numbers."
        )
    return layout


def _stated_layout(sample: list[_Line], rows: list[list[str]], separator: str) -> _Layout | None:
    """Returns the layout of a file that has word2vec's line of sizes, below any titles."""
    for index, (_, line) in enumerate(sample[: MOST_HEADINGS + 1]):
        if sizes := _SIZES.fullmatch(line):
            count, features = map(int, sizes.groups())
            # The line could also be a word that is a number, with one feature.
            is_entry = features != 1 and any(len(row) <= 2 for row in rows[index + 1 : index + 2])
            follows_entries = any(trailing_numbers(row) >= features for row in rows[:index])
            if is_entry or follows_entries:
                return None
            return _Layout(separator, features, count, index + 1)
    return None


def _usual_layout(rows: list[list[str]], separator: str) -> _Layout | None:
    """Returns the layout that most of the first rows have, or `None` if they hold no vectors."""
    voters = [row for row in rows if not _numbers_columns(["", *row])]
    widths = collections.Counter(filter(None, map(trailing_numbers, voters)))
    if not widths:
        return None
    ((features, _),) = widths.most_common(1)
    for index, row in enumerate(rows[: MOST_HEADINGS + 1]):
        if not _is_heading(row, features) or index == len(rows) - 1:
            return _Layout(separator, features, None, index)
    return None


def _is_heading(row: list[str], features: int) -> bool:
    """Returns whether a row at the top is a title or names the columns."""
    if len(row) == features and all(map(cells.is_number, row)):  # Its first cell is blank.
        return _numbers_columns(["", *row])
    if trailing_numbers(row) < features:
        is_damaged_entry = len(row) == features + 1 and any(map(cells.is_number, row[1:]))
        return not is_damaged_entry
    return _numbers_columns(row)


def _numbers_columns(row: list[str]) -> bool:
    """Returns whether a row numbers the columns from 0 or from 1, as pandas does."""
    corner, *names = row
    is_counting = any(names == [str(n + first) for n in range(len(names))] for first in (0, 1))
    is_long = len(names) >= _FEWEST_NUMBERED_COLUMNS
    return is_counting and (is_long or corner.casefold() in ("", "word", "token"))


def _may_be_cut(rows: list[list[str]], layout: _Layout) -> bool:
    """Returns whether every two cells of these rows could be one number with a decimal comma."""
    cut = re.compile(r"([-+−]?\d+,\d+,)+")
    numbers = [row[1:] for row in rows[layout.start :]]
    is_quoted = any("," in cell for row in numbers for cell in row)  # The quotes then settle it.
    return not is_quoted and all(cut.fullmatch(",".join(row) + ",") for row in numbers)


def _parsed(line: str, layout: _Layout, place: str) -> tuple[str, Matrix]:
    """Returns the word and the vector of a line."""
    row = _split(line, layout.separator)
    parts, numbers = row[: -layout.features], row[-layout.features :]
    if not parts and len(numbers) == layout.features and line[0] in " \t":
        word: str | None = " "  # The word itself is white space.
    else:
        word = _word(parts, numbers, layout.separator)
    if word is None:
        raise UserError(
            f"{place}: expected a word and {layout.features} numbers, not {len(row) - 1}. Mend or "
            "remove the line."
        )
    with np.errstate(over="ignore"):
        try:
            return word, np.array(numbers, np.float32)
        except ValueError:
            if bad := [cell for cell in numbers if not cells.is_number(cell)]:
                raise UserError(
                    f"{place}: {bad[0][:40]!r} is no number. Write numbers as in -0.25, with "
                    "spaces between."
                ) from None
            return word, np.array([cells.plain_number(cell) for cell in numbers], np.float32)


def _word(parts: list[str], numbers: list[str], separator: str) -> str | None:
    """Returns the word that the cells before a vector spell, or `None` if they are no word."""
    if separator != " " and len(parts) > 1 and any(parts):
        return None  # Only a word of separators alone can do without quotes.
    word = separator.join(parts)
    # GloVe has words with spaces, such as ". . .". A number at the end of one may be a feature too
    # many, unless it is whole where the features are not, as in "route 66".
    _, space, last = word.replace("\t", " ").rpartition(" ")
    if space and cells.is_number(last) and (not last.isdigit() or _are_whole(numbers)):
        return None
    return word or None


def _are_whole(numbers: list[str]) -> bool:
    return all(number.lstrip("-").isdigit() for number in numbers)
