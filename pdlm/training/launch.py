"""Opening a run folder for training, for any task: the lock, resuming, and the loop."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from pdlm.config import Config, checked, load_config, settings
from pdlm.data import Corpus, sources
from pdlm.errors import UserError
from pdlm.objective import describe_objective
from pdlm.runs import FirstLaunch, Record, RunFolder
from pdlm.system import parallel
from pdlm.training import hosts, notes, pretrained, refusals, resuming, source_models
from pdlm.training.kind import Kind
from pdlm.training.ledger import Ledger, OnMetrics, is_finished
from pdlm.training.loop import Alone, Loop
from pdlm.training.step import State, Trainer
from pdlm.training.task import Evaluation
from pdlm.training.trainers import trainer_for


class Launch:
    """A locked folder, and a config that may start or continue its run."""

    def __init__(self, config: Config, corpus: Corpus, folder: RunFolder) -> None:
        self.corpus, self.folder = corpus, folder
        self.label = ""  # starts the lines that are about this run alone
        # A run that has left nothing but its config may start again with other settings.
        record = folder.record() if folder.holds_work() else None
        self.config = resuming.settle(config, record.config if record else None, corpus)
        self._resumed = folder.checkpoints.latest()
        self._first_launch = self._continued(record) if record else _first_launch(config)
        if record:
            resuming.check_continues(self.config, corpus.checksum, record, folder.path)
        # Hosts may have settled `dtype` differently, or have read different checkpoints.
        step = self._resumed.progress.step if self._resumed else 0
        hosts.require_same_run(self.config, corpus.checksum, step)
        has_more_epochs = record is not None and self.config.epochs > record.config.epochs
        if has_more_epochs and Kind.of(config).task and not folder.is_in_study:
            refusals.check_within_schedule(self.config)
        if self._resumed:
            # A raised limit is recorded even if another one ends the run: a sweep waits for that.
            is_raised = record and resuming.raises_a_limit(self.config, record.config)
            is_over = is_finished(self.config, self._resumed.progress)
            self.has_no_steps_left = is_over and not is_raised
        else:
            self.has_no_steps_left = bool(record and folder.find_results([]))
            if record and self.has_no_steps_left:
                _refuse_to_extend(self.config, record.config, folder)
        if self.has_no_steps_left and parallel.is_primary():
            rows = self._resumed.progress.rows if self._resumed else []
            folder.restore_missing(corpus.vocabulary, rows)

    def _continued(self, record: Record) -> FirstLaunch:
        """Returns what a stored run began with, and refuses other models than those."""
        checksums = dict(record.first_launch.sources)
        if self._resumed and "teacher_checksum" in self._resumed.arrays:
            checksums[source_models.TEACHER] = str(self._resumed.arrays["teacher_checksum"])
        holder = f"the run in {self.folder.path}"
        source_models.check_sources(self.config, record.config, checksums, holder)
        return dataclasses.replace(record.first_launch, sources=checksums)

    def begin(self) -> None:
        """Records the launch in the folder."""
        folder = self.folder
        progress = self._resumed.progress if self._resumed else None
        starts_over = not progress and Kind.of(self.config).task and folder.holds_work()

        def write() -> None:
            folder.start(
                self.config, self.corpus.summary(), self.corpus.vocabulary, self._first_launch
            )
            with folder.writing():
                self.corpus.attach_to(folder.path)
                folder.checkpoints.set_aside_after(progress.step if progress else 0)
            folder.write_metrics(progress.rows if progress else [])

        notes.tell(self.corpus.describe())
        parallel.on_any_host([False])  # Every process has read the folder before one changes it.
        parallel.on_primary(write)
        if progress:
            notes.tell(f"{self.label}Resuming from step {progress.step}.")
        elif starts_over:
            notes.tell(f"Note: {folder.path} has no checkpoint left, so the run starts again.")

    def ledger(self, trainer: Trainer, on_metrics: OnMetrics | None = None) -> Ledger:
        """Returns the host's side of the run, from where it stands."""
        progress = self._resumed.progress if self._resumed else None
        return Ledger(self.config, trainer, self.folder, progress, on_metrics, self.label)

    def start(self, ledger: Ledger) -> State:
        """Records the launch, and returns the state to go on from. Call it once."""
        config = self.config
        resumed = self._resumed
        initial = None if resumed else Kind.of(config).initial_values(config, self.corpus)
        state = ledger.trainer.initial_state(config.seed, config.loss.power, initial)
        del initial
        if resumed:
            _require_same_teacher(config, resumed.arrays.get("teacher_checksum"), state)
            state = resumed.fill(state.as_stored())._replace(teacher=state.teacher)
        self.begin()  # Only now, so that a refusal leaves the folder as it was.
        self._resumed = None  # It is as large as the model.
        parameters = sum(x.size for x in jax.tree.leaves(state.params))
        notes.tell(
            f"{parameters:,} parameters; products in {config.dtype}; objective: "
            f"{describe_objective(config.loss)}"
            + (f", from the teacher {config.distill.teacher}" if config.distill.teacher else "")
        )
        for note in notes.before_training(config, self.corpus):
            notes.tell(note)
        if (drawn := state.noise.distinct_samples) and drawn < config.loss.samples:
            notes.tell(
                f"Note: loss.samples={config.loss.samples} is more than the {drawn:,} words that "
                "can be drawn, so each step takes them all."
            )
        state = parallel.replicate(state)
        if config.init_from is not None and not resumed:
            ledger.measure_start(state)
        return state

    def train(self, on_metrics: OnMetrics | None = None) -> dict[int, Evaluation]:
        """Takes the steps that are left. Returns this launch's validations, by step."""
        trainer = trainer_for(self.config, self.corpus)
        ledger = self.ledger(trainer, on_metrics)
        states = Alone(trainer, self.start(ledger))
        if ledger.last_step <= (trainer.sampled_steps or 0):
            notes.tell(
                f"Note: loss.exact_finish begins after step {trainer.sampled_steps:,}, and this "
                f"run ends at step {ledger.last_step:,}. The share is of the steps of whole "
                "epochs, whatever max_steps is."
            )
        Loop([ledger], states).run()
        return ledger.validated


def _first_launch(config: Config) -> FirstLaunch:
    left_open = [x.name for x in settings(config) if x.facts.is_set_at_launch and x.value is None]
    return FirstLaunch(sources=source_models.source_checksums(config), decided=left_open)


def _require_same_teacher(config: Config, stored: object, fresh: State) -> None:
    """Refuses a teacher that has changed on the hub, where it is not checked before it is read."""
    if stored != fresh.teacher_checksum:
        raise UserError(
            f"The weights of distill.teacher={config.distill.teacher} have changed since this run "
            "began. Restore them, or choose a new --workdir."
        )


def _refuse_to_extend(config: Config, stored: Config, folder: RunFolder) -> None:
    """Refuses more steps for a finished run whose checkpoints are gone."""
    takes_steps = Kind.of(config).task is not None  # Count vectors take none.
    if takes_steps and resuming.raises_a_limit(config, stored):
        raise UserError(
            f"The run in {folder.path} is finished, and has no checkpoint left to continue from. "
            f"Restore {folder.checkpoints.folder}, or give the larger epochs or max_steps a new "
            "--workdir."
        )


@contextlib.contextmanager
def launched(config: Config, corpus: Corpus, folder: RunFolder) -> Iterator[Launch]:
    """Holds the folder for a block that trains its run."""
    # A notebook may have float64 on; a run is the same either way.
    with (
        jax.enable_x64(False),
        parallel.explained_failures(),
        held(config, corpus, folder) as launch,
    ):
        yield launch


@contextlib.contextmanager
def held(config: Config, corpus: Corpus, folder: RunFolder) -> Iterator[Launch]:
    """Locks the folder for the block."""
    folder.find_record()  # Refuses another program's folder before a lock is left in it.
    with contextlib.ExitStack() as stack:
        parallel.on_primary(lambda: stack.enter_context(folder.lock()))
        hosts.require_shared(folder.path)
        hosts.require_same_run(config, corpus.checksum)
        yield Launch(config, corpus, folder)


def resolved(config: Config | str, folder: RunFolder | None = None) -> Config:
    """Returns a checked copy, with its files found. It may continue the run in `folder`."""
    config = checked(config) if isinstance(config, Config) else load_config(config)
    Kind.of(config).check_source(config.data.source)
    config.data = sources.resolve(config.data)
    config.model.vectors = pretrained.located(config.model.vectors)
    config.tagger.encoder = pretrained.located_model(config.tagger.encoder)
    record = folder.find_record() if folder else None
    has_begun = record is not None and folder is not None and folder.holds_work()
    if record and has_begun:
        config = resuming.as_begun(config, record.config, record.first_launch.begun_with)
    pretrained.locate_sources(config, record.config if record else None)
    config = Kind.of(config).completed(config, folder)
    if not has_begun and not (folder and folder.is_in_study):  # A plan checks its own points.
        refusals.check_new_run(config)
    return config


def check_devices(config: Config) -> None:
    """Says which devices will train, and what keeps a run from using them fully."""
    notes.tell(parallel.describe())
    if parallel.has_unused_gpu():
        notes.tell(
            "Warning: this machine has an NVIDIA GPU that JAX cannot use, so the CPU trains. "
            "Install the extra cuda, or cuda12 if nvidia-smi shows CUDA 12. JAX_PLATFORMS=cuda "
            "shows the cause, and JAX_PLATFORMS=cpu hides this warning."
        )
    if (padded := parallel.padded_size(config.batch_size, config.accumulate)) != config.batch_size:
        parts = "devices" if config.accumulate == 1 else "parts of accumulate"
        notes.tell(
            f"Note: the {parts} do not divide batch_size={config.batch_size}, so each batch is "
            f"padded to {padded} with sequences of weight 0. The results are the same."
        )
