"""Contract tests for a family, an estimator or a model of your own.

Each is one call, which raises `AssertionError` with the broken rule in its message. pdlm's own
parts pass the same calls. They need no test framework, and the part need not be registered.

>>> import jax.numpy as jnp
>>> from pdlm import losses
>>> linear = losses.Family("linear", lambda log_prob, log_mass, power: -jnp.expm1(log_prob))
>>> check_family(linear, estimators=["exact"])
"""

from pdlm.testing._losses import check_estimator, check_family
from pdlm.testing._models import check_model

__all__ = ["check_estimator", "check_family", "check_model"]
