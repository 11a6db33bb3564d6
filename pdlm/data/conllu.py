"""Reading CoNLL-U, the format of the Universal Dependencies treebanks."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pdlm.data.decoding import decode_file, numbered_lines
from pdlm.errors import UserError

_COLUMNS, _TAG = 10, 3
_NO_WORD = re.compile(r"\d+[-.]\d+")  # a multi-word token, or an empty node
_HEAD = re.compile(r"_|[0-9]{1,9}")

UPOS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"),
)


class Word(NamedTuple):
    line: int
    form: str
    tag: str  # UPOS; `_` if the file does not say
    head: int | None  # from 1; 0 for the root, and `None` if the file does not say
    relation: str


def sentences(blocks: Iterable[str], name: str) -> Iterator[list[Word]]:
    """The syntactic words of each sentence in decoded text."""
    words: list[Word] = []
    for number, line in itertools.chain(numbered_lines(blocks, name), [(0, "")]):
        if not line.strip():
            if words:
                yield _checked(words, name)
            words = []
        elif not line.lstrip().startswith("#"):
            columns = line.strip(" ").split("\t")
            if len(columns) < _COLUMNS or any(map(str.strip, columns[_COLUMNS:])):
                raise UserError(
                    f"{name}, line {number}: CoNLL-U has {_COLUMNS} columns with tabs between, "
                    f"and this line has {len(columns)}. Mend it, with _ in each empty column."
                )
            if not _NO_WORD.fullmatch(columns[0]):
                words.append(_word(columns, len(words) + 1, name, number))


def read(path: Path, encoding: str) -> Iterator[list[Word]]:
    """The sentences of a file of `data.source`."""
    return sentences(decode_file(path, encoding, "data.encoding"), str(path))


def resembles(line: str) -> bool:
    """Whether a line is meant as a word's, even if it lacks some columns or has spaces for tabs."""
    if re.match(r" *\d+([-.]\d+)?(\t[^\t]*){5}", line):
        return True
    columns = line.split()
    is_first = len(columns) == _COLUMNS and columns[0] == "1"
    return is_first and "_" in columns and bool(_HEAD.fullmatch(columns[6]))


def line_for(index: int, form: str) -> str:
    """A word's line, with nothing known but its form."""
    return "\t".join([str(index), form, *"_" * (_COLUMNS - 2)])


def retagged(line: str, tag: str) -> str:
    """A word's line with another UPOS."""
    columns = line.split("\t")
    columns[_TAG] = tag
    return "\t".join(columns)


def _word(columns: list[str], expected: int, name: str, number: int) -> Word:
    index, form, tag, head, relation = (columns[i].strip(" ") for i in (0, 1, _TAG, 6, 7))
    if index != str(expected):
        raise UserError(
            f"{name}, line {number}: the ID is {index[:20]!r} where {expected} is due. Number each "
            "sentence's words from 1, and end it with a blank line."
        )
    if not form:
        raise UserError(f"{name}, line {number}: the FORM is empty. Write the word, or _.")
    if not _HEAD.fullmatch(head):
        raise UserError(
            f"{name}, line {number}: the HEAD is {head[:20]!r}. Write a word's ID, 0 or _."
        )
    return Word(number, form, tag or "_", None if head == "_" else int(head), relation)


def _checked(words: list[Word], name: str) -> list[Word]:
    for word in words:
        if word.head is not None and word.head > len(words):
            raise UserError(
                f"{name}, line {word.line}: the HEAD is {word.head}, and the sentence has "
                f"{len(words)} words. Mend it, or remove a blank line that cuts the sentence."
            )
    return words
