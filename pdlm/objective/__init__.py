"""A family, an estimator and a noise distribution, as one loss of hidden vectors."""

from pdlm.objective import row_loops
from pdlm.objective.configured import (
    build_noise,
    describe_objective,
    family_label,
    is_kl,
    is_scaled_kl,
)
from pdlm.objective.objective import Objective, Rows, scores, side_by_side

__all__ = [
    "Objective",
    "Rows",
    "build_noise",
    "describe_objective",
    "family_label",
    "is_kl",
    "is_scaled_kl",
    "row_loops",
    "scores",
    "side_by_side",
]
