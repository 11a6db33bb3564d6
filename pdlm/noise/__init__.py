"""Noise distributions for the sampled losses.

Each is built once on the host. The result is a pytree, so it can be passed to a
jitted function, where a draw costs about the same at any vocabulary size.

>>> import jax
>>> noise = unigram([6, 3, 1])
>>> samples = noise.sample(jax.random.key(0), (512,))  # one set for the whole batch
>>> noise.log_prob(samples).shape
(512,)
"""

from pdlm import registry
from pdlm.noise._kinds import BUILT_IN_NOISES, NoiseKind
from pdlm.noise._samplers import (
    Noise,
    bigram,
    distinct,
    from_weights,
    log_uniform,
    trigram,
    uniform,
    unigram,
)
from pdlm.noise._samplers import restore_noise as restore_noise

__all__ = [
    "Noise",
    "NoiseKind",
    "bigram",
    "distinct",
    "from_weights",
    "log_uniform",
    "trigram",
    "uniform",
    "unigram",
]

for _kind in BUILT_IN_NOISES:
    registry.register(_kind)
