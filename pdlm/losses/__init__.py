"""Power divergences as losses: pure functions of arrays.

Pick a family for what it does to training:

======  ==========================================================  ===========
family  what it is for                                              calibrate?
======  ==========================================================  ===========
kl      maximum likelihood, the baseline                            no
alpha   above 1, stresses the tokens that the model finds unlikely  yes
beta    above 1, discounts them, and so resists corrupted targets   no
gamma   above 1, flattens the model: cross-entropy at a temperature yes
======  ==========================================================  ===========

Then pick how to compute it: exactly (`kl_loss` and its siblings, or `fused_loss`
from hidden vectors), or from noise samples (`sampled_softmax_loss` and its
siblings). Alpha and gamma do not learn the data distribution itself, so read such a
model through `calibrate_logits`.

Every function works under `jax.jit`, `jax.vmap` and `jax.grad`, over the power too.
Half-precision inputs give a float32 loss, and float64 stays float64.

Reference: Labeau and Cohen, "Experimenting with Power Divergences for Language
Modeling", EMNLP 2019.
"""

from pdlm.losses._binary import blackout_loss, nce_loss, negative_sampling_loss
from pdlm.losses._calibration import calibrate_logits, counterpart_perplexity
from pdlm.losses._exact import alpha_loss, beta_loss, gamma_loss, kl_loss
from pdlm.losses._families import DIVERGENCES, ESTIMATORS
from pdlm.losses._fused import fused_loss
from pdlm.losses._sampled import importance_loss, sampled_softmax_loss, self_normalized_loss
from pdlm.losses._soft import alpha_divergence, beta_divergence, gamma_divergence, kl_divergence

__all__ = [
    "DIVERGENCES",
    "ESTIMATORS",
    "alpha_divergence",
    "alpha_loss",
    "beta_divergence",
    "beta_loss",
    "blackout_loss",
    "calibrate_logits",
    "counterpart_perplexity",
    "fused_loss",
    "gamma_divergence",
    "gamma_loss",
    "importance_loss",
    "kl_divergence",
    "kl_loss",
    "nce_loss",
    "negative_sampling_loss",
    "sampled_softmax_loss",
    "self_normalized_loss",
]
