"""A family, an estimator and a noise distribution, as one loss of hidden vectors."""

from pdlm.objective.configured import (
    as_drawn,
    as_read,
    build_noise,
    calibrates,
    counterpart_family,
    describe_objective,
    describe_teacher,
    family_label,
    finishes_exactly,
    is_kl,
    is_scaled_kl,
    lacks_calibration,
    needs_calibration,
    noise_for,
    noise_label,
    objective_label,
    reads_two_words,
)
from pdlm.objective.objective import Objective
from pdlm.objective.targets import (
    CLEAN,
    NO_WORD,
    Anchor,
    Context,
    Prediction,
    SoftTargets,
    wrong_targets,
)
