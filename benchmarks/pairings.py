"""Does the paper's gain survive tuning and a temperature? It gives a table of `docs/results.md`.

    python -m benchmarks.pairings --workdir=runs/pairings

It runs the study `pairings` on `quick`. Every objective tunes its rate on seed 0, by validation.
The table is of the other five seeds, on the test split. The same command goes on after a stop.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

import pdlm
from benchmarks import sides
from benchmarks.experiment import print_row, with_deviation, with_interval
from benchmarks.fresh_seeds import Objective, fresh_objectives

_RATES = (0.008, 0.016, 0.032)
_FIGURES = ("perplexity", "tempered_perplexity")
_RIVALS = {"alpha 0.95": "kl", "beta 1.1, estimator blackout": "kl, estimator blackout"}

_WORKDIR = flags.DEFINE_string("workdir", None, "the folder of the runs", required=True)
_WORKERS = flags.DEFINE_integer("workers", 1, "the processes of the sweep", lower_bound=1)


def _on_test(objective: Objective) -> np.ndarray:
    """Returns the test perplexities, `[figures, seeds]`."""
    tests = [json.loads((run / "results.json").read_bytes())["test"] for run in objective.runs]
    return np.array([[test[figure] for test in tests] for figure in _FIGURES])


def main(argv: Sequence[str]) -> None:
    sides.set_up_process()
    workdir = Path(_WORKDIR.value)
    config = pdlm.load_config("quick")
    outcomes = pdlm.sweep(config, workdir, study="pairings", rates=_RATES, workers=_WORKERS.value)
    objectives = fresh_objectives(workdir, outcomes)
    print_row("objective", "rate", "raw", "tempered", "raw, minus kl", "tempered, minus kl")
    for name, objective in objectives.items():
        own = _on_test(objective)
        cells = [with_deviation(seeds, 2) for seeds in own]
        if name in _RIVALS:
            differences = own - _on_test(objectives[_RIVALS[name]])
            cells += [with_interval(seeds, 2) for seeds in differences]
        print_row(name, f"{objective.rate or config.optimizer.learning_rate:g}", *cells)


if __name__ == "__main__":
    app.run(main)
