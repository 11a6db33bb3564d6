"""Counts the records of a corpus, and what is left unread of them."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pdlm.config import DataConfig
from pdlm.data.records import Column, listed
from pdlm.system import files

# Part of the key: raise it when the same files would be counted differently.
_VERSION = 1


class Table(NamedTuple):
    """The texts of some records, and the names of all their columns."""

    texts: Iterable[str]
    heading: str  # of the texts' column
    headings: Collection[str]  # They are complete once the texts have been read.


class Counts(NamedTuple):
    """What the records of one split hold."""

    records: int
    blank: int  # records without text
    unread: list[str]  # columns

    def summary(self) -> str:
        """Returns the number of records, and the columns that nothing reads."""
        unread = f"; not read: {listed(self.unread)}" if self.unread else ""
        return f"{self.records:,} records{unread}"

    def notes(self, name: str, data: DataConfig, keeps_blanks: bool) -> Iterator[str]:
        """Yields a note on blank records, and one on prompts that are not read."""
        if self.blank:
            fate = "are read as blank lines" if keeps_blanks else "are skipped"
            yield (
                f"Note: {self.blank:,} of the {self.records:,} records of {name} have no text, "
                f"and {fate}."
            )
        prompt = prompt_column(self.unread)
        if prompt and data.prompt_field is None:
            yield (
                f"Note: the {self.records:,} records of {name} are read without their {prompt!r}. "
                f"With sub-words, data.prompt_field={prompt} puts it before each text."
            )


def prompt_column(headings: Iterable[str]) -> str | None:
    """Returns the column whose name says that it holds prompts, if there is one."""
    return next(filter(Column("prompt", "").fits, headings), None)


def counted(
    tables: Callable[[], Iterable[Table]], paths: Sequence[Path], kind: str, data: DataConfig
) -> Counts:
    """Returns the counts of a split. They are cached, so that only a first run reads it all.

    Args:
        tables: Reads the records.
        paths: The files that hold them.
        kind: What else decides the records, such as the files' format.
        data: The options with which they are read.
    """
    options = [data.encoding, data.text_field, data.prompt_field, data.read_as]
    described = json.dumps([_VERSION, kind, options, *map(files.sha256, paths)])
    key = hashlib.sha256(described.encode()).hexdigest()[:32]
    stored = files.cache_folder() / "encoded" / f"{key}-records.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Counts(**json.loads(stored.read_bytes()))
    counts = _count(tables(), data.prompt_field)
    with contextlib.suppress(OSError):  # A cache that was prepared elsewhere may be read-only.
        files.write_json(stored, counts._asdict())
    return counts


def _count(tables: Iterable[Table], prompt_field: str | None) -> Counts:
    records = 0
    blank = 0
    unread: dict[str, None] = {}  # as an ordered set
    for table in tables:
        for text in table.texts:
            records += 1
            blank += not text.strip()
        read = [Column(name, "") for name in (table.heading, prompt_field) if name]
        for heading in table.headings:
            if not any(column.fits(heading) for column in read):
                unread[heading] = None
    return Counts(records, blank, list(unread))
