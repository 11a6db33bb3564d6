"""How long runs will take here, from a few timed steps of each size."""

import copy
import itertools
import time
from typing import NamedTuple

import jax

from pdlm.config import Config
from pdlm.kinds import has_perplexity
from pdlm.objective import is_kl
from pdlm.runs import HELD_OUT
from pdlm.study.points import RATE, changed
from pdlm.study.temperature import TEMPERATURES
from pdlm.system import parallel
from pdlm.training import Trainer, compiled_fields, corpus_for, resolved, resuming, task_for

_TIMED_SECONDS = 1.0
_TIMED_TOKENS = 2048
_READOUTS_A_TEMPERATURE = 0.4
# Fields that hardly change what a step costs. Random windows would only add compilations.
_FREE = {
    "seed": 0,
    "loss.divergence": "gamma",
    "loss.power": 1.1,
    RATE: 1e-6,
    "epochs": 1,
    "max_steps": None,
    "random_windows": False,
}


class _Costs(NamedTuple):
    steps: int  # in an epoch
    step: float  # seconds, like the others
    valid: float
    test: float
    compilation: float


class Timer:
    """Times each kind of run once."""

    def __init__(self) -> None:
        self._costs: dict[str, _Costs] = {}
        self._compiled: set[str] = set()

    def seconds(self, config: Config, steps_done: int = 0, tempered: bool = True) -> float:
        """The time that is left of a run, after those asked about before it."""
        typical = changed(resolved(config), _FREE)
        if repr(typical) not in self._costs:
            with parallel.explained_failures():
                self._costs[repr(typical)] = _time(typical)
        costs = self._costs[repr(typical)]
        steps = config.epochs * costs.steps
        steps = max(min(steps, config.max_steps or steps) - steps_done, 0)
        readouts = float(-(-steps // costs.steps))
        if tempered and has_perplexity(config) and is_kl(config.loss):
            readouts += _READOUTS_A_TEMPERATURE * len(TEMPERATURES)
        program = repr(compiled_fields(config))
        compilation = 0.0 if program in self._compiled else costs.compilation
        self._compiled.add(program)
        return steps * costs.step + readouts * costs.valid + costs.test + compilation


def _time(config: Config) -> _Costs:
    config = resuming.settle(copy.deepcopy(config), None)
    corpus = corpus_for(config)
    short = corpus.shortened(_TIMED_TOKENS)
    task = task_for(config, short)
    trainer = Trainer(config, task)

    def validate() -> None:
        task.evaluate(trainer.weights(state), "valid")

    start = time.perf_counter()
    state = parallel.replicate(trainer.initial_state(config.seed, config.loss.power))
    dispatch = next(trainer.dispatches(state, task.batches(0, 0, 0)))
    state = jax.block_until_ready(trainer.advance(state, dispatch)[0])
    validate()
    compiled = time.perf_counter()

    for count in itertools.count(1):
        state = jax.block_until_ready(trainer.advance(state, dispatch)[0])
        if (stepping := time.perf_counter() - compiled) > _TIMED_SECONDS:
            step = stepping / (count * dispatch.steps)
            break
    validate()
    validating = time.perf_counter() - compiled - stepping
    valid, test = (
        validating * len(corpus.splits[split]) / len(short.splits["valid"])
        if split in corpus.splits
        else 0.0
        for split in HELD_OUT
    )
    compilation = compiled - start - step * dispatch.steps - validating
    return _Costs(task.steps(0, 0), step, valid, test, max(compilation, 0))
