"""Which estimator, noise and k give the best model in the same time? A table of `docs/results.md`.

    python -m benchmarks.estimators --source=ptb --output=ptb.json

It first times each row's step, so run nothing else until it says so. Each row then takes the steps
that fit in `--seconds`. It tunes its rate on the validation text of seed 0, and three seeds give
its test perplexity. The same command goes on after an interruption.
"""

import functools
import itertools
import time
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

from benchmarks import sides
from benchmarks.experiment import Figures, best_rate, print_row, with_deviation
from pdlm.evaluation import Evaluator
from pdlm.evaluation.perplexity import measure_tempered
from pdlm.language.kind import evaluator_for
from pdlm.system import parallel, say
from pdlm.training.trainer import State, Trainer

_SHARED = {
    "optimizer.weight_decay": 0.03,
    # A row seldom ends with an epoch, so each batch brings its own rate, as `_rates` gives it.
    "optimizer.learning_rate": 1.0,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
}
_DISTINCT = {"loss.distortion": 0.7, "loss.replacement": False}
_ROWS: dict[str, sides.Fields] = {
    "exact": {"loss.estimator": "exact"},
    "sampled_softmax, unigram, 128": {"loss.samples": 128},
    "sampled_softmax, unigram, 512": {"loss.samples": 512},
    "sampled_softmax, distinct, 128": _DISTINCT | {"loss.samples": 128},
    "sampled_softmax, distinct, 512": _DISTINCT | {"loss.samples": 512},
    "sampled_softmax, distinct, 2048": _DISTINCT | {"loss.samples": 2048},
    "sampled_softmax, uniform, 512": {"loss.noise": "uniform", "loss.samples": 512},
    "sampled_softmax, bigram, 16": {"loss.noise": "bigram", "loss.samples": 16},
    "importance, distinct, 512": _DISTINCT | {"loss.estimator": "importance", "loss.samples": 512},
    "nce, distinct, 512": _DISTINCT | {"loss.estimator": "nce", "loss.samples": 512},
    "blackout, distinct, 512": _DISTINCT | {"loss.estimator": "blackout", "loss.samples": 512},
}
_FIRST_RATE = 0.02
_RATE_STEP = 1.6
_WARMUP_STEPS = 50
_SEEDS = (0, 1, 2)
_TOKENS = {"valid": 16_384, "test": 32_768}  # from the start of each split
_TURNS = 5
_STEPS_IN_A_TURN = 32

_SOURCE = flags.DEFINE_string("source", None, "the corpus, as in data.source", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "a JSON file for the figures", required=True)
_SECONDS = flags.DEFINE_float("seconds", 20, "the training time of a run")


class Row:
    """`small` with kl and one way to estimate it."""

    def __init__(self, fields: sides.Fields) -> None:
        self._config, self._corpus, self._task = sides.build("small", fields)
        self._trainer = Trainer(self._config, self._task)

    def seconds_a_step(self) -> float:
        """Times one turn of steps."""
        state = jax.block_until_ready(self._initial_state(0))
        start = time.perf_counter()
        jax.block_until_ready(self._train(state, 0, np.full(_STEPS_IN_A_TURN, 1e-3)))
        return (time.perf_counter() - start) / _STEPS_IN_A_TURN

    def epochs(self, steps: int) -> float:
        return steps / self._task.steps(0, 0)

    def perplexities(self, steps: int, rate: float, seed: int) -> dict[str, float]:
        """Trains a model, and returns its perplexity on each held-out split."""
        state = self._train(self._initial_state(seed), seed, _rates(rate, steps))
        weights = self._trainer.weights(state)
        texts = {name: self._corpus.examples(name).head(size) for name, size in _TOKENS.items()}
        return {
            name: measure_tempered(self._evaluator, weights, text, [1])[0]["perplexity"]
            for name, text in texts.items()
        }

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return evaluator_for(self._config, self._corpus.vocabulary)

    def _initial_state(self, seed: int) -> State:
        return parallel.replicate(self._trainer.initial_state(seed, 1.0))

    def _train(self, state: State, seed: int, rates: np.ndarray) -> State:
        epochs = (self._task.batches(seed, epoch, 0) for epoch in itertools.count())
        batches = (
            batch._replace(rate=np.full_like(batch.rate, rate))
            for rate, batch in zip(rates, itertools.chain.from_iterable(epochs), strict=False)
        )
        for dispatch in self._trainer.dispatches(state, batches):
            state, _ = self._trainer.advance(state, dispatch)
        return state


def _rates(peak: float, steps: int) -> np.ndarray:
    """Returns each step's learning rate, as `optimizer.schedule=linear` would."""
    turning_points = [0, min(_WARMUP_STEPS, steps // 4), steps]
    return peak * np.interp(np.arange(steps), turning_points, [0.02, 1, 0.01])


def _step_times(rows: dict[str, Row]) -> dict[str, float]:
    """Returns each row's seconds a step. The rows take turns."""
    for row in rows.values():
        row.seconds_a_step()  # compiles
    say("Timing the steps.")
    turns = [{name: row.seconds_a_step() for name, row in rows.items()} for _ in range(_TURNS)]
    return {name: float(np.median([turn[name] for turn in turns])) for name in rows}


def _print_tuned(name: str, row: Row, steps: int, figures: Figures) -> None:
    def run(rate: float, seed: int) -> dict[str, float]:
        key = f"{name}; {steps} steps; rate {rate:.2g}; seed {seed}"
        return figures.get(key, lambda: row.perplexities(steps, rate, seed))

    rate = best_rate(lambda rate: run(rate, 0)["valid"], _FIRST_RATE, _RATE_STEP)
    valid = np.mean([run(rate, seed)["valid"] for seed in _SEEDS])
    test = with_deviation(run(rate, seed)["test"] for seed in _SEEDS)
    print_row(name, f"{row.epochs(steps):.2f}", f"{rate:.2g}", f"{valid:.1f}", test)


def main(argv: list[str]) -> None:
    sides.set_up_process()
    shared = _SHARED | {"data.source": _SOURCE.value}
    rows = {name: Row({**shared, **fields}) for name, fields in _ROWS.items()}
    figures = Figures(Path(_OUTPUT.value))
    seconds = figures.get("seconds", lambda: _step_times(rows))
    say("The steps are timed. Other programs may run now.")
    print_row("estimator, noise, k", "epochs", "rate", "validation", "test")
    for name, row in rows.items():
        _print_tuned(name, row, round(_SECONDS.value / seconds[name]), figures)


if __name__ == "__main__":
    app.run(main)
