"""The files of a run folder, and its lock. `docs/runs.md` describes the format."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

from pdlm import __version__
from pdlm.config import Config, by_dotted_name, from_dict, require_registered
from pdlm.data import Vocabulary
from pdlm.errors import UserError, os_errors
from pdlm.runs.checkpoints import Checkpoints, MetricsRow
from pdlm.runs.curves import Curves
from pdlm.runs.migrations import RUN_FORMAT
from pdlm.system import files

JsonObject = dict[str, files.Json]

STUDY_FILE, VECTORS_FILE = "study.json", "vectors.txt"
HELD_OUT = ("valid", "test")

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_OUR_FILES = ("vocabulary.json", "metrics.jsonl", "results.json", "checkpoints")


@dataclasses.dataclass(frozen=True)
class Record:
    """What `config.json` says."""

    config: Config
    corpus_checksum: str
    corpus: JsonObject  # the checksum, the sizes and a tagger's tags


class RunFolder:
    """One run on disk. Anyone may read it; only the holder of `lock` writes."""

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        if not os.fspath(workdir):
            raise UserError("--workdir is empty. Name a folder for the run.")
        self.path = files.local_path(workdir)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._curves = Curves(self.path / "tensorboard")

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that turns a failure to write into a `UserError`."""
        fix = "Free some space or choose another --workdir. Its checkpoints, if any, are whole."
        return os_errors(f"write to {self.path}", fix)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Refuses a second writer."""
        if self.path.is_file():
            raise UserError(f"--workdir={self.path} is a file. Name a folder for the run.")
        taken = (
            f"Another process is training in {self.path}. Wait for it, stop it, or choose "
            "another --workdir."
        )
        with self.writing():
            lock = files.exclusive(self.path / ".lock", taken)
        with lock:
            try:
                files.remove_partials(self.path)
                yield
            finally:
                with contextlib.suppress(OSError):  # On a full disk the first error said it all.
                    self._curves.close()

    def protect(self, *names: str) -> None:
        """Refuses to start a run where it would write over a user's file of one of these names."""
        for name in names:
            if (self.path / name).exists() and not self.find_record():
                raise UserError(
                    f"{self.path / name} is not from a pdlm run, and one may write over it. Move "
                    "it, or choose another --workdir."
                )

    def find_record(self) -> Record | None:
        """Returns the stored config, or `None` if no run has started here."""
        if not (self.path / "config.json").exists():
            if (self.path / STUDY_FILE).exists():
                raise UserError(
                    f"--workdir={self.path} holds a sweep or a search, not one run. Name a folder "
                    f"in {self.path / 'runs'}, or a new one."
                )
            if taken := [name for name in _OUR_FILES if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} holds {taken[0]} but no config.json, so it is no pdlm run. "
                    "Restore config.json, or choose another --workdir."
                )
            return None
        with reading(self.path / "config.json") as content:
            stored = RUN_FORMAT.upgraded(json.loads(content), self.path)
            require_registered(by_dotted_name(stored).items(), f"The run in {self.path}")
            try:
                return Record(from_dict(stored), stored["corpus"]["checksum"], stored["corpus"])
            except UserError as error:
                raise UserError(
                    f"In {self.path / 'config.json'}: {error} If a newer pdlm wrote it, upgrade."
                ) from error

    def record(self) -> Record:
        """Returns the stored config of a run that must exist."""
        if record := self.find_record():
            return record
        raise UserError(
            f"--workdir={self.path} holds no run. Give the folder that it was trained in."
        )

    def vocabulary(self) -> Vocabulary:
        """Returns the stored vocabulary."""
        with reading(self.path / "vocabulary.json") as content:
            return Vocabulary.from_json(content)

    def check_vocabulary(self, vocabulary: Vocabulary, rows: int) -> None:
        """Refuses a vocabulary that does not go with a checkpoint's table."""
        if len(vocabulary) != rows:
            raise UserError(
                f"{self.path / 'vocabulary.json'} is not this run's. Restore it from a copy."
            )

    def find_results(self, splits: Sequence[str] = HELD_OUT) -> JsonObject | None:
        """The results of a finished run. They can be computed again, so damage means `None`."""
        with contextlib.suppress(OSError, ValueError):
            results = json.loads((self.path / "results.json").read_bytes())
            if isinstance(results, dict) and set(splits) <= results.keys():
                return results
        return None

    def metrics(self) -> list[MetricsRow]:
        """Returns the rows of `metrics.jsonl`. There are none before the run has started."""
        if not (self.path / "metrics.jsonl").exists():
            return []
        with reading(self.path / "metrics.jsonl") as content:
            return [json.loads(line) for line in content.splitlines() if line.strip()]

    def start(self, config: Config, corpus: JsonObject, vocabulary: Vocabulary) -> None:
        """Records a new or continued run. Results of its shorter self no longer hold."""
        versions = {"pdlm": __version__, "python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
        record = {
            "format_version": RUN_FORMAT.version,
            **dataclasses.asdict(config),
            "corpus": corpus,
            "versions": versions,
        }
        with self.writing():
            files.remove(self.path / "results.json")
            files.write_json(self.path / "config.json", record)
            files.write_bytes(self.path / "vocabulary.json", vocabulary.to_json())

    def write_metrics(self, rows: Sequence[MetricsRow]) -> None:
        """Rewrites `metrics.jsonl` from the state's rows, and extends the curves."""
        with self.writing():
            files.write_bytes(
                self.path / "metrics.jsonl",
                "".join(files.to_json(row) + "\n" for row in rows).encode(),
            )
            self._curves.update(rows)

    def write_results(self, results: JsonObject) -> None:
        with self.writing():
            files.write_json(self.path / "results.json", results)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[bytes]:
    """Yields a stored file's content. What the block cannot parse is reported as damage."""
    fix = "Restore it from a copy, or choose another --workdir."
    with os_errors(f"read {path}", fix):
        content = path.read_bytes()
    try:
        yield content
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or is not pdlm's. {fix}") from error
