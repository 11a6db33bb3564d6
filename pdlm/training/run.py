"""Starting or resuming a run of any kind, and taking it to its results.

A training command calls `resolve_config`, loads the corpus, and calls `train_and_evaluate`. That
locks the folder, checks that the config continues any run in it, and hands over to the `Loop`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax

from pdlm.config import Config, checked_copy, load_config, raise_rate_for_lora
from pdlm.data import Corpus, sources
from pdlm.errors import UserError
from pdlm.evaluation import Results, Weights
from pdlm.objective import describe_objective, describe_teacher
from pdlm.runs import (
    HELD_OUT,
    FirstLaunch,
    Record,
    RunFolder,
    config_as_begun,
    with_teacher_checksum,
)
from pdlm.system import hosts, memory, parallel, time_box
from pdlm.training import checks, notes, pretrained, resuming
from pdlm.training.base import BaseOfRun, load_base, needs_base, release_base, whole_params
from pdlm.training.kind import Kind
from pdlm.training.loop import Loop, SingleRun
from pdlm.training.notes import tell
from pdlm.training.task import Evaluation, Exam, Task, results_of
from pdlm.training.tracker import OnMetrics, RunTracker, is_finished
from pdlm.training.trainer import State, Trainer, trainer_for


def resolve_config(
    config: Config | str, folder: RunFolder | None = None, *, is_in_study: bool = False
) -> Config:
    """Returns a checked copy of a config, with absolute paths and the shape of its `init_from`.

    `folder` is where it will train, and may hold a run that it continues. `is_in_study` marks a
    point of a plan that has no folder yet.
    """
    config = checked_copy(config) if isinstance(config, Config) else load_config(config)
    is_in_study = folder.is_in_study if folder else is_in_study
    if not is_in_study:  # A plan has settled each of its points' rates.
        raise_rate_for_lora(config)
    Kind.of(config).check_source(config.data.source)
    config.data = sources.resolve(config.data)
    config.model.vectors = pretrained.absolute_path(config.model.vectors)
    config.tagger.encoder = pretrained.locate_model(config.tagger.encoder)
    record = folder.find_record() if folder else None
    has_begun = record is not None and folder is not None and folder.holds_work()
    if record and has_begun:
        config = config_as_begun(config, record.config, record.first_launch.begun_with)
    pretrained.locate_sources(config, record.config if record else None)
    pretrained.pin_commits(config, record.config if record and has_begun else None)
    config = Kind.of(config).inherit_fields(config, folder)
    if not has_begun and not is_in_study:  # A plan checks its own points.
        checks.check_new_run(config)
    return config


def train_and_evaluate(
    config: Config,
    corpus: Corpus,
    folder: RunFolder,
    splits: Sequence[str] = HELD_OUT,
    on_metrics: OnMetrics | None = None,
) -> Results:
    """Takes a run to its end, and returns its best checkpoint's results on `splits`.

    Without any split, no `results.json` is written.
    """
    with open_run(config, corpus, folder) as launch:
        return launch.finish(splits, on_metrics)


@contextlib.contextmanager
def open_run(config: Config, corpus: Corpus, folder: RunFolder) -> Iterator["Launch"]:
    """Does what `lock_run` does, and sets JAX up for a block that trains the run."""
    # A notebook may have float64 on; a run is the same either way.
    with (
        jax.enable_x64(False),
        parallel.explained_failures(),
        lock_run(config, corpus, folder) as launch,
    ):
        yield launch


@contextlib.contextmanager
def lock_run(config: Config, corpus: Corpus, folder: RunFolder) -> Iterator["Launch"]:
    """Locks the folder for the block, and refuses a config that does not go with its run."""
    folder.find_record()  # Refuses another program's folder before a lock is left in it.
    with contextlib.ExitStack() as stack:
        hosts.on_primary(lambda: stack.enter_context(folder.lock()))
        checks.require_shared_folder(folder.path)
        checks.require_same_run(config, corpus.checksum)
        if not folder.is_in_study:  # A study's next run is likely to have the same base.
            stack.callback(release_base)
        yield Launch(config, corpus, folder)


class Launch:
    """One start of a training command in a locked folder. It begins a run, or continues one.

    Attributes:
        config: The run's config, with a value in each field that was left to pdlm.
        has_no_steps_left: Whether an earlier launch has taken all of the steps.
        label: Starts the lines that it prints, to tell the runs of a population apart.
    """

    def __init__(self, config: Config, corpus: Corpus, folder: RunFolder) -> None:
        self.corpus = corpus
        self.folder = folder
        self.label = ""
        # A run that has left nothing but its config may start again with another one.
        record = folder.record() if folder.holds_work() else None
        self.config = resuming.settle(config, record.config if record else None, corpus)
        self._checkpoint = folder.checkpoints.latest()
        self._progress = self._checkpoint.progress if self._checkpoint else None
        if record:
            self._first_launch = self._check_sources(record)
            resuming.check_continues(self.config, corpus.checksum, record, folder.path)
        else:
            self._first_launch = resuming.first_launch(config)
        # Hosts may have settled `dtype` differently, or have read different checkpoints.
        step = self._progress.step if self._progress else 0
        checks.require_same_run(self.config, corpus.checksum, step)
        self.has_no_steps_left = record is not None and not self._can_go_on(record.config)
        if self.has_no_steps_left and hosts.is_primary():
            folder.restore_missing(corpus.vocabulary, self._progress.rows if self._progress else [])
            if record and config.lora.rank and config.init_from != record.config.init_from:
                self._record_moved_base()

    def finish(self, splits: Sequence[str], on_metrics: OnMetrics | None = None) -> Results:
        """Trains and evaluates as far as that is still needed, and returns the results."""
        results = self.folder.find_results(splits)
        if self.has_no_steps_left and splits and results:
            tell(f"The run in {self.folder.path} is finished.")
            return results
        validated = self.train(on_metrics)
        task = trainer_for(self.config, self.corpus).task
        return evaluate_best(task, self.exam, self.folder, splits, validated)

    @functools.cached_property
    def exam(self) -> Exam:
        """What the run is judged on, besides its held-out targets."""
        return Kind.of(self.config).exam(self.config, self.corpus, self.folder)

    def train(self, on_metrics: OnMetrics | None = None) -> dict[int, Evaluation]:
        """Takes the steps that are left. Returns this launch's validations, by step."""
        trainer = trainer_for(self.config, self.corpus)
        tracker = self.new_tracker(trainer, on_metrics)
        states = SingleRun(trainer, self.start(tracker))
        if tracker.last_step <= (trainer.sampled_steps or 0):
            tell(
                f"Note: loss.exact_finish begins after step {trainer.sampled_steps:,}, and this "
                f"run ends at step {tracker.last_step:,}. The share is of the steps of whole "
                "epochs, whatever max_steps is."
            )
        Loop([tracker], states).run()
        return tracker.validated

    def new_tracker(self, trainer: Trainer, on_metrics: OnMetrics | None = None) -> RunTracker:
        """Returns a tracker that counts on from the latest checkpoint, or else from step 0."""
        return RunTracker(
            self.config, trainer, self.folder, self._progress, on_metrics, self.label, self.exam
        )

    def start(self, tracker: RunTracker) -> State:
        """Calls `begin`, and returns the state on the devices to go on from. Call it once."""
        config = self.config
        initial = None if self._checkpoint else Kind.of(config).initial_values(config, self.corpus)
        base_of_run = None
        if needs_base(config):
            base_of_run = BaseOfRun(self.folder.path, int(self._first_launch.sources["init_from"]))
        state = tracker.trainer.initial_state(config.seed, config.loss.power, initial, base_of_run)
        if self._checkpoint:
            stored = self._checkpoint.fill(state.as_stored())
            state = stored._replace(frozen=state.frozen, base=state.base)
        del initial
        self._checkpoint = None  # Each is as large as the model.
        tracker.trainer.check_family(state)
        self.begin()  # Only now, so that a refusal leaves the folder as it was.
        self._describe(state)
        return tracker.trainer.place(state)

    def begin(self) -> None:
        """Writes the config, the vocabulary and the metrics so far to the folder."""
        folder = self.folder
        progress = self._progress
        starts_over = not progress and Kind.of(self.config).task and folder.holds_work()

        def write() -> None:
            folder.start(
                self.config, self.corpus.summary(), self.corpus.vocabulary, self._first_launch
            )
            with folder.writing():
                self.corpus.attach_to(folder.path)
                folder.checkpoints.set_aside_after(progress.step if progress else 0)
            folder.write_metrics(progress.rows if progress else [])

        tell(self.corpus.describe())
        hosts.on_any_host([False])  # Every process has read the folder before one changes it.
        hosts.on_primary(write)
        if progress:
            tell(f"{self.label}Resuming from step {progress.step}.")
        elif starts_over:
            tell(f"Note: {folder.path} has no checkpoint left, so the run starts again.")

    def _record_moved_base(self) -> None:
        """Stores the new name of a finished run's base, without which it could not be read."""
        folder = self.folder
        results = folder.find_results([])
        folder.start(self.config, self.corpus.summary(), self.corpus.vocabulary, self._first_launch)
        if results:
            folder.write_results(results)
        tell(f"The base of the run in {folder.path} is now {self.config.init_from}.")

    def _check_sources(self, record: Record) -> FirstLaunch:
        """Refuses other source models than the run began with, and returns its first launch."""
        checksums = with_teacher_checksum(record.first_launch.sources, self._checkpoint)
        holder = f"the run in {self.folder.path}"
        needs_teacher = self._progress is not None and not is_finished(self.config, self._progress)
        resuming.check_sources(self.config, record.config, checksums, holder, needs_teacher)
        return dataclasses.replace(record.first_launch, sources=checksums)

    def _can_go_on(self, stored: Config) -> bool:
        """Returns whether a stored run has work left. Refuses an extension that cannot work."""
        config = self.config
        takes_steps = Kind.of(config).task is not None  # Count vectors take none.
        if takes_steps and config.epochs > stored.epochs and not self.folder.is_in_study:
            checks.check_within_schedule(config)
        is_extended = resuming.raises_a_limit(config, stored)
        if self._progress:
            # A raised limit is recorded even if another one ends the run: a sweep waits for that.
            return is_extended or not is_finished(config, self._progress)
        if not self.folder.find_results([]):
            return True
        if takes_steps and is_extended:
            raise UserError(
                f"The run in {self.folder.path} is finished, and has no checkpoint left to "
                f"continue from. Restore {self.folder.checkpoints.folder}, or give the larger "
                "epochs or max_steps a new --workdir."
            )
        return False

    def _describe(self, state: State) -> None:
        """Tells the user what is about to be trained."""
        config = self.config
        parameters = sum(x.size for x in jax.tree.leaves(state.params))
        tell(
            f"{parameters:,} parameters; products in {config.dtype}; objective: "
            f"{describe_objective(config.loss)}{describe_teacher(config.distill)}"
        )
        if config.lora.rank:
            frozen = sum(x.size for x in jax.tree.leaves(state.base))
            tell(
                f"They are an adapter of rank {config.lora.rank}. The {frozen:,} of its base stay "
                f"as they are, in {memory.of_arrays(state.base) / 1e6:,.0f} MB."
            )
        if config.sharding == parallel.FSDP:
            held = parallel.bytes_on_device(state, config.sharding)
            tell(
                f"Sharding: fsdp. Each device holds {held / memory.of_arrays(state):.0%} of the "
                f"state, or {held / 1e9:,.2f} GB. An array stays whole unless "
                f"{parallel.device_count()} divides one of its sizes."
            )
        for note in notes.before_training(config, self.corpus):
            tell(note)
        drawn = state.noise.distinct_samples
        if drawn and drawn < config.loss.samples:
            tell(
                f"Note: loss.samples={config.loss.samples} is more than the {drawn:,} words that "
                "can be drawn, so each step takes them all."
            )


def evaluate_best(
    task: Task,
    exam: Exam,
    folder: RunFolder,
    splits: Sequence[str],
    validated: dict[int, Evaluation],
) -> Results:
    """Writes and returns the results of the best checkpoint, reusing its validation if known."""
    if not splits:
        return {}
    best = folder.checkpoints.best()
    step = best.progress.step
    epoch = best.progress.rows[-1]["epoch"]
    start = best.progress.start
    weights = parallel.place(Weights.of(best), task.config.sharding)
    if task.config.lora.rank:
        base = load_base(task.config, BaseOfRun.of(folder.path, best))
        assert base
        weights = weights._replace(params=whole_params(task.config, weights.params, base.params))
    del best  # It holds the optimiser's state too.
    tell(f"Evaluating the checkpoint of epoch {epoch}, step {step}.")
    try:
        results = results_of(task, exam, weights, splits, validated.get(step))
    except time_box.OutOfTime:
        raise time_box.OutOfTime("All steps are taken, and the last evaluation is left.") from None
    results = {split: result | {"step": step} for split, result in results.items()}
    if start:
        results = {split: result | {"start": start[split]} for split, result in results.items()}
    hosts.on_primary(lambda: folder.write_results(results))
    time_box.note_progress()
    return results
