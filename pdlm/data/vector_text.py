"""The entries of a vector file in text: word2vec's, GloVe's or fastText's."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from pdlm.errors import UserError

Matrix = NDArray[np.float32]
Entries = Iterator[tuple[str, str, Matrix]]  # the place in the file, the word, its vector

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_FEWEST_HEADINGS = 8  # Fewer could be a vector.


def entries(lines: Iterable[tuple[int, str]], name: str) -> Entries:
    # Only ASCII separates: a no-break space is part of a word.
    lines = ((n, line.removeprefix("\ufeff") if n == 1 else line) for n, line in lines)
    lines = ((n, line.replace("\t", " ").strip(" ")) for n, line in lines)
    rows = ((n, split(line)) for n, line in lines if line)
    first = list(itertools.islice(rows, 2))
    if len(first) == 2 and _is_heading(first[0][1]):
        first = [first[1], *itertools.islice(rows, 1)]
    if not first:
        return
    count, (number, fields) = None, first[0]
    features = len(fields) - 1
    if len(fields) == 2 and all(re.fullmatch("[0-9]{1,12}", field) for field in fields):
        # It could also be a word that is a number, with one feature.
        if len(first[-1][1]) > 2 or fields[1] == "1" or len(first) == 1:
            count, features = map(int, first.pop(0)[1])
    else:
        while features > 1 and not NUMBER.fullmatch(fields[-features]) and _has_spaces(first):
            features -= 1
    if not features:
        raise UserError(
            f"{name}, line {number}: expected a word and its numbers, with spaces between. Give a "
            "word2vec, GloVe or fastText .vec file."
        )
    read = 0
    for read, (number, fields) in enumerate(itertools.chain(first, rows), 1):  # noqa: B007
        yield f"line {number}", *_parsed(fields, features, f"{name}, line {number}")
    if count is not None and read != count:
        raise UserError(
            f"{name}, line {number}: the file ends after {read:,} vectors, and its first line "
            f"promises {count:,}. Copy it again, or mend or remove its first line."
        )


def split(line: str) -> list[str]:
    return list(filter(None, line.split(" "))) if "  " in line else line.split(" ")


def _is_heading(fields: list[str]) -> bool:
    """Whether a line numbers the columns, as pandas does."""
    counted = [[str(n) for n in range(start, start + len(fields) - 1)] for start in (0, 1)]
    return len(fields) > _FEWEST_HEADINGS and fields[1:] in counted


def _has_spaces(first: list[tuple[int, list[str]]]) -> bool:
    """Whether a first line that starts with several words is longer than the second."""
    return len(first[0][1]) > len(first[-1][1])


def _parsed(fields: list[str], features: int, place: str) -> tuple[str, Matrix]:
    word, numbers = fields[:-features], fields[-features:]
    # GloVe has a few words with spaces, such as ". . .", but none whose last part is a number.
    if not word or (len(word) > 1 and NUMBER.fullmatch(word[-1])):
        raise UserError(
            f"{place}: expected a word and {features} numbers, as on the first line, not "
            f"{len(fields) - 1}. Mend or remove the line."
        )
    try:
        with np.errstate(over="ignore"):
            return " ".join(word), np.array(numbers, np.float32)
    except ValueError:
        bad = next((field for field in numbers if not NUMBER.fullmatch(field)), numbers[0])
        raise UserError(
            f"{place}: {bad[:40]!r} is no number. Write numbers as in -0.25, with spaces between."
        ) from None
