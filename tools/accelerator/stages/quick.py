"""Trains `quick` to its end, and expects the documented perplexities."""

import sys

from tools.accelerator import toy, training
from tools.accelerator.stages import Stage

_DOCUMENTED = {"valid": 91.8, "test": 87.3}  # in docs/performance.md, from a CPU in float32
# Rounding sends a run down another path, which should cost no more than another seed.
_TOLERANCE = 0.03


def run(stage: Stage) -> None:
    expected = toy.PERPLEXITIES if stage.reduced else _DOCUMENTED
    tolerance = toy.TOLERANCE if stage.reduced else _TOLERANCE
    training.train(training.QUICK, stage.reduced)
    found, epochs = training.perplexities(training.QUICK), training.epochs(training.QUICK)
    stage.note(
        perplexities=found,
        expected=expected,
        tolerance=tolerance,
        epochs=epochs,
        summary=f"perplexity {found['valid']:.2f} on validation and {found['test']:.2f} on test, "
        f"at {epochs[-1]['tokens_per_second']:,.0f} tokens/s",
    )
    for split, perplexity in found.items():
        if abs(perplexity / expected[split] - 1) > tolerance:
            sys.exit(f"The {split} perplexity is not within {tolerance:.0%} of {expected[split]}.")
