"""A student's loss against all of a teacher's distribution, or against its top k words."""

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

STUDENT, TEACHER = np.array([0.7, -1.25, 2.5, 0.125, -0.5]), np.array([1.5, 0.25, -1.0, 2.0, -3.0])
IDS = np.array([3, 0])
LOG_PROBS = (TEACHER - np.log(np.exp(TEACHER).sum()))[IDS]
# For each divergence, pairs of powers at and around its limits.
ONE_POWER = [(t, 0.0) for t in (0.5, 0.999, 1.0, 1 + 1e-7, 2.0)]
SHARES = [(share, 0.0) for share in (1e-3, 0.1, 0.5, 0.9, 0.99)]
WITH_SHARE = ["jsd", "skew_kl", "skew_reverse_kl"]
POWERS = dict.fromkeys(calls.SOFT, ONE_POWER) | {
    **dict.fromkeys(WITH_SHARE, SHARES),
    "reverse_kl": [(1.0, 0.0)],
    "alpha_beta": [(0.2, 0.7), (1.0, 0.0), (0.0, 1.0), (1e-7, 1.0), (0.5, -0.5), (0.0, 0.0)],
}
every_divergence = pytest.mark.parametrize(
    "divergence",
    [
        "kl",
        "alpha_beta",
        "reverse_kl",
        "jsd",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("alpha", "beta", "gamma")),
        *(pytest.param(x, marks=pytest.mark.slow) for x in WITH_SHARE[1:]),
    ],
)
precisions = pytest.mark.parametrize(("wide", "tolerance"), [(False, 1e-4), (True, 1e-9)])


def defined(divergence, a, b, power, second_power):
    if divergence == "alpha_beta":
        return definitions.alpha_beta(a, b, power, second_power)
    if divergence == "reverse_kl":
        return definitions.divergence("kl", b, a, power)
    if divergence in WITH_SHARE:
        return definitions.with_share(divergence, a, b, power)
    return definitions.divergence(divergence, a, b, power)


def full(divergence, student, teacher, power, second_power, temperature=1.0, where=None):
    powers = {"divergence": divergence, "power": power, "second_power": second_power}
    return losses.distillation_loss(
        student, teacher, **powers, temperature=temperature, where=where
    )


def top_k(
    divergence, student, log_probs, power, second_power, temperature=1.0, *, ids=IDS, where=None
):
    powers = {"divergence": divergence, "power": power, "second_power": second_power}
    return losses.top_k_distillation_loss(
        student, ids, log_probs, **powers, temperature=temperature, where=where
    )


@functools.cache
def with_slopes(function, divergence):
    def total(floats, **others):
        return function(divergence, *floats, **others).sum()

    return jax.jit(jax.value_and_grad(total))


@pytest.mark.device
@every_divergence
@precisions
def test_value_and_gradients_match_the_definition(divergence, wide, tolerance):
    def definition(x):
        b, a = (definitions.softmax([s / x[12] for s in side]) for side in (x[:5], x[5:10]))
        return x[12] ** 2 * defined(divergence, a, b, *x[10:12])

    for powers in POWERS[divergence]:
        point = (STUDENT, TEACHER, *powers, 1.7)
        with jax.enable_x64(wide):
            value, slopes = with_slopes(full, divergence)(point)
        expected = np.r_[definitions.value_and_gradient(definition, np.r_[point])]
        np.testing.assert_allclose(np.r_[value, *slopes], expected, tolerance, tolerance)


@pytest.mark.device
@every_divergence
@precisions
def test_top_k_matches_the_definition(divergence, wide, tolerance):
    def definition(x):
        b, a = [definitions.softmax(x[:5])[i] for i in IDS], [mp.exp(y) for y in x[5:7]]
        a, b = (definitions.softmax([mp.log(p) / x[9] for p in [*y, 1 - sum(y)]]) for y in (a, b))
        return x[9] ** 2 * defined(divergence, a, b, *x[7:9])

    for powers in POWERS[divergence]:
        point = (STUDENT, LOG_PROBS, *powers, 1.7)
        with jax.enable_x64(wide):
            value, slopes = with_slopes(top_k, divergence)(point)
        expected = np.r_[definitions.value_and_gradient(definition, np.r_[point])]
        np.testing.assert_allclose(np.r_[value, *slopes], expected, tolerance, tolerance)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_hand_worked_values(self):
        # log 2 - H(3/4), and then the kl of (1/2, 1/2) from (1/4, 3/4).
        got = self.variant(losses.distillation_loss)(np.zeros(2), np.log([0.75, 0.25]))
        assert got == pytest.approx(0.130812, abs=1e-6)
        got = self.variant(losses.top_k_distillation_loss)(np.zeros(4), IDS[:1], np.log([0.5]))
        assert got == pytest.approx(0.143841, abs=1e-6)

    @chex.variants(with_jit=True)
    @pytest.mark.slow
    def test_finite_differences_at_the_limits(self):
        with jax.enable_x64(True):
            for function, teacher in [(full, TEACHER), (top_k, LOG_PROBS)]:
                for divergence, *powers in [("gamma", 1.0, 0.0), ("alpha_beta", 0.0, 1.0)]:
                    point = tuple(map(jnp.asarray, (STUDENT, teacher, *powers)))
                    loss = self.variant(functools.partial(function, divergence))
                    chex.assert_numerical_grads(loss, point, order=1, atol=1e-6, rtol=1e-6)


@every_divergence
@given(teacher=st.lists(st.floats(-6, 6), min_size=5, max_size=5).map(np.array))
def test_the_best_student_is_the_teacher(divergence, teacher):
    log_probs = (teacher - np.log(np.exp(teacher).sum()))[IDS]
    with jax.enable_x64(True):
        for function, rest in [
            (full, (teacher, 0.4, 0.7, 1.7)),
            (top_k, (log_probs, 0.4, 0.7, 1.7)),
        ]:
            value, slopes = with_slopes(function, divergence)((teacher + 3, *rest))
            assert abs(value) < 1e-9 and np.abs(slopes[0]).max() < 1e-7
            assert with_slopes(function, divergence)((STUDENT, *rest))[0] > -1e-12


@pytest.mark.slow
@every_divergence
@pytest.mark.parametrize("function", [full, top_k])
@pytest.mark.parametrize("padding", [np.nan, -np.inf])
def test_where_masks_a_padded_teacher_row(function, divergence, padding):
    teacher, ids = (TEACHER, {}) if function is full else (LOG_PROBS, {"ids": IDS})
    expected, wanted = with_slopes(function, divergence)((STUDENT, teacher, 0.4, 0.7))
    rows = [np.stack([x, np.full_like(x, padding)]) for x in (STUDENT, teacher)]
    ids = {name: np.stack([x, [-100, -100]]) for name, x in ids.items()}
    run = functools.partial(with_slopes(function, divergence), (*rows, 0.4, 0.7), **ids)

    value, slopes = run(where=np.array([True, False]))
    padded = [np.stack([x, 0 * x]) for x in wanted[:2]]
    chex.assert_trees_all_close((value, *slopes), (expected, *padded, *wanted[2:]), atol=1e-5)
    if function is full or np.isnan(padding):  # A top k of nothing has only its rest.
        assert np.isnan(run(where=np.array([True, True]))[0])


@every_divergence
def test_a_word_that_both_rule_out_drops_out_at_any_temperature(divergence):
    expected, _ = with_slopes(full, divergence)((STUDENT[1:], TEACHER[1:], 0.4, 0.7, 3.0))
    both = [np.r_[-np.inf, x[1:]] for x in (STUDENT, TEACHER)]
    value, slopes = with_slopes(full, divergence)((*both, 0.4, 0.7, 3.0))
    assert value == pytest.approx(float(expected), rel=1e-5)
    chex.assert_tree_all_finite(slopes)


@pytest.mark.slow
@pytest.mark.parametrize("powers", [(1.0, 0.0), (0.0, 1.0)], ids=["kl", "reverse"])
@pytest.mark.parametrize("rounding", [-2e-7, 0, 2e-7])
def test_a_rest_that_is_only_rounding_is_never_infinite(powers, rounding):
    every = np.asarray(jax.nn.log_softmax(TEACHER)) + rounding
    run = with_slopes(top_k, "alpha_beta")
    value, _ = run((STUDENT, every, *powers), ids=np.arange(5))
    assert value == pytest.approx(float(full("alpha_beta", STUDENT, TEACHER, *powers)), rel=1e-5)
    chex.assert_tree_all_finite(run((STUDENT, np.log([0.5, 0.5]) + rounding, *powers)))


@pytest.mark.parametrize("rounding", [-2e-7, 2e-7])
def test_the_top_k_of_all_words_is_the_whole_teacher_at_a_high_temperature(rounding):
    every = np.asarray(jax.nn.log_softmax(TEACHER)) + rounding
    value, _ = with_slopes(top_k, "jsd")((STUDENT, every, 0.3, 0.0, 8.0), ids=np.arange(5))
    assert value == pytest.approx(float(full("jsd", STUDENT, TEACHER, 0.3, 0, 8.0)), rel=1e-3)


def test_a_students_tiny_rest_is_not_rounded_away():
    student = np.array([0.0, -40.0])
    got = top_k("kl", student, np.log([0.5]), 1, 0, ids=np.array([0]))
    assert got == pytest.approx(20 - np.log(2))


@pytest.mark.parametrize("third", [-1, 5, 3], ids=["negative", "too high", "repeated"])
def test_an_odd_id_is_padding_without_a_probability_and_nan_with_one(third):
    def loss(log_prob):
        return top_k("beta", STUDENT, np.r_[LOG_PROBS, log_prob], 1.5, 0, ids=np.r_[IDS, third])

    assert loss(-np.inf) == pytest.approx(float(top_k("beta", STUDENT, LOG_PROBS, 1.5, 0)))
    assert np.isnan(loss(-5.0))


def test_log_probabilities_that_were_once_bfloat16_may_sum_to_a_little_over_one():
    for powers in [(1, 0), (0, 1)]:
        assert np.isfinite(top_k("alpha_beta", STUDENT, np.log([0.9, 0.105]), *powers))


def test_logits_in_place_of_log_probabilities_give_nan():
    assert np.isnan(top_k("kl", STUDENT, TEACHER[IDS], 1, 0))


def test_half_precision_is_reduced_in_float32():
    student, teacher = (jnp.asarray(x, jnp.bfloat16) for x in (STUDENT, TEACHER))  # both exactly
    got = losses.distillation_loss(student.at[0].set(0.75), teacher)
    assert got.dtype == top_k("kl", student, jnp.bfloat16(LOG_PROBS), 1, 0).dtype == jnp.float32
    assert got == pytest.approx(float(losses.distillation_loss(np.r_[0.75, STUDENT[1:]], TEACHER)))


def test_a_family_of_your_own_distils_with_its_soft_loss():
    def total_variation(log_a, log_b, power):
        return jnp.abs(jnp.exp(log_a) - jnp.exp(log_b)).sum(-1) / 2

    family = losses.Family(
        "tv", lambda log_p, *_: -jnp.expm1(log_p), has_power=False, soft_loss=total_variation
    )
    got = losses.distillation_loss(np.zeros(2), np.log([0.9, 0.1]), divergence=family)
    assert got == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        (full, ("kl", STUDENT, TEACHER[1:], 1, 0), {}, "teacher_logits must have the shape"),
        (full, ("kl", STUDENT, TEACHER, 1, 0), {"temperature": 0}, "temperature must be"),
        (full, ("kl", STUDENT, TEACHER, 1, 0), {"where": np.ones(5)}, "where has the shape"),
        (full, ("gce", STUDENT, TEACHER, 0, 0), {}, "no loss for soft targets"),
        (full, ("delta", STUDENT, TEACHER, 1, 0), {}, "gamma, gce, alpha_beta"),
        (full, ("beta", STUDENT, TEACHER, 0, 0), {}, "power must be a finite number above 0"),
        (full, ("alpha_beta", STUDENT, TEACHER, 0, np.nan), {}, "second_power must be"),
        (top_k, ("kl", STUDENT, LOG_PROBS, 1, 0, -1), {}, "temperature must be"),
        (top_k, ("kl", STUDENT, LOG_PROBS[None], 1, 0), {}, "teacher_log_probs must have"),
        (top_k, ("kl", STUDENT, LOG_PROBS, 1, 0), {"ids": IDS[1:]}, "teacher_ids must have"),
        (top_k, ("kl", STUDENT, LOG_PROBS, 1, 0), {"ids": LOG_PROBS}, "teacher_ids must be int"),
    ],
)
def test_a_bad_argument_is_named(function, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments, **options)
