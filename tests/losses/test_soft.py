"""The divergences between two positive measures."""

import functools

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdlm import losses
from tests.losses import calls, definitions

LOG_A = np.array([0.3, -2.0, -np.inf, 1.0])
LOG_B = np.array([-0.4, 0.5, -1.0, -3.0])

every_family = pytest.mark.parametrize("family", losses.DIVERGENCES)
measures = st.lists(st.floats(-5, 3), min_size=4, max_size=4).map(np.array)
powers = st.floats(0.3, 2.5) | st.just(1.0)
soft = jax.jit(calls.soft, static_argnums=0)


@pytest.mark.device
@every_family
@pytest.mark.parametrize(("wide", "tolerance"), [(False, 1e-4), (True, 1e-9)])
def test_value_and_gradients_match_the_definition(family, wide, tolerance):
    function = jax.jit(jax.value_and_grad(functools.partial(calls.soft, family), (0, 1, 2)))
    for power in (0.5, 0.999, 1.0, 1.00001, 1.1, 2.0):
        with jax.enable_x64(wide):
            value, slopes = function(LOG_A, LOG_B, power)
        expected = definitions.value_and_gradient(
            lambda x: definitions.divergence(
                family, list(map(mp.exp, x[:4])), list(map(mp.exp, x[4:8])), x[8]
            ),
            [*LOG_A, *LOG_B, power],
        )
        np.testing.assert_allclose(
            np.r_[value, *slopes], np.r_[expected], rtol=tolerance, atol=tolerance
        )


@every_family
def test_finite_differences_at_power_one(family):
    with jax.enable_x64(True):
        arguments = (jnp.asarray(LOG_B[::-1]), jnp.asarray(LOG_B), jnp.asarray(1.0))
        chex.assert_numerical_grads(
            functools.partial(soft, family), arguments, order=1, atol=1e-6, rtol=1e-6
        )


@every_family
@given(log_a=measures, log_b=measures, power=powers)
def test_never_negative_and_zero_for_equal_measures(family, log_a, log_b, power):
    with jax.enable_x64(True):
        assert soft(family, log_a, log_b, power) > -1e-10
        assert abs(soft(family, log_a, log_a, power)) < 1e-10


@given(log_a=measures, log_b=measures, power=powers, log_c=st.floats(-2, 2), log_d=st.floats(-2, 2))
def test_scaling_laws_of_table_1(log_a, log_b, power, log_c, log_d):
    laws = {
        "alpha": (log_c, np.exp(log_c)),
        "beta": (log_c, np.exp(power * log_c)),
        "gamma": (log_d, 1),
    }
    with jax.enable_x64(True):
        for family, (b_scale, factor) in laws.items():
            scaled = soft(family, log_a + log_c, log_b + b_scale, power)
            np.testing.assert_allclose(
                scaled, factor * soft(family, log_a, log_b, power), rtol=1e-8, atol=1e-9
            )


@pytest.mark.parametrize(("family", "changes"), [("alpha", True), ("beta", True), ("gamma", False)])
def test_rescaling_the_model_alone_as_in_appendix_a1(family, changes):
    change = abs(soft(family, LOG_A, LOG_B + 1, 1.3) - soft(family, LOG_A, LOG_B, 1.3))
    assert change > 0.1 if changes else change < 1e-5


@every_family
@pytest.mark.parametrize("power", [0.5, 1.0, 2.0])
def test_a_word_that_both_rule_out_is_ignored(family, power):
    function = jax.jit(jax.value_and_grad(functools.partial(calls.soft, family), (0, 1, 2)))
    value, slopes = function(np.r_[LOG_A, -np.inf], np.r_[LOG_B, -np.inf], power)
    assert value == pytest.approx(float(soft(family, LOG_A, LOG_B, power)), rel=1e-5)
    assert all(np.isfinite(x).all() for x in slopes)


def test_mass_that_the_model_misses():
    a, b = np.log([0.5, 0.5]), np.array([0, -np.inf])
    for family, power in [
        ("kl", 1.0),
        ("alpha", 1.0),
        ("alpha", 2.0),
        ("beta", 0.5),
        ("gamma", 0.5),
        ("gamma", 1.0),
    ]:
        assert soft(family, a, b, power) == np.inf
    assert soft("beta", a, b, 2.0) == pytest.approx(0.25)  # half the squared distance
    assert soft("alpha", a, b, 0.5) == pytest.approx(
        2 * ((0.5**0.5 - 1) ** 2 + 0.5)
    )  # twice Hellinger's square


@every_family
def test_a_one_hot_target_gives_the_exact_loss_over_leading_axes(family):
    logits, labels = jax.random.normal(jax.random.key(1), (2, 3, 6)), jnp.arange(6).reshape(2, 3)
    got = soft(family, jnp.log(jax.nn.one_hot(labels, 6)), jax.nn.log_softmax(logits), 1.4)
    np.testing.assert_allclose(got, calls.exact(family, logits, labels, 1.4), rtol=1e-4)
