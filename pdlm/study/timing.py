"""Estimating how long runs will take on this machine, from a few timed steps of each size."""

import contextlib
import copy
import math
import tempfile
import time
from typing import NamedTuple

import jax

from pdlm.config import PASS_AT, Config
from pdlm.data import Corpus, SubwordText
from pdlm.errors import UserError
from pdlm.evaluation import Weights
from pdlm.losses import EXACT
from pdlm.objective import finishes_exactly
from pdlm.runs import Progress, RunFolder
from pdlm.study.points import RATE, with_fields
from pdlm.study.temperature import TEMPERATURES, is_baseline
from pdlm.system import parallel
from pdlm.training import (
    Kind,
    Task,
    Trainer,
    compiled_fields,
    corpus_for,
    resolve_config,
    resuming,
    task_for,
)

_TIMED_SECONDS = 1.0
_TIMED_TOKENS = 2048
_TIMED_PROMPTS = 64
# About how many temperatures above 0 a run samples its answers at.
_TEMPERATURES_OF_VALIDATION = 6
_TEMPERATURES_OF_TEST = 3
_VALIDATIONS_PER_TEMPERATURE = 0.4  # what each temperature of a curve costs
# Runs that differ only in these fields cost about the same, so they are timed once, with these
# values. Random windows would only add compilations.
_TYPICAL = {
    "seed": 0,
    "loss.divergence": "gamma",
    "loss.power": 1.1,
    "loss.label_smoothing": 0,
    RATE: 1e-6,
    "epochs": 1,
    "max_steps": None,
    "early_stopping": None,
    "eval.every": None,
    "random_windows": False,
    "loss.exact_finish": 0,
}


class _Costs(NamedTuple):
    steps_per_epoch: int
    step_seconds: float
    valid_seconds: float
    test_seconds: float
    compile_seconds: float
    save_seconds: float
    greedy_seconds: float  # for one answer to each prompt of validation


class Timer:
    """Estimates the time of one run after another, and times each kind of run only once."""

    def __init__(self) -> None:
        self._costs: dict[str, _Costs] = {}
        self._compiled: set[str] = set()

    def seconds(self, config: Config, steps_done: int = 0, tempered: bool = True) -> float:
        """Returns the time that a run still needs, if it follows those asked about before.

        With `early_stopping`, it is the most that the run can need.

        Args:
            config: The run's config.
            steps_done: The steps that it has already taken.
            tempered: Whether a kl run is also read at other temperatures.
        """
        costs = self._costs_of(config)
        steps = config.epochs * costs.steps_per_epoch
        if config.max_steps:
            steps = min(steps, config.max_steps)
        validations = _validations(config, costs.steps_per_epoch, steps_done, steps)
        seconds = max(steps - steps_done, 0) * costs.step_seconds + costs.test_seconds
        if finishes_exactly(config.loss):
            horizon = (config.optimizer.horizon or config.epochs) * costs.steps_per_epoch
            exact_steps = steps - max(steps_done, (1 - config.loss.exact_finish) * horizon)
            exact = self._costs_of(with_fields(config, {"loss.estimator": EXACT.name}))
            seconds += max(exact_steps, 0) * (exact.step_seconds - costs.step_seconds)
        seconds += validations * (costs.valid_seconds + costs.save_seconds)
        seconds += _answers_per_prompt(config, validations) * costs.greedy_seconds
        if tempered and is_baseline(config):
            seconds += _VALIDATIONS_PER_TEMPERATURE * len(TEMPERATURES) * costs.valid_seconds

        program = repr(compiled_fields(config))
        if program not in self._compiled:
            self._compiled.add(program)
            seconds += costs.compile_seconds
        return seconds

    def _costs_of(self, config: Config) -> _Costs:
        if config.loss.anchor and config.init_from is None:  # The sweep has yet to train that.
            config = with_fields(config, {"loss.anchor": 0.0})
        typical = with_fields(resolve_config(config, is_in_study=True), _TYPICAL)
        key = repr(typical)
        if key not in self._costs:
            with parallel.explained_failures():
                self._costs[key] = _measure(typical)
        return self._costs[key]


def _validations(config: Config, steps_per_epoch: int, done: int, last: int) -> int:
    """Returns how often a run validates after the step `done`, up to its `last` step."""

    def multiples(period: int) -> int:
        return (last - 1) // period - done // period

    if last <= done:
        return 0
    count = 1 + multiples(steps_per_epoch)  # The last step is validated, wherever it falls.
    every = config.eval.every
    if every and Kind.of(config).reads("eval.every"):
        count += multiples(every) - multiples(math.lcm(every, steps_per_epoch))
    return count


def _answers_per_prompt(config: Config, validations: int) -> int:
    """Returns about how many answers a run draws for each prompt, in training and at its end."""
    on_grid = 1 + config.answers.samples * _TEMPERATURES_OF_VALIDATION
    on_test = 1 + config.answers.samples * _TEMPERATURES_OF_TEST
    return validations * (on_grid if config.monitor in PASS_AT else 1) + on_grid + on_test


def _measure(config: Config) -> _Costs:
    """Times some steps, and a validation on a short part of the text."""
    config = resuming.settle(copy.deepcopy(config), None)
    corpus = corpus_for(config)
    short = corpus.shortened(_TIMED_TOKENS)
    task = task_for(config, short)
    trainer = Trainer(config, task)

    # The first dispatch and the first validation are mostly compilation.
    start = time.perf_counter()
    state = parallel.replicate(trainer.initial_state(config.seed, config.loss.power))
    dispatch = next(trainer.dispatches(state, task.batches(0, 0, 0)))
    state = jax.block_until_ready(trainer.advance(state, dispatch)[0])
    task.evaluate(trainer.weights(state), "valid")
    first_seconds = time.perf_counter() - start

    start = time.perf_counter()
    dispatches = 0
    while time.perf_counter() - start <= _TIMED_SECONDS:
        state = jax.block_until_ready(trainer.advance(state, dispatch)[0])
        dispatches += 1
    dispatch_seconds = (time.perf_counter() - start) / max(dispatches, 1)

    start = time.perf_counter()
    task.evaluate(trainer.weights(state), "valid")
    short_seconds = time.perf_counter() - start

    def seconds_to_evaluate(split: str) -> float:
        if split not in corpus.splits:
            return 0.0
        return short_seconds * len(corpus.splits[split]) / len(short.splits["valid"])

    return _Costs(
        steps_per_epoch=task.steps(0, 0),
        step_seconds=dispatch_seconds / dispatch.steps,
        valid_seconds=seconds_to_evaluate("valid"),
        test_seconds=seconds_to_evaluate("test"),
        compile_seconds=max(first_seconds - dispatch_seconds - short_seconds, 0),
        save_seconds=_seconds_to_save(state),
        greedy_seconds=_seconds_to_answer(config, corpus, task, trainer.weights(state)),
    )


def _seconds_to_answer(config: Config, corpus: Corpus, task: Task, weights: Weights) -> float:
    """Returns the time of greedy answers to all prompts of validation, from timing a few."""
    if not config.answers.checker or not isinstance(corpus, SubwordText):
        return 0.0
    prompts = len({passage.prompt for passage in corpus.passages("valid")})
    prompts = min(prompts, config.answers.prompts)
    timed = min(prompts, _TIMED_PROMPTS)
    short = with_fields(config, {"answers.prompts": timed, "monitor": "greedy"})
    with tempfile.TemporaryDirectory() as scratch:
        exam = Kind.of(short).exam(short, corpus, RunFolder(scratch))
        exam.validate(task, weights)  # It compiles.
        start = time.perf_counter()
        exam.validate(task, weights)
    return (time.perf_counter() - start) * prompts / timed


def _seconds_to_save(state: parallel.Tree) -> float:
    """Times the checkpoint that follows each validation. With `eval.every` it can cost the most."""
    seconds = 0.0
    with contextlib.suppress(UserError, OSError), tempfile.TemporaryDirectory() as scratch:
        for step in (1, 2):  # The first also starts the library.
            start = time.perf_counter()
            RunFolder(scratch).checkpoints.save(state.as_stored(), Progress(step=step), None)
            seconds = time.perf_counter() - start
    return seconds
