"""The product of a batch with the same weights, at every step of a loop.

An accelerator just multiplies. On a CPU these products take a third of an LSTM's time, and their
speed depends on how the weights lie in memory. So the weights are laid out once, before the loop.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pdlm.models.fusion import unfused
from pdlm.models.matmul import matmul
from pdlm.system import compilation

Product = Callable[[Array], Array]

_CACHED_WEIGHTS = 2**18  # So few stay in a core's cache, in any layout.
_LANES = 16  # the float32 values in an AVX-512 register
_CACHE_LINE = 32  # in bfloat16 values


def recurrent_product(weights: Array, axis: int, batch: int) -> Product:
    """Returns a function that contracts `[batch, features]` with that `axis` of the weights.

    It multiplies in the type of the weights, as `matmul` does.
    """
    return _choose(weights, batch)(weights, axis)


def _choose(weights: Array, batch: int) -> Callable[[Array, int], Product]:
    if jax.default_backend() != "cpu" or weights.size <= _CACHED_WEIGHTS or batch == 1:
        return _plain
    wastes_lanes = _LANES < batch < 2 * _LANES
    if weights.dtype == jnp.float32 and wastes_lanes and _reads_blocks_fast():
        return _by_blocks
    return _weights_first


def _reads_blocks_fast() -> bool:
    """Returns false where `_by_blocks` was measured to be the slower way."""
    return jax.__version_info__ >= (0, 12) and "avx512f" in compilation.processor_features()


def _plain(weights: Array, axis: int) -> Product:
    return lambda x: matmul(weights.dtype, x, weights, (1, axis))


def _weights_first(weights: Array, axis: int) -> Product:
    """Computes `(weights @ x.T).T`, since XLA repacks a product's second operand at each call."""
    # AMX reads rows faster if each starts on a cache line.
    multiple = _CACHE_LINE if weights.dtype == jnp.bfloat16 else 1
    rows = _padded(weights, axis, multiple)
    if axis == 0:
        rows = _transposed(rows)

    def product(x: Array) -> Array:
        x = _padded(unfused(x.astype(rows.dtype)), 1, multiple)
        return _transposed(matmul(rows.dtype, rows, x, (1, 1)))

    return product


def _by_blocks(weights: Array, axis: int) -> Product:
    """Computes `x @ weights` by narrow blocks of columns, which XLA reads without repacking.

    `_weights_first` puts the batch in a register's lanes, so a batch of 20 would cost as 32 do.
    """
    inner, columns = weights.shape[axis], weights.shape[1 - axis]
    width = 128 if columns > 1024 else 64
    weights = _padded(weights, 1 - axis, width)
    if axis == 0:
        blocks = weights.reshape(inner, -1, width).swapaxes(0, 1)
    else:
        blocks = weights.reshape(-1, width, inner).swapaxes(1, 2)

    def product(x: Array) -> Array:
        parts = unfused(jnp.broadcast_to(unfused(x), (len(blocks), *x.shape)) @ blocks)
        return unfused(parts.swapaxes(0, 1).reshape(len(x), -1))[:, :columns]

    return product


def _padded(x: Array, axis: int, multiple: int) -> Array:
    """Returns a matrix with zeros added, so that `multiple` divides the length of that axis."""
    widths = [(0, 0), (0, 0)]
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths)


def _transposed(x: Array) -> Array:
    """Returns `x.T`, made in a pass of its own."""
    # Unless the result is flat, XLA only changes its layout, and leaves the work to its readers.
    return unfused(unfused(x).T.ravel()).reshape(x.shape[::-1])
