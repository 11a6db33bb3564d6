"""The project's one LSTM, with a hand-written backward pass.

Only the recurrent matmul is inside the loop over time. The input matmul and both
weight gradients are each one large matmul outside it.
"""

import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pdlm.models.dropout import drop
from pdlm.models.matmul import matmul

_Carry = tuple[Array, Array]  # a hidden and a cell state, or their gradients, in the loop's layout


class LSTMState(NamedTuple):
    """What one layer carries from step to step, each `[batch, features]`."""

    hidden: Array
    cell: Array


class LSTM(nn.Module):
    """One layer. Gates are in PyTorch's order: input, forget, cell, output.

    With `second_bias` it has PyTorch's two biases, which start at random. Only their sum is used,
    but each takes a whole step and counts in the gradient's norm.
    """

    features: int
    weight_dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    second_bias: bool = False

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        state: LSTMState,
        lengths: Array,
        *,
        reverse: bool = False,
        key: Array | None = None,
    ) -> tuple[Array, LSTMState]:
        """Reads `[time, batch, features]`; returns the outputs and the last state.

        Past a sequence's length its outputs are 0 and its state stands still, so with
        `reverse` it is read from its own end. `key` turns DropConnect on.
        """
        gates, bound = 4 * self.features, 1 / math.sqrt(self.features)
        kernel = self.param("kernel", uniform(bound), (inputs.shape[-1], gates))
        recurrent = self.param("recurrent", uniform(bound), (self.features, gates))
        if self.second_bias:
            bias = self.param("bias", uniform(bound), (gates,))
            bias += self.param("second_bias", uniform(bound), (gates,))
        else:
            bias = self.param("bias", nn.initializers.zeros, (gates,))
        if key is not None:
            recurrent = drop(key, recurrent, self.weight_dropout)

        steps, batch, _ = inputs.shape
        projected = matmul(self.dtype, inputs.reshape(steps * batch, -1), kernel) + bias
        mask = jnp.arange(steps)[:, None] < lengths
        return _recur(
            self.dtype, reverse, recurrent, projected.reshape(steps, batch, gates), state, mask
        )


def lstm_from_zeros(
    name: str, features: int, dtype: DTypeLike, inputs: Array, lengths: Array, reverse: bool
) -> tuple[Array, LSTMState]:
    """Adds an LSTM of that name to the calling module, and runs it from a state of zeros."""
    zeros = jnp.zeros((len(lengths), features), inputs.dtype)
    layer = LSTM(features, dtype=dtype, name=name)
    return layer(inputs, LSTMState(zeros, zeros), lengths, reverse=reverse)


def uniform(bound: float) -> nn.initializers.Initializer:
    """Returns an initializer that draws weights uniformly from ±`bound`."""
    return functools.partial(jax.random.uniform, minval=-bound, maxval=bound)


def _feature_axis() -> int:
    """Returns the axis that holds the features inside the loop.

    On CPUs, `U @ h` is half again as fast as `h @ U` at small batches. Accelerators want the
    long axis last.
    """
    return 0 if jax.default_backend() == "cpu" else 1


def _relayout(x: Array) -> Array:
    """Converts `[..., batch, features]` to the loop's layout, or back."""
    return x if _feature_axis() else x.swapaxes(-1, -2)


def _activate(gates: Array) -> tuple[Array, ...]:
    """Returns the input, forget, cell and output gates after their non-linearities."""
    i, f, g, o = jnp.split(gates, 4, _feature_axis())
    # A sigmoid as a tanh needs no exponential.
    i, f, o = (0.5 * jnp.tanh(0.5 * x) + 0.5 for x in (i, f, o))
    return i, f, jnp.tanh(g), o


def _forward(
    dtype: DTypeLike,
    reverse: bool,
    recurrent: Array,
    projected: Array,
    state: LSTMState,
    mask: Array,
) -> tuple[tuple[Array, LSTMState], tuple[Array, ...]]:
    """Returns the outputs and the last state, and then what the backward pass needs.

    `projected` is the input's share of the gates. `mask` is false past a sequence's length.
    """
    features, weights = len(recurrent), recurrent.astype(dtype)
    features_last = _feature_axis() == 1
    if not features_last:
        # Gate by gate, XLA transposes in one pass; a plain `.T` takes two.
        weights = weights.reshape(features, 4, -1).transpose(1, 2, 0).reshape(-1, features)

    def step(carry: _Carry, inputs: tuple[Array, Array]) -> tuple[_Carry, tuple[Array, ...]]:
        h, c = carry
        from_input, is_real = inputs
        from_state = matmul(dtype, h, weights) if features_last else matmul(dtype, weights, h)
        gates = from_input + from_state
        i, f, g, o = _activate(gates)
        new_c = f * c + i * g
        new_h = o * jnp.tanh(new_c)
        next_h, next_c = jnp.where(is_real, new_h, h), jnp.where(is_real, new_c, c)
        return (next_h, next_c), (next_h, gates, c)

    start = (_relayout(state.hidden), _relayout(state.cell))
    (h, c), (hs, gates, cells) = jax.lax.scan(
        step, start, (_relayout(projected), _relayout(mask[..., None])), reverse=reverse
    )
    hs = _relayout(hs)
    first = state.hidden[None]
    previous_hs = jnp.concatenate([hs[1:], first] if reverse else [first, hs[:-1]])
    outputs = jnp.where(mask[..., None], hs, 0)
    return (outputs, LSTMState(_relayout(h), _relayout(c))), (
        recurrent,
        previous_hs,
        gates,
        cells,
        mask,
    )


def _backward(
    dtype: DTypeLike, reverse: bool, saved: tuple[Array, ...], cotangents: tuple[Array, LSTMState]
) -> tuple[Array, Array, LSTMState, None]:
    """Returns the gradients of `_recur`'s arrays. A name `d_x` is the gradient of `x`."""
    recurrent, previous_hs, all_gates, cells, mask = saved
    d_outputs, d_state = cotangents
    axis, weights = _feature_axis(), recurrent.astype(dtype)

    def step(carry: _Carry, inputs: tuple[Array, ...]) -> tuple[_Carry, Array]:
        d_h, d_c = carry
        d_output, gates, c, is_real = inputs
        i, f, g, o = _activate(gates)
        squashed = jnp.tanh(f * c + i * g)
        d_new_h = d_h + d_output
        d_new_c = d_c + d_new_h * o * (1 - squashed**2)
        parts = [
            d_new_c * g * i * (1 - i),
            d_new_c * c * f * (1 - f),
            d_new_c * i * (1 - g**2),
            d_new_h * squashed * o * (1 - o),
        ]
        d_gates = jnp.concatenate([jnp.where(is_real, part, 0) for part in parts], axis)
        a, b = (d_gates, weights) if axis == 1 else (weights, d_gates)
        d_h = jnp.where(is_real, matmul(dtype, a, b, (1, axis)), d_h)
        return (d_h, jnp.where(is_real, d_new_c * f, d_c)), _relayout(d_gates)

    (d_h, d_c), d_projected = jax.lax.scan(
        step,
        (_relayout(d_state.hidden), _relayout(d_state.cell)),
        (_relayout(d_outputs), all_gates, cells, _relayout(mask[..., None])),
        reverse=not reverse,
    )
    features, gates = recurrent.shape
    d_recurrent = matmul(
        dtype, previous_hs.reshape(-1, features), d_projected.reshape(-1, gates), (0, 0)
    )
    return d_recurrent, d_projected, LSTMState(_relayout(d_h), _relayout(d_c)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recur(
    dtype: DTypeLike,
    reverse: bool,
    recurrent: Array,
    projected: Array,
    state: LSTMState,
    mask: Array,
) -> tuple[Array, LSTMState]:
    return _forward(dtype, reverse, recurrent, projected, state, mask)[0]


_recur.defvjp(_forward, _backward)
