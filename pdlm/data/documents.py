"""Opens a file or standard input in any format. Every command reads its text through here."""

import contextlib
import dataclasses
import itertools
import os
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from pdlm.config import WORDS, DataConfig, check_encoding
from pdlm.data import csv_records, decoding, formats, parquet_records, records, shards
from pdlm.data.formats import FORMATS
from pdlm.data.record_counts import prompt_column
from pdlm.data.records import Column, Record
from pdlm.errors import UserError, did_you_mean, os_errors
from pdlm.system import say

_GIT_LFS_POINTER = b"version https://git-lfs"


class ReadOptions(NamedTuple):
    """How to read a file, as the user stated it."""

    encoding: str
    format: str  # one of `FORMATS`, or "auto"
    text_field: str
    prefix: str  # "data." for fields and "--" for flags, so that messages name the right one
    # Whether text that only resembles another format is read as that, whatever the file's name.
    follows_resemblance: bool = False
    prompt_field: str | None = None
    keeps_spaces: bool = False  # whether white space matters, as it does to sub-words
    # Whether text that looks like another format, or not like words, is refused under "auto".
    checks_text: bool = True
    split_rows: csv_records.SplitRows = csv_records.split_rows

    @classmethod
    def of_corpus(cls, data: DataConfig) -> "ReadOptions":
        """Returns the options for the files of `data.source`."""
        return cls(
            data.encoding,
            data.format,
            data.text_field,
            "data.",
            prompt_field=data.prompt_field,
            keeps_spaces=data.tokenizer != WORDS,
        )

    @classmethod
    def of_input(
        cls,
        data: DataConfig,
        encoding: str | None,
        format: str | None,
        text_field: str | None,
        prompt_field: str | None = None,
    ) -> "ReadOptions":
        """Returns the options for a trained model's input. The run's `data` names the columns."""
        # Not the run's: in cp1252, say, a file or a terminal in UTF-8 would be misread unnoticed.
        encoding = "utf-8" if encoding is None else encoding
        check_encoding(encoding, "--encoding")
        format = "jsonl" if format == "json" else format
        if format not in (None, "auto", *FORMATS):
            raise UserError(f"format={format!r} is not known. {did_you_mean(str(format), FORMATS)}")
        text_field = data.text_field if text_field is None else text_field
        prompt_field = data.prompt_field if prompt_field is None else prompt_field
        return cls(
            encoding,
            format or "auto",
            text_field,
            "--",
            prompt_field=prompt_field or None,
            keeps_spaces=data.tokenizer != WORDS,
        )

    def option(self, name: str) -> str:
        """Returns the field or flag that sets an option, such as "encoding"."""
        return f"{self.prefix}{name}"

    def columns(self) -> list[Column]:
        """Returns the column of the text, and then that of the prompts if there is one."""
        text = Column(self.text_field, self.option("text_field"))
        if self.prompt_field is None:
            return [text]
        if text.fits(self.prompt_field):
            raise UserError(
                f"{self.option('prompt_field')} and {text.option} both name {text.name!r}. Give "
                "the prompt and the text a field each."
            )
        way_out = " (an empty one reads no prompt)" if self.prefix == "--" else ""
        return [text, Column(self.prompt_field, self.option("prompt_field") + way_out)]


@dataclasses.dataclass(frozen=True)
class Document:
    """An open file. It has either `blocks` or `rows`, which can be read once."""

    name: str  # for messages
    format: str
    encoding: str | None = None  # Parquet has none to choose.
    heading: str | None = None  # of the column that holds the text
    headings: Collection[str] = ()  # of all columns; JSON Lines adds to them as it is read
    # If it is refused unless it looks like words: the field or flag that overrules that.
    overruled_by: str | None = None
    notes: tuple[str, ...] = ()  # what the user should know of how it is read
    blocks: Iterator[str] = dataclasses.field(default_factory=lambda: iter(()))
    rows: Iterator[Record] | None = None
    prompts: Iterator[Record] | None = None  # one for each of `rows`, if they were asked for

    @property
    def row_name(self) -> str:
        """What messages call the number of one of `rows`."""
        return "row" if self.format == "parquet" else "line"

    def describe(self) -> str:
        """Returns the format, the encoding and the column, as in "CSV, utf-8, column 'text'"."""
        column = None if self.heading is None else f"column {self.heading!r}"
        return ", ".join(filter(None, [FORMATS[self.format], self.encoding, column]))


def stated_format(path: Path | None, options: ReadOptions) -> str | None:
    """Returns the format that the options or the file's name give. `None` leaves it to the text."""
    if options.format in FORMATS:
        return options.format
    return formats.named_format(path) if path else None


def open_inputs(text: str | os.PathLike[str], options: ReadOptions) -> Iterator[Document]:
    """Opens each file of a trained model's input: a path, a pattern, or "-" for standard input.

    The first is opened at once, so that a wrong path is refused before any work.
    """
    paths: list[Path] | list[None] = [None] if text == "-" else shards.matching(text)
    documents = (_with_notes_said(open_document(path, options), options) for path in paths)
    return itertools.chain([next(documents)], documents)


def _with_notes_said(document: Document, options: ReadOptions) -> Document:
    for note in document.notes:
        say(note)
    prompt = prompt_column(heading for heading in document.headings if heading != document.heading)
    if prompt and options.keeps_spaces and options.prompt_field is None:
        say(
            f"Note: the records of {document.name} are read without their {prompt!r}. "
            f"{options.option('prompt_field')}={prompt} puts it before each text."
        )
    return document


def open_document(path: Path | None, options: ReadOptions) -> Document:
    """Opens a file, or standard input for `None`."""
    document = _open(path, options)
    if options.checks_text and options.format == "auto":
        overruled_by = f"{options.option('format')}={document.format}"
        return dataclasses.replace(document, overruled_by=overruled_by)
    return document


def _open(path: Path | None, options: ReadOptions) -> Document:
    name = "standard input" if path is None else str(path)
    columns = options.columns()
    format = stated_format(path, options)
    if format == "parquet" and path and _is_plain_parquet(path):
        return _open_parquet(decoding.opened(path), name, columns)

    unpacked = _unpacked(path, name)
    head = next(unpacked, b"")
    unpacked = itertools.chain([head], unpacked)
    if head.startswith(_GIT_LFS_POINTER):
        raise UserError(f"{name} is only a Git LFS pointer to its text. Run `git lfs pull`.")
    is_parquet = head.startswith(parquet_records.MAGIC) and b"\0" in head
    if format == "parquet" or (is_parquet and options.format == "auto"):
        return _open_parquet(_spooled(unpacked, name), name, columns)

    encoding = decoding.encoding_of(head, options.encoding)
    decoded = decoding.decode_blocks(unpacked, name, encoding, options.option("encoding"))
    blocks = decoding.drop_marks(decoded)
    start = next(blocks)
    blocks = itertools.chain([start], blocks)

    notes = []
    format_option = options.option("format")
    if format in (None, "text") and options.format == "auto":
        format = _format_by_content(start, name, format, options)
        if format != "text":
            notes.append(
                f"Note: {name} is read as {FORMATS[format]}. {format_option}=text overrules that."
            )
            name += f" (taken for {FORMATS[format]}; {format_option}=text reads it as plain text)"
    assert format is not None
    document = Document(name, format, encoding, notes=tuple(notes))
    if format in ("text", "conllu"):
        return dataclasses.replace(document, blocks=blocks)
    found, *of_prompts = (
        records.read_json(own, name, column)
        if format == "jsonl"
        else csv_records.read(
            own, name, column, format_option, options.keeps_spaces, options.split_rows
        )
        for column, own in zip(columns, itertools.tee(blocks, len(columns)), strict=True)
    )
    return dataclasses.replace(
        document,
        heading=found.heading,
        headings=found.headings,
        rows=found.rows,
        prompts=of_prompts[0].rows if of_prompts else None,
        notes=(*notes, *found.notes),
    )


def _format_by_content(start: str, name: str, named: str | None, options: ReadOptions) -> str:
    """Returns the format of a file whose name states none, or states plain text."""
    likely = formats.likely_format(start, options.text_field)
    is_evident = named is None and formats.evident_format(start, options.text_field) == likely
    if likely == "text" or is_evident or options.follows_resemblance:
        return likely
    if not options.checks_text:
        return "text"
    option = options.option("format")
    raise UserError(
        f"{name} looks like {FORMATS[likely]}, but is not named so. Set {option}={likely}, or "
        f"{option}=text to read it as plain text."
    )


def _unpacked(path: Path | None, name: str) -> Iterator[bytes]:
    if path is None:
        yield from decoding.unpacked(sys.stdin.buffer, name)
        return
    with decoding.opened(path) as stream:
        yield from decoding.unpacked(stream, name)


def _is_plain_parquet(path: Path) -> bool:
    """Returns whether Arrow can seek in the file as it is."""
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` can raise)
        return False
    with decoding.opened(path) as file:
        return file.read(len(parquet_records.MAGIC)) == parquet_records.MAGIC


def _spooled(blocks: Iterator[bytes], name: str) -> IO[bytes]:
    """Copies a stream to a temporary file, because Parquet's index is at its end."""
    with os_errors(f"make a temporary copy of {name}", "Free some space, or set TMPDIR."):
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(blocks)
            file.flush()
            stack.pop_all()
        return file


def _open_parquet(file: IO[bytes], name: str, columns: list[Column]) -> Document:
    """Returns the document of an open file, which is closed when the rows end or are dropped."""

    def texts_then_rows() -> Iterator[Any]:
        with file:
            found = [
                parquet_records.read(file, name, column, is_only_column=len(columns) == 1)
                for column in columns
            ]
            yield found
            yield from found[0].rows

    rows = texts_then_rows()
    texts, *of_prompts = next(rows)
    return Document(
        name,
        "parquet",
        heading=texts.heading,
        headings=texts.headings,
        rows=rows,
        prompts=of_prompts[0].rows if of_prompts else None,
    )
