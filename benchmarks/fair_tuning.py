"""Does a family beat an equally tuned kl on rare words? It gives one table of `docs/results.md`.

    python -m benchmarks.fair_tuning --source=ptb --workdir=runs/rare

Each objective tunes its rate and its output scale on seed 0, by validation. Five fresh seeds then
give its difference from kl on the test split. The same command goes on after an interruption.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import app, flags
from scipy import interpolate

import pdlm
from benchmarks import sides
from benchmarks.experiment import print_row, with_deviation, with_interval
from pdlm.language import fit

_FIELDS = {"epochs": 1, "optimizer.weight_decay": 0.03}
_FIRST_RATE = 0.014
_OBJECTIVES = [("kl", 1.0), ("alpha", 0.8), ("alpha", 1.2), ("beta", 0.9), ("beta", 1.1)]
_RATE_STEP = 2.0
_SCALE_STEP = 1.5
_SEEDS = (1, 2, 3, 4, 5)
_HOTTER = np.array([1, 1.05, 1.1, 1.2, 1.35, 1.6])  # multiples of kl's best temperature

_SOURCE = flags.DEFINE_string("source", None, "the corpus, as in data.source", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "the folder of the runs", required=True)


class Tuning(NamedTuple):
    """Steps away from the first rate, and from a scale of 1."""

    rate: int
    scale: int

    def fields(self) -> dict[str, float]:
        rate = _FIRST_RATE * _RATE_STEP**self.rate
        return {"optimizer.learning_rate": rate, "model.output_scale": _SCALE_STEP**self.scale}

    def neighbours(self) -> Iterator["Tuning"]:
        for rate, scale in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            yield Tuning(self.rate + rate, self.scale + scale)


class Objective:
    """One objective's runs."""

    def __init__(
        self, fields: Mapping[str, object], family: str, power: float, folder: Path
    ) -> None:
        self.name = family if power == 1 else f"{family} {power:g}"
        self._fields = {**fields, "loss.divergence": family, "loss.power": power}
        self._folder = folder / self.name.replace(" ", "-")
        self.tried: dict[Tuning, float] = {}

    def tune(self, start: Tuning) -> Tuning:
        """Walks from `start` to a tuning that none of its four neighbours beats."""
        for neighbour in start.neighbours():
            if self.loss(neighbour) < self.loss(start):
                return self.tune(neighbour)
        return start

    @property
    def best(self) -> Tuning:
        return min(self.tried, key=self.loss)

    def readings(self) -> list["Reading"]:
        """Trains the best tuning on the fresh seeds."""
        for seed in _SEEDS:
            self._fit(self.best, seed)
        return [Reading(pdlm.load(self._workdir(self.best, seed))) for seed in _SEEDS]

    def loss(self, tuning: Tuning) -> float:
        """Returns the tempered perplexity on validation, with seed 0."""
        if tuning not in self.tried:
            self.tried[tuning] = self._fit(tuning, 0)
        return self.tried[tuning]

    def _fit(self, tuning: Tuning, seed: int) -> float:
        config = pdlm.load_config("small", self._fields | tuning.fields() | {"seed": seed})
        return fit(config, self._workdir(tuning, seed), ["valid"])["valid"]["tempered_perplexity"]

    def _workdir(self, tuning: Tuning, seed: int) -> Path:
        return self._folder / f"rate{tuning.rate:+}_scale{tuning.scale:+}_seed{seed}"


def _on_test(model: pdlm.LanguageModel, temperature: float) -> tuple[float, float]:
    """Returns the calibrated cross-entropy of all words, and of the rarest bucket."""
    result = model.evaluate(split="test", temperature=temperature)
    rarest = result["buckets"][-1]["calibrated_cross_entropy"]
    return math.log(result["calibrated_perplexity"]), rarest


class Reading:
    """A run at its best temperature."""

    def __init__(self, model: pdlm.LanguageModel) -> None:
        self._model = model
        valid = model.evaluate()
        self._temperature = valid["temperature"]
        self.valid = math.log(valid["tempered_perplexity"])
        self.overall, self.rarest = _on_test(model, self._temperature)

    def rarest_at(self, valid: float) -> float:
        """Returns kl's `rarest` at the higher temperature that gives it this loss on validation."""
        if valid <= self.valid:
            return self.rarest
        return _on_test(self._model, float(self._temperature_by_excess(valid - self.valid)))[1]

    def _temperature_by_excess(self, excess: float) -> np.ndarray:
        # Near its minimum the loss is a parabola, so the temperature is smooth in its root.
        roots = np.sqrt(self._hotter_losses - self._hotter_losses[0])
        return self._temperature * interpolate.PchipInterpolator(roots, _HOTTER)(math.sqrt(excess))

    @functools.cached_property
    def _hotter_losses(self) -> np.ndarray:
        curve = self._model.temperature_curve((self._temperature * _HOTTER).tolist())
        return np.log([result["perplexity"] for result in curve])


def _print(objective: Objective, readings: Sequence[Reading], rest: Iterable[str]) -> None:
    print_row(
        objective.name,
        *(f"{value:.3g}" for value in objective.best.fields().values()),
        str(len(objective.tried)),
        with_deviation(math.exp(reading.overall) for reading in readings),
        *rest,
    )


def main(argv: Sequence[str]) -> None:
    sides.set_up_process()
    fields = _FIELDS | {"data.source": _SOURCE.value}
    kl, *challengers = (Objective(fields, *one, Path(_WORKDIR.value)) for one in _OBJECTIVES)
    start = kl.tune(Tuning(0, 0))
    # A walk can end in a local optimum, so kl also tries where each challenger ended.
    for found in [challenger.tune(start) for challenger in challengers]:
        kl.loss(found)
    kl.tune(kl.best)

    print("| objective | rate | scale | tried | perplexity | overall | rarest | at equal cost |")
    of_kl = kl.readings()
    _print(kl, of_kl, ["", "", ""])
    for challenger in challengers:
        readings = challenger.readings()
        pairs = list(zip(readings, of_kl, strict=True))
        differences = [
            [own.overall - other.overall for own, other in pairs],
            [own.rarest - other.rarest for own, other in pairs],
            [own.rarest - other.rarest_at(own.valid) for own, other in pairs],
        ]
        _print(challenger, readings, map(with_interval, differences))


if __name__ == "__main__":
    app.run(main)
