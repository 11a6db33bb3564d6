"""Reads one column of a Parquet file, a batch of rows at a time."""

import contextlib
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from pdlm import limits
from pdlm.data.decoding import BLOCK_BYTES
from pdlm.data.records import Column, Record, Records, listed
from pdlm.errors import UserError

MAGIC = b"PAR1"
_MOST_ROWS = 2048  # in a batch


def read(file: IO[bytes], name: str, column: Column, is_only_column: bool) -> Records:
    """Returns one column of a seekable file. A missing value is an empty text.

    Args:
        file: The open file.
        name: What messages call it.
        column: The wanted column.
        is_only_column: Whether no other is read. A file's one column of text then needs no name.
    """
    with _damage_reported(name):
        table = pq.ParquetFile(
            file, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        schema = table.schema_arrow
    heading = _heading(schema, name, column, is_only_column)
    return Records(heading, _texts(table, heading, name), schema.names)


def _heading(schema: pa.Schema, name: str, column: Column, is_only_column: bool) -> str:
    with_text = [field.name for field in schema if _holds_text(field.type)]
    index = column.index_in(schema.names, name)
    if index is not None and schema.names[index] in with_text:
        return schema.names[index]
    has_lists = any(pa.types.is_nested(field.type) for field in schema)
    needs_no_name = is_only_column and len(with_text) == 1 and not has_lists
    if index is None and column.name == "text" and needs_no_name:
        return with_text[0]  # Nothing else could be the text.
    if not with_text:
        raise UserError(f"{name} has no column of text, only {listed(schema.names)}. Add one.")
    if len(with_text) == 1 and not is_only_column:
        raise UserError(
            f"{name} has no column {column.name!r} of text, which {column.option} names. A prompt "
            f"and its text need one each, and only {with_text[0]!r} holds text. Add the other, or "
            "save its values as strings."
        )
    raise UserError(
        f"{name} has no column {column.name!r} of text. Set {column.option} to one of those that "
        f"it has: {listed(with_text)}."
    )


def _holds_text(type_: pa.DataType) -> bool:
    if pa.types.is_dictionary(type_):
        type_ = type_.value_type
    return type_ in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
    )


def _texts(table: pq.ParquetFile, heading: str, name: str) -> Iterator[Record]:
    row = 1
    # Group by group, so that damage is reported at the rows that hold it.
    for group in range(table.num_row_groups):
        metadata = table.metadata.row_group(group)
        rows = BLOCK_BYTES * metadata.num_rows // max(metadata.total_byte_size, 1)
        batches = table.iter_batches(
            min(max(rows, 1), _MOST_ROWS), [group], [heading], use_threads=False
        )
        while True:
            with _damage_reported(f"{name}, from row {row:,},"):
                batch = next(batches, None)
                if batch is None:
                    break
                texts = batch.column(0).cast(pa.large_string()).fill_null("").to_pylist()
            longest = max(texts, key=len, default="")
            if len(longest) > limits.LINE_CHARACTERS:
                raise UserError(
                    f"{name}, row {row + texts.index(longest):,}: the text is longer than "
                    f"{limits.LINE_CHARACTERS:,} characters. Split it over several rows."
                )
            yield from enumerate(texts, row)
            row += len(texts)


@contextlib.contextmanager
def _damage_reported(place: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{place} is damaged, cut short or no Parquet file ({cause}). Fetch it again."
        ) from error
