"""A family, an estimator and a noise distribution, as one loss of hidden vectors."""

from pdlm.objective import row_loops
from pdlm.objective.configured import (
    as_drawn,
    as_read,
    build_noise,
    calibrates,
    describe_objective,
    family_label,
    finishes_exactly,
    is_kl,
    is_scaled_kl,
    lacks_calibration,
    needs_calibration,
    noise_label,
    reads_two_words,
)
from pdlm.objective.context import NO_WORD, Context
from pdlm.objective.objective import Objective, Rows, scores, side_by_side
from pdlm.objective.soft_targets import SoftTargets

__all__ = [
    "NO_WORD",
    "Context",
    "Objective",
    "Rows",
    "SoftTargets",
    "as_drawn",
    "as_read",
    "build_noise",
    "calibrates",
    "describe_objective",
    "family_label",
    "finishes_exactly",
    "is_kl",
    "is_scaled_kl",
    "lacks_calibration",
    "needs_calibration",
    "noise_label",
    "reads_two_words",
    "row_loops",
    "scores",
    "side_by_side",
]
