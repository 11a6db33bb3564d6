"""The project's one LSTM, with a hand-written backward pass.

Only the recurrent product is inside the loop over time. The input product and both
weight gradients are each one large product outside it.
"""

import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pdlm.models.dropout import drop
from pdlm.models.matmul import matmul


class LSTMState(NamedTuple):
    """What one layer carries from step to step, each `[batch, features]`."""

    hidden: Array
    cell: Array


class LSTM(nn.Module):
    """One layer. Gates are in PyTorch's order: input, forget, cell, output."""

    features: int
    weight_dropout: float = 0.0
    dtype: Any = jnp.float32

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
        bias = self.param("bias", nn.initializers.zeros, (gates,))
        if key is not None:
            recurrent = drop(key, recurrent, self.weight_dropout)

        steps, batch, _ = inputs.shape
        driven = matmul(self.dtype, inputs.reshape(steps * batch, -1), kernel) + bias
        live = jnp.arange(steps)[:, None] < lengths
        return _recur(
            self.dtype, reverse, recurrent, driven.reshape(steps, batch, gates), state, live
        )


def read_afresh(
    name: str, features: int, dtype: Any, inputs: Array, lengths: Array, reverse: bool
) -> tuple[Array, LSTMState]:
    """Within a module: a layer of that name, run from the state of zeros."""
    zeros = jnp.zeros((len(lengths), features), inputs.dtype)
    layer = LSTM(features, dtype=dtype, name=name)
    return layer(inputs, LSTMState(zeros, zeros), lengths, reverse=reverse)


def uniform(bound: float) -> nn.initializers.Initializer:
    """Initial weights drawn evenly from ±`bound`."""
    return functools.partial(jax.random.uniform, minval=-bound, maxval=bound)


def _feature_axis() -> int:
    """Where features go inside the loop.

    On CPUs, `U @ h` is half again as fast as `h @ U` at small batches. Accelerators want the
    long axis last.
    """
    return 0 if jax.default_backend() == "cpu" else 1


def _turn(x: Array) -> Array:
    """From `[..., batch, features]` to the loop's layout, or back."""
    return x if _feature_axis() else x.swapaxes(-1, -2)


def _activate(gates: Array) -> tuple[Array, ...]:
    i, f, g, o = jnp.split(gates, 4, _feature_axis())
    # A sigmoid as a tanh needs no exponential.
    i, f, o = (0.5 * jnp.tanh(0.5 * x) + 0.5 for x in (i, f, o))
    return i, f, jnp.tanh(g), o


def _forward(
    dtype: Any, reverse: bool, recurrent: Array, driven: Array, state: LSTMState, live: Array
) -> tuple[tuple[Array, LSTMState], tuple[Array, ...]]:
    features, last, weights = len(recurrent), _feature_axis(), recurrent.astype(dtype)
    if not last:
        # Gate by gate, XLA transposes in one pass; a plain `.T` takes two.
        weights = weights.reshape(features, 4, -1).transpose(1, 2, 0).reshape(-1, features)

    def step(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> Any:
        (h, c), (drive, on) = carry, inputs
        gates = drive + (matmul(dtype, h, weights) if last else matmul(dtype, weights, h))
        i, f, g, o = _activate(gates)
        new_c = f * c + i * g
        new_h = o * jnp.tanh(new_c)
        return (jnp.where(on, new_h, h), jnp.where(on, new_c, c)), (
            jnp.where(on, new_h, h),
            gates,
            c,
        )

    start = (_turn(state.hidden), _turn(state.cell))
    (h, c), (hs, gates, cells) = jax.lax.scan(
        step, start, (_turn(driven), _turn(live[..., None])), reverse=reverse
    )
    hs = _turn(hs)
    first = state.hidden[None]
    before = jnp.concatenate([hs[1:], first] if reverse else [first, hs[:-1]])
    outputs = jnp.where(live[..., None], hs, 0)
    return (outputs, LSTMState(_turn(h), _turn(c))), (recurrent, before, gates, cells, live)


def _backward(
    dtype: Any, reverse: bool, saved: tuple[Array, ...], cotangents: tuple[Array, LSTMState]
) -> tuple[Array, Array, LSTMState, None]:
    recurrent, before, all_gates, cells, live = saved
    d_outputs, d_state = cotangents
    last, weights = _feature_axis(), recurrent.astype(dtype)

    def step(carry: tuple[Array, Array], inputs: tuple[Array, ...]) -> Any:
        (d_h, d_c), (d_output, gates, c, on) = carry, inputs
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
        d_gates = jnp.concatenate([jnp.where(on, part, 0) for part in parts], last)
        a, b = (d_gates, weights) if last else (weights, d_gates)
        d_h = jnp.where(on, matmul(dtype, a, b, (1, last)), d_h)
        return (d_h, jnp.where(on, d_new_c * f, d_c)), _turn(d_gates)

    (d_h, d_c), d_driven = jax.lax.scan(
        step,
        (_turn(d_state.hidden), _turn(d_state.cell)),
        (_turn(d_outputs), all_gates, cells, _turn(live[..., None])),
        reverse=not reverse,
    )
    features, gates = recurrent.shape
    d_recurrent = matmul(dtype, before.reshape(-1, features), d_driven.reshape(-1, gates), (0, 0))
    return d_recurrent, d_driven, LSTMState(_turn(d_h), _turn(d_c)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _recur(
    dtype: Any, reverse: bool, recurrent: Array, driven: Array, state: LSTMState, live: Array
) -> tuple[Array, LSTMState]:
    return _forward(dtype, reverse, recurrent, driven, state, live)[0]


_recur.defvjp(_forward, _backward)
