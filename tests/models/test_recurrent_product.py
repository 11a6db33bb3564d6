"""Each layout of the recurrent weights gives NumPy's product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdlm.models import recurrent_product as module

pytestmark = pytest.mark.device


def operands(batch, inner, columns, runs=()):
    # Small whole numbers are exact in bfloat16, and their sums in float32.
    rng = np.random.default_rng(0)
    shapes = [(*runs, batch, inner), (*runs, inner, columns)]
    return [rng.integers(-8, 9, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        (module._plain, "bfloat16"),
        (module._weights_first, "bfloat16"),
        (module._weights_first, "float32"),
        (module._by_blocks, "float32"),
    ],
)
def test_each_way_pads_odd_sizes_and_takes_several_runs(way, dtype, axis):
    x, weights = operands(5, 37, 150, runs=(2,))

    def product(x, weights):
        return way((weights.T if axis else weights).astype(dtype), axis)(x)

    np.testing.assert_array_equal(jax.jit(jax.vmap(product))(x, weights), x @ weights)


@pytest.mark.parametrize("batch", [1, 16, 20])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_way_chosen_for_large_weights_is_right(dtype, batch):
    x, weights = operands(batch, 270, 1080)
    product = jax.jit(lambda x, weights: module.recurrent_product(weights, 0, batch)(x))
    np.testing.assert_array_equal(product(x, jnp.asarray(weights, dtype)), x @ weights)
