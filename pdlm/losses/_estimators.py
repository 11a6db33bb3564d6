"""The built-in estimators."""

from pdlm.losses._binary import blackout_loss, nce_loss, negative_sampling_loss
from pdlm.losses._estimator import Estimator
from pdlm.losses._sampled import importance_loss, sampled_softmax_loss, self_normalized_loss

EXACT = Estimator("exact", None, calibrates_with_log_q=False)

BUILT_IN_ESTIMATORS = (
    EXACT,
    Estimator("sampled_softmax", sampled_softmax_loss, counts_target=True),
    Estimator(
        "self_normalized",
        self_normalized_loss,
        caution="self_normalized is unbounded below. If the model worsens, raise loss.samples.",
    ),
    Estimator(
        "importance",
        importance_loss,
        needs_target_log_q=False,
        masks_hits=True,
        counts_target=True,
        calibrates_with_log_q=False,
    ),
    Estimator("nce", nce_loss, normalizes=False, is_binary=True),
    Estimator("blackout", blackout_loss, is_binary=True),
    Estimator(
        "negative_sampling",
        negative_sampling_loss,
        needs_target_log_q=False,
        needs_noise_log_q=False,
        normalizes=False,
        is_binary=True,
        is_separable=True,
        learns_distribution=False,
    ),
)
