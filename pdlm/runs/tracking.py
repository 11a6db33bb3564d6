"""Sending a run's metrics to Weights & Biases, which the extra `wandb` installs."""

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from pdlm.errors import UserError
from pdlm.runs.checkpoints import MetricsRow
from pdlm.runs.curves import scalars
from pdlm.runs.folder import JsonObject, RunFolder, reading
from pdlm.system import files, library, parallel, say

if TYPE_CHECKING:
    import wandb


@contextlib.contextmanager
def wandb_logger(
    project: str, workdir: str | os.PathLike[str]
) -> Iterator[Callable[[MetricsRow], None]]:
    """Yields an `on_metrics` callback that sends a run's metrics to Weights & Biases.

    All launches of a run continue one W&B run, and each sends the rows that it still lacks.
    A failure to send is a warning, and training goes on.

    ```python
    with pdlm.wandb_logger("my-project", "runs/quick") as log:
        pdlm.train("quick", "runs/quick", on_metrics=log)
    ```

    Args:
        project: The W&B project. `WANDB_MODE`, `WANDB_ENTITY` and the other variables apply too.
        workdir: The folder of the run that the block trains.

    Raises:
        UserError: If the extra `wandb` is missing, or nobody is logged in.
    """
    sender = _Sender(project, RunFolder(workdir))
    parallel.on_primary(sender.prepare)
    has_failed = True
    try:
        yield lambda row: sender.send()
        if parallel.is_primary():
            sender.send(with_results=True)
        has_failed = False
    finally:
        sender.close(has_failed)


@dataclasses.dataclass
class _Sent:
    """What a folder remembers of its run in one project."""

    id: str
    step: int = 0  # of the last row that was sent


class _Sender:
    """One launch's connection. It opens at the first row, when the folder has the whole config."""

    def __init__(self, project: str, folder: RunFolder) -> None:
        self._project, self._folder = project, folder
        self._file = folder.path / "wandb" / "pdlm.json"
        self._run: wandb.Run | None = None
        self._is_off = False

    def prepare(self) -> None:
        """Refuses what is sure to fail, before any time goes into training."""
        client = _client()
        if not isinstance(self._project, str) or not self._project.strip():
            raise UserError(f"--wandb={self._project} is not valid: name a W&B project.")
        self._read_sent()
        try:
            client.Settings(project=self._project)
            mode = client.setup().settings.mode
            self._is_off = mode == "disabled"  # Rows must not count as sent then.
            # A caller with a W&B run of its own has logged in, and `login` would refuse.
            needs_key = mode in ("online", "shared") and client.run is None
            has_access = not needs_key or client.login(prompt=False, verify=False)
        except (client.Error, ValueError) as error:
            raise UserError(f"Weights & Biases refuses --wandb={self._project}: {error}") from error
        if not has_access:
            raise UserError(
                f"--wandb={self._project} needs an account. Run `wandb login`, set WANDB_API_KEY, "
                "or set WANDB_MODE=offline to upload later."
            )

    def send(self, with_results: bool = False) -> None:
        """Sends the rows of `metrics.jsonl` that are new, and with `with_results` any results."""
        if self._is_off:
            return
        with self._as_warning():
            known = self._read_sent()
            sent = known.setdefault(self._project, _Sent(uuid.uuid4().hex))
            rows = [row for row in self._folder.metrics() if row["step"] > sent.step]
            results = self._folder.find_results([]) if with_results else None
            if not rows and not results:
                return
            if self._run is None:
                self._write_sent(known)  # The id is stored before W&B hears of it.
                self._run = self._open(sent.id)
            for row in rows:
                figures = {"epoch": row["epoch"], **dict(scalars(row))}
                self._run.log(figures, step=row["step"], commit=True)
                sent.step = row["step"]
            self._run.summary.update(_summary(results or {}))
            self._write_sent(known)

    def close(self, has_failed: bool) -> None:
        if self._run is not None:
            with self._as_warning():
                self._run.finish(exit_code=int(has_failed))

    def _open(self, run_id: str) -> "wandb.Run":
        client = _client()
        return client.init(
            project=self._project,
            id=run_id,
            resume="allow",
            reinit="create_new",  # A caller's own W&B run stays as it is.
            name=os.environ.get("WANDB_NAME") or self._folder.path.resolve().name,
            dir=self._folder.path,
            config=dataclasses.asdict(self._folder.record().config),
            allow_val_change=True,  # `epochs` may have grown.
            settings=client.Settings(console="off"),  # It would wrap the standard streams.
        )

    def _read_sent(self) -> dict[str, _Sent]:
        if not self._file.exists():
            return {}
        with reading(self._file) as content:
            return {project: _Sent(**sent) for project, sent in json.loads(content).items()}

    def _write_sent(self, known: dict[str, _Sent]) -> None:
        with self._folder.writing():
            files.write_json(self._file, {name: vars(sent) for name, sent in known.items()})

    @contextlib.contextmanager
    def _as_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # No trouble with a chart is worth a run.
            self._is_off = True
            say(
                f"Warning: this launch sends no more to Weights & Biases: {error}\nThe run folder "
                "has all metrics. The same command sends those that are left."
            )


def _client() -> ModuleType:
    return library("wandb", needed_by="--wandb", extra="wandb")


def _summary(results: JsonObject) -> dict[str, float]:
    """Returns the numbers of `results.json`, under names such as `results/test/perplexity`."""
    return {
        f"results/{split}/{name}": value
        for split, result in results.items()
        for name, value in result.items()
        if isinstance(value, int | float)
    }
