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
from pdlm.models.fusion import unfused
from pdlm.models.matmul import matmul
from pdlm.models.recurrent_product import recurrent_product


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
        projected = matmul(self.dtype, inputs.reshape(steps * batch, -1), kernel)
        projected = projected.reshape(steps, batch, gates)
        mask = (jnp.arange(steps)[:, None] < lengths)[..., None]
        return _recur(self.dtype, reverse, recurrent, bias, projected, state, mask)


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


def _activate(gates: Array) -> Array:
    """Applies each gate's non-linearity to `[batch, 4, features]`."""
    # A sigmoid as a tanh needs no exponential, and lets one pass serve all four gates.
    scale = jnp.array([0.5, 0.5, 1, 0.5], gates.dtype)[:, None]
    return scale * jnp.tanh(scale * gates) + (1 - scale)


def _slopes(gates: Array) -> Array:
    """Returns the derivative of `_activate`, given its result."""
    lowest = jnp.array([0, 0, -1, 0], gates.dtype)[:, None]
    return (1 - gates) * (gates - lowest)


def _forward(
    dtype: DTypeLike,
    reverse: bool,
    recurrent: Array,
    bias: Array,
    projected: Array,
    state: LSTMState,
    mask: Array,
) -> tuple[tuple[Array, LSTMState], tuple[Array, ...]]:
    """Returns the outputs and the last state, and then what the backward pass needs.

    `projected` is the input's share of the gates. `mask` is false past a sequence's length.
    """
    batch, features = state.hidden.shape
    weights = recurrent.astype(dtype)
    from_state = recurrent_product(weights, 0, batch)

    def step(state: LSTMState, inputs: tuple[Array, Array]) -> tuple[LSTMState, tuple[Array, ...]]:
        from_input, is_real = unfused(inputs)
        summed = from_input + bias + from_state(state.hidden)
        gates = unfused(_activate(summed.reshape(batch, 4, features)))
        i, f, g, o = jnp.unstack(gates, axis=1)
        c = jnp.where(is_real, f * state.cell + i * g, state.cell)
        h = jnp.where(is_real, o * jnp.tanh(c), state.hidden)
        return LSTMState(h, c), (h, gates, state.cell)

    last, history = jax.lax.scan(step, state, (projected, mask), reverse=reverse)
    hs, gates, cells = history
    first = state.hidden[None]
    previous_hs = jnp.concatenate([hs[1:], first] if reverse else [first, hs[:-1]])
    return (jnp.where(mask, hs, 0), last), (weights, previous_hs, gates, cells, mask)


def _backward(
    dtype: DTypeLike, reverse: bool, saved: tuple[Array, ...], cotangents: tuple[Array, LSTMState]
) -> tuple[Array, Array, Array, LSTMState, None]:
    """Returns the gradients of `_recur`'s arrays. A name `d_x` is the gradient of `x`."""
    weights, previous_hs, all_gates, cells, mask = saved
    d_outputs, d_last = cotangents
    steps, batch, features = cells.shape
    to_state = recurrent_product(weights, 1, batch)

    def step(d_state: LSTMState, inputs: tuple[Array, ...]) -> tuple[LSTMState, Array]:
        d_output, gates, c, is_real = unfused(inputs)
        i, f, g, o = jnp.unstack(gates, axis=1)
        squashed = jnp.tanh(f * c + i * g)
        d_h = d_state.hidden + d_output
        d_c = unfused(d_state.cell + d_h * o * (1 - squashed**2))
        d_gates = jnp.stack([d_c * g, d_c * c, d_c * i, d_h * squashed], 1)
        d_summed = jnp.where(is_real[..., None], d_gates * _slopes(gates), 0)
        d_summed = unfused(d_summed.astype(dtype)).reshape(batch, 4 * features)
        d_before = LSTMState(
            jnp.where(is_real, to_state(d_summed), d_state.hidden),
            jnp.where(is_real, d_c * f, d_state.cell),
        )
        return d_before, d_summed

    d_first, d_summed = jax.lax.scan(
        step, d_last, (d_outputs, all_gates, cells, mask), reverse=not reverse
    )
    tokens = steps * batch
    d_recurrent = matmul(
        dtype, previous_hs.reshape(tokens, -1), d_summed.reshape(tokens, -1), (0, 0)
    )
    d_projected = d_summed.astype(d_recurrent.dtype)
    return d_recurrent, d_projected.sum((0, 1)), d_projected, d_first, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recur(
    dtype: DTypeLike,
    reverse: bool,
    recurrent: Array,
    bias: Array,
    projected: Array,
    state: LSTMState,
    mask: Array,
) -> tuple[Array, LSTMState]:
    return _forward(dtype, reverse, recurrent, bias, projected, state, mask)[0]


_recur.defvjp(_forward, _backward)
