"""jsd and the skewed kls. `test_distillation.py` has the checks that all divergences share."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdlm import losses
from tests.losses import definitions

FAMILIES = ["jsd", "skew_kl", "skew_reverse_kl"]
every_family = pytest.mark.parametrize("family", FAMILIES)
STUDENT, TEACHER = np.random.default_rng(0).normal(0, 2, size=(2, 2, 3, 7))
COUNTS = np.array([[True, True, False], [False, True, True]])


def total(family, student, teacher, share, **options):
    return losses.distillation_loss(
        student, teacher, divergence=family, power=share, **options
    ).sum()


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_the_definitions_hold_with_zeros_and_masks(self):
        # Word 0 is ruled out by the student, word 1 by the teacher, and word 2 by both.
        student = np.array([[-np.inf, 0.5, -np.inf, 1.0, -2.0], [np.nan] * 5])
        teacher = np.array([[0.25, -np.inf, -np.inf, -1.0, 3.0], [np.nan] * 5])

        def definition(family, x):
            p = definitions.softmax([-math.inf, x[0], -math.inf, x[1], x[2]])
            a = definitions.softmax([x[3], -math.inf, -math.inf, x[4], x[5]])
            return definitions.with_share(family, a, p, x[6])

        for family in FAMILIES:
            loss = functools.partial(total, family, where=np.array([True, False]))
            with jax.enable_x64(True):
                run = self.variant(jax.value_and_grad(loss, (0, 1, 2)))
                value, (d_student, d_teacher, d_share) = run(student, teacher, 0.3)
            point = [*student[0, [1, 3, 4]], *teacher[0, [0, 3, 4]], 0.3]
            wanted, slopes = definitions.value_and_gradient(
                functools.partial(definition, family), point
            )
            expected = np.zeros((2, 2, 5))
            expected[0, 0, [1, 3, 4]] = slopes[:3]
            expected[1, 0, [0, 3, 4]] = slopes[3:6]
            np.testing.assert_allclose([value, d_share], [wanted, slopes[6]], 1e-9)
            np.testing.assert_allclose([d_student, d_teacher], expected, 1e-9, 1e-12)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("jsd", -0.25 * math.log(0.25) - 0.75 * math.log(0.75)),
        ("skew_kl", math.log(4)),
        ("skew_reverse_kl", math.log(4)),
    ],
)
def test_models_without_a_word_in_common_are_a_finite_way_apart(family, expected):
    got = total(family, np.array([0, -np.inf]), np.array([-np.inf, 0]), 0.25)
    assert got == pytest.approx(expected)


@every_family
@pytest.mark.parametrize("share", [0, 1, -0.1, 1.5, math.nan])
def test_a_share_outside_its_range_is_refused_by_name(family, share):
    with pytest.raises(ValueError, match=f"power must be .* above 0 and below 1 for {family},"):
        jax.eval_shape(lambda: total(family, STUDENT, TEACHER, share))


@every_family
def test_a_share_is_needed_and_so_is_a_teacher(family):
    with pytest.raises(ValueError, match=f"'{family}' needs power="):
        jax.eval_shape(lambda: total(family, STUDENT, TEACHER, None))
    with pytest.raises(ValueError, match=f"'{family}' needs soft targets"):
        losses.exact_loss(np.zeros(3), 0, divergence=family, power=0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*trl.experimental")
@pytest.mark.parametrize("temperature", [1.0, 2.0])
@pytest.mark.parametrize(
    ("beta", "options"),
    [
        *((beta, {"divergence": "jsd", "power": beta}) for beta in (0.1, 0.5, 0.9)),
        # The formula is 0 at both ends. There TRL takes kl, and reverse kl.
        (0, {"divergence": "kl"}),
        (1, {"divergence": "reverse_kl"}),
    ],
)
def test_jsd_has_the_value_and_the_gradient_of_trl(beta, options, temperature):
    import torch
    from trl.experimental.gkd import GKDTrainer

    student = torch.tensor(STUDENT, requires_grad=True)
    labels = torch.tensor(np.where(COUNTS, 0, -100))
    theirs = GKDTrainer.generalized_jsd_loss(
        student, torch.tensor(TEACHER), labels, beta=beta, temperature=temperature
    )
    theirs.backward()

    def ours(logits):
        each = losses.distillation_loss(
            logits, TEACHER, **options, temperature=temperature, where=COUNTS
        )
        return each.sum() / COUNTS.sum() / temperature**2  # TRL has no factor T².

    value, slopes = jax.value_and_grad(ours)(jnp.asarray(STUDENT))
    assert value == pytest.approx(theirs.item(), rel=1e-5)  # It computes in float32.
    np.testing.assert_allclose(slopes, student.grad, rtol=1e-4, atol=1e-6)
