"""TensorBoard curves of a run's metrics, written without TensorFlow."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pdlm.system import files

Row = Mapping[str, Any]


class Curves:
    """One event file a launch. It replaces the last launch's, so no point stands twice."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._written = 0

    def update(self, rows: Sequence[Row]) -> None:
        """Adds the rows that are new."""
        if self._writer is None:
            self._folder.mkdir(exist_ok=True)
            for old in self._folder.glob("events.out.tfevents.*.pdlm"):
                files.remove(old)
            path = self._folder / f"events.out.tfevents.{time.time():.0f}.pdlm"
            self._writer = RecordWriter(path.open("wb"))
            self._write(file_version="brain.Event:2")
        for row in rows[self._written :]:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(row)]
            self._write(step=row["step"], summary=Summary(value=values))
        self._written = len(rows)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _scalars(row: Row) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if name == "valid_buckets":
            for index, bucket in enumerate(value):
                if bucket["tokens"]:
                    yield f"buckets/{index}", bucket["cross_entropy"]
                    yield f"calibrated_buckets/{index}", bucket["calibrated_cross_entropy"]
        elif isinstance(value, float):
            yield (
                (
                    f"valid/{name[6:]}"
                    if name.startswith("valid_")
                    else f"train/{name.removeprefix('train_')}"
                ),
                value,
            )
