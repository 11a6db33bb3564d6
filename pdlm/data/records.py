"""What the formats with columns share, and the reader of JSON Lines."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from pdlm.data.decoding import numbered_lines
from pdlm.errors import UserError, did_you_mean

# The number of a line or a row, and its text.
Record = tuple[int, str]

_LISTED_COLUMNS = 12


class Column(NamedTuple):
    """The column that a user asks for."""

    name: str
    option: str  # the field or flag that sets it, for messages

    def fits(self, heading: str) -> bool:
        """Returns whether a heading is this name, apart from letter case and outer spaces."""
        return heading.strip().casefold() == self.name.strip().casefold()

    def index_in(self, headings: Sequence[str], place: str) -> int | None:
        """Returns the column's index, or `None` if no heading fits. Refuses two that fit alike."""
        exact = [index for index, heading in enumerate(headings) if heading == self.name]
        found = exact or [index for index, heading in enumerate(headings) if self.fits(heading)]
        if len(found) > 1:
            both = " and ".join(f"{headings[index]!r} (column {index + 1})" for index in found)
            raise UserError(
                f"{place}: {both} could each be the text. Give them different names, and set "
                f"{self.option} to the exact name of one."
            )
        return found[0] if found else None


class Records(NamedTuple):
    """One column of a file. It can be read once."""

    heading: str  # as the file spells it
    rows: Iterator[Record]
    headings: Collection[str] = ()  # of all columns. JSON Lines adds to them as it is read.
    notes: tuple[str, ...] = ()


def listed(headings: Sequence[str]) -> str:
    """Returns some headings for a message."""
    shown = ", ".join(repr(heading[:40]) for heading in headings[:_LISTED_COLUMNS])
    return f"{shown} and more" if len(headings) > _LISTED_COLUMNS else shown


def is_whole(text: str) -> bool:
    """Returns whether a string is free of half characters, which no encoding can hold."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def read_json(blocks: Iterable[str], name: str, column: Column) -> Records:
    """Returns one field of each object in JSON Lines. A null is an empty text."""
    lines = ((number, line) for number, line in numbered_lines(blocks, name) if line.strip())
    headings: dict[str, None] = {}  # as an ordered set

    def fields() -> Iterator[tuple[int, str, str]]:
        for number, line in lines:
            place = f"{name}, line {number}"
            record = _json_object(line, place)
            headings.update(dict.fromkeys(record))
            yield number, *_json_field(record, place, column)

    rest = fields()
    first = list(itertools.islice(rest, 1))
    heading = first[0][1] if first else column.name
    return Records(heading, ((n, text) for n, _, text in itertools.chain(first, rest)), headings)


def _json_object(line: str, place: str) -> dict[str, object]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UserError(
            f"{place}: this is no JSON object. JSON Lines has one whole object on each line."
        )
    return record


def _json_field(record: dict[str, object], place: str, column: Column) -> tuple[str, str]:
    """Returns the key and the text of the wanted field."""
    key = column.name
    if key not in record:
        keys = list(record)
        index = column.index_in(keys, place)
        if index is None:
            hint = did_you_mean(key, keys, "Set it to one.") if keys else ""
            has = f"The fields are {listed(keys)}. {hint}" if keys else "The object is empty."
            raise UserError(
                f"{place}: there is no field {key!r}, which {column.option} names. {has}"
            )
        key = keys[index]
    text = "" if record[key] is None else record[key]
    if not isinstance(text, str):
        raise UserError(
            f"{place}: the field {key!r} holds no text. Mend the line, or set {column.option}."
        )
    if not is_whole(text):
        raise UserError(f"{place}: the text holds half a Unicode character. Mend or remove it.")
    return key, text
