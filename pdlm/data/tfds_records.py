"""The examples in one shard of a TFDS data set, in TFRecord, ArrayRecord or Parquet."""

import os
import struct
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from pdlm.errors import UserError

Features: TypeAlias = Mapping[str, Any]  # an example's `Feature` messages, by name

_BATCH = 256  # records that are read at once
_TFRECORD_HEADER = struct.Struct("<8sI")  # a record's length, and the checksum of that length
_CHECKSUM_BYTES = 4


def read(path: Path, file_format: str, expected: int) -> Iterator[Features]:
    """Yields the features of each example in a shard that should have `expected` examples."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    if file_format not in _READERS:
        raise UserError(
            f"{path} is in the {file_format} format, and pdlm reads only {', '.join(_READERS)}. "
            "Build the data set again in one of those."
        )
    fix = "Build or copy the data set again."
    if not path.is_file():
        raise UserError(f"The shard {path} is missing. {fix}")
    count = 0
    try:
        for record in _READERS[file_format](path):
            yield tf_example_pb2.Example.FromString(record).features.feature
            count += 1
    except (OSError, ValueError, RuntimeError, DecodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"Cannot read {path}, example {count + 1}: {cause}. {fix}") from error
    if count != expected:
        if file_format == "parquet":
            fix = "TFDS can lose examples when it writes Parquet, so build it in another format."
        raise UserError(f"{path} has {count:,} examples, and should have {expected:,}. {fix}")


def _tfrecord(path: Path) -> Iterator[bytes]:
    """Yields each record of a TFRecord file, which puts a header before it and a checksum after."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size

        def take(count: int) -> bytes:
            if count > size - file.tell():
                raise ValueError("the file is cut short")
            return file.read(count)

        while file.tell() < size:
            length, checksum = _TFRECORD_HEADER.unpack(take(_TFRECORD_HEADER.size))
            _verify(length, checksum)
            record = take(int.from_bytes(length, "little"))
            _verify(record, int.from_bytes(take(_CHECKSUM_BYTES), "little"))
            yield record


def _verify(content: bytes, checksum: int) -> None:
    """Raises `ValueError` unless the checksum is TFRecord's: a CRC-32C, rotated and offset."""
    import google_crc32c

    crc = google_crc32c.value(content)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != checksum:
        raise ValueError("it is damaged, as its checksum is wrong")


def _array_record(path: Path) -> Iterator[bytes]:
    if sys.platform != "linux":
        raise UserError(
            f"{path} is in the array_record format, which pdlm reads on Linux only. Delete the "
            "data set's folder to build it again, or copy one in the tfrecord format."
        )
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path))
    try:
        count = reader.num_records()
        for start in range(0, count, _BATCH):
            yield from reader.read(start, min(start + _BATCH, count))
    finally:
        reader.close()


def _parquet(path: Path) -> Iterator[bytes]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(_BATCH):
            yield from batch.column(0).to_pylist()  # TFDS puts whole examples in one column.


_READERS = {"tfrecord": _tfrecord, "array_record": _array_record, "parquet": _parquet}
