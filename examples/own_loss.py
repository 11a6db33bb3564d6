"""A loss of your own: the focal loss of Lin et al. 2017, which discounts easy tokens.

    pdlm train --plugin=examples/own_loss.py --workdir=runs/focal \\
      --config.loss.divergence=focal --config.loss.power=2

`python examples/own_loss.py` tests it.
"""

import jax.numpy as jnp
from jax import Array

import pdlm


def focal(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Returns -(1 - p)^power log p, for the target's probability p."""
    return -((-jnp.expm1(log_prob)) ** power) * log_prob


pdlm.register(pdlm.losses.Family("focal", focal))

if __name__ == "__main__":
    pdlm.testing.check_family("focal")
    logits = jnp.array([2.0, 1.0, 0.0])
    loss = pdlm.losses.exact_loss(logits, 0, divergence="focal", power=2.0)
    print(f"focal passes. It gives {loss:.4f} where kl gives {pdlm.losses.kl_loss(logits, 0):.4f}.")
