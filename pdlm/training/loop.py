"""The training loop: steps, validation and checkpoints, for any task."""

import copy
import itertools
import math
import signal
import time
from collections.abc import Iterator

import jax
import numpy as np
from tqdm import tqdm

from pdlm import registry
from pdlm.config import Config
from pdlm.errors import Diverged, UserError
from pdlm.losses import Family
from pdlm.runs import Checkpoint, MetricsRow, Progress, RunFolder
from pdlm.system import (
    Interrupted,
    Stopped,
    deferred_signals,
    number,
    parallel,
    progress_bar,
    release_freed_memory,
    say,
)
from pdlm.training.dispatch import Dispatch
from pdlm.training.kind import monitored
from pdlm.training.step import Trainer
from pdlm.training.task import InitialValues, Result

_BAR = "{desc} {percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
# Hosts must agree on when to save or stop, and asking them all takes a round trip.
_DISPATCHES_BETWEEN_POLLS = 4
_COUNTED_EPOCHS = 100  # for the progress bar; counting an epoch's steps can take a pass over it
_LOOK_AHEAD = 200  # dispatches, among which nearly every shape of batch turns up


def is_finished(config: Config, progress: Progress) -> bool:
    """Returns whether the run has reached `epochs` or `max_steps`, and validated there."""
    is_validated = bool(progress.rows) and progress.rows[-1]["step"] == progress.step
    is_at_max_steps = progress.step >= (config.max_steps or math.inf)
    return progress.epoch >= config.epochs or (is_validated and is_at_max_steps)


class Loop:
    """Takes a run from its start, or from a checkpoint, to its end."""

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        folder: RunFolder,
        resumed: Checkpoint | None,
        initial: InitialValues | None = None,
    ) -> None:
        self._config, self._folder = config, folder
        self._trainer, self._task = trainer, trainer.task
        state = trainer.initial_state(config.seed, config.loss.power, initial)
        self._state = parallel.replicate(resumed.fill(state) if resumed else state)
        self.progress = resumed.progress if resumed else Progress()
        self._saved = copy.deepcopy(self.progress) if resumed else None
        self._saved_at = time.monotonic()
        self._unread: list[tuple[range, jax.Array]] = []  # losses that the host has not seen
        self._signals: list[int] = []
        self._clock = 0.0
        self.validated: dict[int, Result] = {}  # this launch's results, by step

    @property
    def parameters(self) -> int:
        """Returns the number of parameters."""
        return sum(x.size for x in jax.tree.leaves(self._state.params))

    def run(self) -> None:
        """Trains, validates and saves, epoch by epoch, until the run is finished."""
        config, progress = self._config, self.progress
        self.compile_ahead()
        options = {
            "initial": progress.step,
            "bar_format": _BAR,
            "smoothing": 0,
            "disable": not parallel.is_primary(),
        }
        try:
            with (
                deferred_signals() as self._signals,
                progress_bar("", self._last_step(), **options) as bar,
            ):
                while not is_finished(config, progress) and not self._is_signalled():
                    self._run_epoch(bar)
        except UserError as error:
            if not self._signals:
                raise
            # A sweep would go on to its next run after the error, but not after the signal.
            raise Interrupted(self._signals[0], f"Error: {error}") from error
        if self._is_signalled():
            raise self._stopped()

    def _run_epoch(self, bar: tqdm) -> None:
        epoch = f"epoch {self.progress.epoch + 1}/{self._config.epochs}"
        bar.set_description_str(epoch, refresh=False)
        release_freed_memory()
        self.train_epoch(bar)
        release_freed_memory()
        self._validate()
        release_freed_memory()
        self._save()

    def _is_signalled(self) -> bool:
        """Returns whether any host has had a signal. All hosts must ask together."""
        return parallel.on_any_host([bool(self._signals)])[0]

    def _stopped(self) -> Stopped:
        return Stopped(
            f"Stopped at step {self.progress.step}, with nothing lost. Run the same command to "
            "continue.",
            self._signals[0] if self._signals else signal.SIGTERM,  # Another host may have had it.
        )

    def _last_step(self) -> int:
        """Returns the step at which the run will end. For very many epochs, it is an estimate."""
        config, progress = self._config, self.progress
        counted = range(progress.epoch, config.epochs)[:_COUNTED_EPOCHS]
        step, steps = progress.step - progress.cursor, 0
        for epoch in counted:
            steps = self._task.steps(config.seed, epoch)
            step += steps
            if config.max_steps and step >= config.max_steps:
                return config.max_steps
        step += steps * (config.epochs - counted.stop)
        return min(step, config.max_steps or step)

    def _dispatches(self) -> Iterator[Dispatch]:
        """Returns the dispatches that are left of this epoch."""
        config, progress = self._config, self.progress
        batches = self._task.batches(config.seed, progress.epoch, progress.cursor)
        steps_left = config.max_steps and config.max_steps - progress.step
        return self._trainer.dispatches(self._state, itertools.islice(batches, steps_left))

    def compile_ahead(self) -> None:
        """Compiles for all shapes of batch at once. On a CPU, each alone fills the cores."""
        if jax.default_backend() != "cpu":
            ahead = itertools.islice(self._dispatches(), _LOOK_AHEAD)
            self._trainer.advance.compile(self._state, ahead)

    def train_epoch(self, bar: tqdm) -> None:
        """Takes the steps that are left of this epoch."""
        progress, self._bar = self.progress, bar
        self._lap()
        for index, dispatch in enumerate(self._dispatches()):
            if jax.process_count() == 1 or index % _DISPATCHES_BETWEEN_POLLS == 0:
                self._save_if_due()
            self._state, losses = self._trainer.advance(self._state, dispatch)
            self._unread.append((range(progress.step, progress.step + dispatch.steps), losses))
            progress.step += dispatch.steps
            progress.cursor += dispatch.steps
            # One dispatch stays in flight, so that the devices never wait for the host.
            self._read_losses(leave=1)
        self._read_losses()

    def _lap(self) -> float:
        """Returns the seconds since the last call, less those of compilation."""
        now = time.perf_counter() - self._trainer.advance.compile_seconds
        before, self._clock = self._clock, now
        return now - before

    def _read_losses(self, leave: int = 0) -> None:
        """Waits for all dispatches but the last `leave`, and adds up their losses."""
        progress = self.progress
        while len(self._unread) > leave:
            steps, losses = self._unread.pop(0)
            for step, (total, count) in zip(steps, np.asarray(losses).tolist(), strict=False):
                if not math.isfinite(total):
                    kind = "NaN" if math.isnan(total) else "infinite"
                    raise self._diverged(f"The loss turned {kind} at step {step + 1}")
                progress.loss += total
                progress.tokens += count
            progress.seconds += self._lap()
            speed = progress.tokens / progress.seconds
            mean = progress.loss / max(progress.tokens, 1)
            self._bar.set_postfix_str(f"loss {mean:.3f}, {speed:,.0f} tokens/s", refresh=False)
            self._bar.update(len(steps))

    def _save_if_due(self) -> None:
        """Saves a checkpoint when it is time to. After a signal, it saves one and stops."""
        progress = self.progress
        due = time.monotonic() - self._saved_at >= 60 * self._config.checkpoint_minutes
        due, stop = parallel.on_any_host([due, bool(self._signals)])
        if (due or stop) and progress.step > (self._saved.step if self._saved else 0):
            self._read_losses()
            self._save()
            self._lap()
        if stop:
            raise self._stopped()

    def _validate(self) -> None:
        """Adds a row of metrics, and ends the epoch if all its steps are taken."""
        progress, trainer = self.progress, self._trainer
        evaluation = self._task.evaluate(trainer.weights(self._state), "valid")
        score = monitored(self._config, evaluation.result) if evaluation else math.nan
        if evaluation and not math.isfinite(score):
            raise self._diverged(f"The validation loss is NaN or infinite at step {progress.step}")
        row = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "train_loss": progress.loss / max(progress.tokens, 1),
            "tokens_per_second": progress.tokens / progress.seconds,
            "averaging": trainer.is_averaging(self._state),
        }
        progress.rows.append(row)
        if evaluation:
            row |= {f"valid_{name}": value for name, value in evaluation.metrics.items()}
            self.validated[progress.step] = evaluation.result
            if progress.best_score is None or score < progress.best_score:
                progress.best_score, progress.best_step = score, progress.step
        if parallel.is_primary():
            say(_describe(row))

        # Where `max_steps` cuts an epoch short, leave all as a longer run would need it.
        if progress.cursor == self._task.steps(self._config.seed, progress.epoch):
            progress.epoch += 1
            progress.cursor, progress.loss, progress.tokens, progress.seconds = 0, 0.0, 0.0, 0.0
            self._state = trainer.end_epoch(self._state, progress.epoch, score)

    def _save(self) -> None:
        progress, state = self.progress, self._state
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(state.params)):
            raise self._diverged(f"The parameters turned NaN or infinite at step {progress.step}")

        def write() -> None:
            with self._folder.writing():
                self._folder.checkpoints.save(state, progress, self._saved)
            self._folder.write_metrics(progress.rows)

        parallel.on_primary(write)
        self._saved, self._saved_at = copy.deepcopy(progress), time.monotonic()

    def _diverged(self, what: str) -> Diverged:
        """Returns the error for a NaN or an infinity, with the fixes that suit the config."""
        kept = "No checkpoint had been saved."
        if self._saved:
            kept = (
                f"The checkpoint of step {self._saved.step} is whole, so retry in a new --workdir."
            )
        optimizer, loss = self._config.optimizer, self._config.loss
        fixes = [f"Lower optimizer.learning_rate={optimizer.learning_rate:g}"]
        if optimizer.clip_norm is None:
            fixes.append("set optimizer.clip_norm")
        family = Family.named(loss.divergence)
        if family.has_power and family.is_kl_at_one and loss.power != 1:
            fixes.append(f"move loss.power={loss.power:g} towards 1")
        if origin := registry.origin(family):
            fixes.append(f"test {family.name}, from {origin.file}, with pdlm.testing.check_family")
        return Diverged(f"{what}, so training stopped. {', or '.join(fixes)}. {kept}")


def _describe(row: MetricsRow) -> str:
    """Returns the line that is printed after a validation."""
    line = (
        f"epoch {row['epoch']}, step {row['step']}: train loss {number(row['train_loss'], 3)}, "
        f"{row['tokens_per_second']:,.0f} tokens/s"
    )
    figures = [
        f"{name.removeprefix('valid_').replace('_', ' ')} {number(value, 2)}"
        for name, value in row.items()
        if name.startswith("valid_") and isinstance(value, float) and "counterpart" not in name
    ]
    if not figures:
        return line
    averaged = " (averaged)" if row["averaging"] else ""
    return f"{line}; valid {', '.join(figures)}{averaged}"
