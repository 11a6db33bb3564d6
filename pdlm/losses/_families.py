"""The `Family` record, and the built-in families."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid
from jax.typing import ArrayLike, DTypeLike

from pdlm import registry
from pdlm.errors import PluginError
from pdlm.losses import _measures
from pdlm.losses._arguments import require_shape
from pdlm.losses._math import (
    RULED_OUT,
    expm1_over,
    exponential_mean,
    log1p_over,
    logsumexp,
    rule_out,
)

# A log-probability that float32 cannot tell from certainty, but whose negative powers are finite.
_ALMOST_CERTAIN = -1e-20
# What a loss is traced on, to check its shape.
SOME_TOKENS = jax.ShapeDtypeStruct((8,), jnp.float32)
SOME_POWER = jax.ShapeDtypeStruct((), jnp.float32)


@dataclasses.dataclass(frozen=True)
class Family(registry.Part):
    """A family of losses, with one loss for each power. Every estimator and model can use it.

    It is a function of two numbers for each token: `log_prob`, the target's log-probability, and
    `log_mass`, the log of the sum of all probabilities raised to the power. An estimator only
    decides how to get them.

    >>> from pdlm import losses
    >>> def focal(log_prob, log_mass, power):
    ...     return -((-jnp.expm1(log_prob)) ** power) * log_prob
    >>> family = losses.Family("focal", focal)
    >>> print(f"{losses.exact_loss(jnp.zeros(2), 0, divergence=family, power=2.0):.4f}")
    0.1733

    Pass the record itself as `divergence=`, or give it to `pdlm.register` and use its name.
    `pdlm.testing.check_family` tests it. For a loss that needs more than these two numbers, see
    `LogitsFamily` and `RecordFamily`.

    Attributes:
        name: Its value of `loss.divergence`.
        loss: `loss(log_prob, log_mass, power)`, which returns one loss a token, in the shape of
            `log_prob`. The power is a scalar that may be traced.
        has_power: False if `loss` ignores the power. A sweep then runs it once.
        power_range: The power must lie strictly between these two bounds.
        is_kl_at_one: Whether power 1 gives kl. A sweep then runs kl in its place.
        calibration: `calibration(power)` is the factor c on the logits that makes them estimate
            the data distribution p, for a family whose best model is proportional to p^(1/c).
            By default the calibrated model is the raw one.
        counterpart: `counterpart(mean_loss, power)` is the size of the uniform distribution with
            that loss. By default it is found by bisection.
        ignores_scale: Whether the loss is the same for unnormalised probabilities, which saves
            computing their sum.
        binary_loss: `binary_loss(target_logits, noise_logits, kept, power)` replaces the sum of
            `loss` over a binary estimator's decisions, for a family that is no such sum. `kept`
            is false for the samples that are masked.
        soft_loss: `soft_loss(log_a, log_b, power)` is the divergence from a teacher's
            distribution a to a student's b, summed over the last axis. It lets
            `distillation_loss` take the family. A probability of 0 comes as a log of -1e30.
        guarded: Shields `loss` from the edges of its domain. A `log_prob` of exactly 0 becomes
            -1e-20, so that (1 - p)^t has a gradient. So does an estimate above 0 at which `loss`
            is NaN, which only `self_normalized` can give. Turn this off only if `loss` is smooth
            everywhere, and is 0 for a perfect model.
    """

    field: ClassVar[str] = "loss.divergence"
    # Subclasses differ in these.
    loss_arguments: ClassVar[tuple[str, ...]] = ("log_prob", "log_mass", "power")
    has_hard_loss: ClassVar[bool] = True  # False if it needs a teacher
    has_second_power: ClassVar[bool] = False
    is_exact_only: ClassVar[bool] = False  # True if samples cannot estimate it
    is_per_record: ClassVar[bool] = False

    loss: Callable[[Array, Array, Array], Array]
    _: dataclasses.KW_ONLY
    has_power: bool = True
    power_range: tuple[float, float] = (0.0, math.inf)
    is_kl_at_one: bool = False
    calibration: Callable[[Array], Array] | None = None
    counterpart: Callable[[Array, Array], Array] | None = None
    ignores_scale: bool = False
    binary_loss: Callable[[Array, Array, Array, Array], Array] | None = None
    soft_loss: Callable[[Array, Array, Array], Array] | None = None
    guarded: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        registry.require_arguments(self, self.loss, *self.loss_arguments)
        if self.calibration is not None:
            registry.require_arguments(self, self.calibration, "power")
        if self.counterpart is not None:
            registry.require_arguments(self, self.counterpart, "mean_loss", "power")
        if self.soft_loss is not None:
            registry.require_arguments(self, self.soft_loss, "log_a", "log_b", "power")
        bounds = self.power_range
        if not (isinstance(bounds, tuple) and len(bounds) == 2 and bounds[0] < bounds[1]):
            raise PluginError(
                f"{self.field}={self.name} has power_range={bounds!r}. Give a tuple (low, high)."
            )

    @property
    def is_kl(self) -> bool:
        """Whether it is kl at every power: the baseline that the others are compared with."""
        return self.is_kl_at_one and not self.has_power

    @property
    def is_power_a_share(self) -> bool:
        """Whether its power lies between 0 and 1, as that of jsd does."""
        return self.power_range == (0, 1)

    def __call__(self, log_prob: Array, log_mass: Array, power: Array) -> Array:
        """Returns `loss` of these arguments, guarded and with its shape checked."""
        if self.guarded:
            unguarded = self._call_loss(*jax.lax.stop_gradient((log_prob, log_mass, power)))
            is_outside = (log_prob > 0) & jnp.isnan(unguarded)
            log_prob = jnp.where(is_outside, _ALMOST_CERTAIN, short_of_certain(log_prob))
        return self._call_loss(log_prob, log_mass, power)

    def check_shape(self, words: int) -> None:
        """Traces `loss` for a vocabulary of that size, and refuses a result of the wrong shape."""
        if self.has_hard_loss:
            jax.eval_shape(self._call_loss, SOME_TOKENS, SOME_TOKENS, SOME_POWER)

    def _call_loss(self, log_prob: Array, log_mass: Array, power: Array) -> Array:
        return check_token_losses(self, self.loss(log_prob, log_mass, power), log_prob.shape)


def short_of_certain(log_prob: Array) -> Array:
    """Returns a log-probability that is never exactly 0."""
    is_certain = jnp.abs(log_prob) < -_ALMOST_CERTAIN / 2
    return jnp.where(is_certain, log_prob + _ALMOST_CERTAIN, log_prob)


def check_token_losses(
    part: registry.Part, loss: object, shape: tuple[int, ...], unit: str = "token"
) -> Array:
    """Returns what a part computed, or refuses it unless it is floats of the tokens' shape."""
    if not isinstance(loss, jax.Array):
        found = f"a {type(loss).__name__}"
    elif loss.shape != shape:
        found = f"the shape {loss.shape}"
    elif not jnp.issubdtype(loss.dtype, jnp.floating):
        found = f"values of type {loss.dtype}"
    else:
        return loss
    raise registry.plugin_error(
        part,
        f"returned {found} for {unit}s of shape {shape}. Return a JAX array with one loss for "
        f"each {unit}, and take no sum or mean.",
    )


def divergence_or_kl(divergence: str | Family | None, *powers: ArrayLike | None) -> str | Family:
    """Returns a `divergence=` argument, which is kl if it and its powers are all left out."""
    if divergence is not None:
        return divergence
    if any(power is not None for power in powers):
        raise ValueError(
            "a power is given without its family, and the default, kl, has no power: "
            'add divergence=, such as "gce" or "beta"'
        )
    return "kl"


def require_power(family: Family, power: ArrayLike | None) -> ArrayLike:
    """Returns a `power=` argument, which only a family without a power may leave out."""
    if power is not None:
        return power
    if family.has_power:
        raise ValueError(f"divergence {family.name!r} needs power=, {power_rule(family)}")
    return 1.0


def as_family(divergence: str | Family | None, power: ArrayLike | None = None) -> Family:
    """Returns the family that `divergence=` means beside `power=`, or raises `ValueError`."""
    family = Family.from_argument("divergence", divergence_or_kl(divergence, power))
    if not family.has_hard_loss:
        raise ValueError(f"divergence {family.name!r} needs soft targets: see distillation_loss")
    return family


def power_rule(family: Family) -> str:
    """Returns the family's range of powers in words, such as "a finite number above 0"."""
    low, high = family.power_range
    limits = []
    if math.isfinite(low):
        limits.append(f"above {low:g}")
    if math.isfinite(high):
        limits.append(f"below {high:g}")
    return f"a finite number {' and '.join(limits)}".strip()


def allows_power(family: Family, power: float) -> bool:
    """Returns whether a power is in the family's range."""
    low, high = family.power_range
    return bool(low < power < high)


def check_power(family: Family, power: ArrayLike | None, dtype: DTypeLike) -> Array:
    """Returns the power as a scalar array. One that is on the host must be in range."""
    power = require_power(family, power)
    t = jnp.asarray(power, dtype)
    require_shape("power", t, (), "as it is one number (use jax.vmap for several)")
    if not isinstance(power, jax.Array) and not allows_power(family, power):  # type: ignore[arg-type]
        raise ValueError(f"power must be {power_rule(family)} for {family.name}, not {power}")
    return t


def softmax_loss(
    divergence: str | Family | None,
    power: ArrayLike | None,
    target: Array,
    log_sum: Callable[[Array | float], Array],
) -> Array:
    """Returns a family's loss from the target's score and `log_sum(u)` = log Σ exp(u · scores)."""
    family = as_family(divergence, power)
    t = check_power(family, power, target.dtype)
    if family.ignores_scale:
        return family(target, log_sum(t), t)
    log_z = log_sum(1.0)
    return family(target - log_z, log_sum(t) - t * log_z, t)


def _kl(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Returns the negative log-likelihood."""
    del log_mass, power
    return -log_prob


def _alpha(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Returns the alpha-divergence from a one-hot target."""
    del log_mass
    return -expm1_over(log_prob, 1 - power) / power


def _beta(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Returns the beta-divergence from a one-hot target."""
    return -expm1_over(log_prob, power - 1) + jnp.expm1(log_mass) / power


def _gamma(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Returns the gamma-divergence from a one-hot target."""
    return log_mass / power - log_prob


def _gce(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Returns the generalised cross-entropy."""
    del log_mass
    return -expm1_over(log_prob, 1 - power)


def _binary_gamma(target: Array, noise: Array, kept: Array, t: Array) -> Array:
    """Returns gamma's binary loss. It is no sum: each of its two terms couples all candidates."""
    right = log_sigmoid(-noise)
    log_n = jnp.log(kept.sum(-1).astype(noise.dtype))
    data_mass = jnp.logaddexp(t * log_sigmoid(target), logsumexp(t * log_sigmoid(noise)))
    noise_mass = jnp.logaddexp(t * log_sigmoid(-target), logsumexp(t * rule_out(right, kept)))
    typical = exponential_mean(right, jnp.where(kept, -log_n[..., None], RULED_OUT), t - 1)
    return _gamma(log_sigmoid(target), data_mass, t) + _gamma(typical, noise_mass - log_n, t)


def _root(x: Array, a: Array) -> Array:
    """Returns (1 + a x)^(1/a), or infinity where the base is not positive."""
    return jnp.where(a * x <= -1, jnp.inf, jnp.exp(log1p_over(x, a)))


def _soft_gce(log_a: Array, log_b: Array, t: Array) -> Array:
    """Returns t times the alpha-divergence. At t ≤ 0 that is no divergence."""
    return jnp.where(t > 0, t * _measures.alpha(log_a, log_b, t), jnp.nan)


def _no_hard_loss(log_prob: Array, log_mass: Array, power: Array) -> Array:
    raise ValueError("this family needs soft targets: see distillation_loss")


class _SoftOnly(Family):
    has_hard_loss = False
    is_exact_only = True


class _TwoPowers(_SoftOnly):
    has_second_power = True


def _with_share(name: str, soft_loss: Callable[[Array, Array, Array], Array]) -> Family:
    """Returns a family whose power is a share in a mixture of the teacher and the student."""
    return _SoftOnly(name, _no_hard_loss, power_range=(0.0, 1.0), soft_loss=soft_loss)


KL = Family(
    "kl",
    _kl,
    has_power=False,
    is_kl_at_one=True,
    counterpart=lambda loss, t: jnp.exp(loss),
    soft_loss=_measures.kl,
    guarded=False,
)
ALPHA = Family(
    "alpha",
    _alpha,
    is_kl_at_one=True,
    calibration=lambda t: t,
    counterpart=lambda loss, t: _root(t * loss, t - 1),
    soft_loss=_measures.alpha,
    guarded=False,
)
BETA = Family(
    "beta",
    _beta,
    is_kl_at_one=True,
    counterpart=lambda loss, t: _root(t * loss, 1 - t),
    soft_loss=_measures.beta,
    guarded=False,
)
GAMMA = Family(
    "gamma",
    _gamma,
    is_kl_at_one=True,
    calibration=lambda t: t,
    counterpart=lambda loss, t: jnp.exp(t * loss),
    ignores_scale=True,
    binary_loss=_binary_gamma,
    soft_loss=_measures.gamma,
    guarded=False,
)
GCE = Family(
    "gce",
    _gce,
    power_range=(-math.inf, math.inf),
    is_kl_at_one=True,
    calibration=lambda t: jnp.where(t > 0, t, 1),  # Nothing undoes a point mass.
    counterpart=lambda loss, t: _root(loss, t - 1),
    soft_loss=_soft_gce,
    guarded=False,
)
ALPHA_BETA = _TwoPowers("alpha_beta", _no_hard_loss, power_range=(-math.inf, math.inf))
REVERSE_KL = _SoftOnly("reverse_kl", _no_hard_loss, has_power=False, soft_loss=_measures.reverse_kl)
JSD = _with_share("jsd", _measures.jsd)
SKEW_KL = _with_share("skew_kl", _measures.skew_kl)
SKEW_REVERSE_KL = _with_share("skew_reverse_kl", _measures.skew_reverse_kl)
FAMILIES = (KL, ALPHA, BETA, GAMMA, GCE, ALPHA_BETA, REVERSE_KL, JSD, SKEW_KL, SKEW_REVERSE_KL)
