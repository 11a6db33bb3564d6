"""`fused_loss` against Optax's cross-entropy, with the gradients of vectors, table and bias."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from benchmarks import sides
from benchmarks.machine import Machine, peak
from benchmarks.steps import POWERS, Row
from benchmarks.turns import Turn, stopwatch, take_turns

if TYPE_CHECKING:
    from jax import Array
    from jax.stages import Compiled

_TOKENS, _WORDS, _FEATURES = 4096, 33_278, 400


def fused(machine: Machine) -> Iterator[Row]:
    """Yields each family's speed and temporary memory."""
    contenders = {name: partial(side, machine, name) for name in ("optax", *POWERS)}
    timed = take_turns({**contenders, **machine.peak_sides()}, 12)
    memory = {name: _temporary_bytes(machine, name) for name in contenders}
    for family in POWERS:
        share = timed[family].rate * 6 * _WORDS * _FEATURES / peak(timed)
        yield (
            f"`fused_loss`, {family}",
            f"{timed[family].against(timed['optax'])} Optax, in "
            f"1/{memory['optax'] / memory[family]:.1f} of its memory; {share:.1%} of peak",
        )


def _temporary_bytes(machine: Machine, name: str) -> int:
    compiled, _ = _compiled(machine, name)
    analysis = compiled.memory_analysis()
    assert analysis, "this back end does not report its memory"
    return analysis.temp_size_in_bytes


def _compiled(machine: Machine, name: str) -> "tuple[Compiled, tuple[Array, ...]]":
    """Returns a loss with its gradients, compiled, and random arguments for it."""
    import jax
    import numpy as np
    import optax

    from pdlm import losses
    from pdlm.models.matmul import matmul

    def loss(
        hidden: jax.Array, table: jax.Array, bias: jax.Array, labels: jax.Array, power: jax.Array
    ) -> jax.Array:
        if name != "optax":
            return losses.fused_loss(hidden, table, labels, bias=bias, divergence=name, power=power)
        logits = matmul(hidden.dtype, hidden, table, (1, 1))  # as narrow as ours, in both passes
        return optax.softmax_cross_entropy_with_integer_labels(logits + bias, labels).mean()

    rng = np.random.default_rng(0)
    hidden, table = (0.3 * rng.standard_normal((n, _FEATURES), "f") for n in (_TOKENS, _WORDS))
    labels, power = rng.integers(_WORDS, size=_TOKENS), np.float32(POWERS.get(name, 1))
    arguments = jax.device_put(
        (hidden.astype(machine.dtype), table, np.zeros(_WORDS, "f"), labels, power)
    )
    return jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*arguments).compile(), arguments


def side(machine: Machine, name: str) -> Turn:
    """Returns a turn that computes a loss and its gradients. `name` is a family, or "optax"."""
    sides.as_the_command()
    import jax

    compiled, arguments = _compiled(machine, name)
    repeats = 1 if machine.device == "cpu" else 30
    return stopwatch(
        _TOKENS * repeats,
        lambda: jax.block_until_ready([compiled(*arguments) for _ in range(repeats)]),
    )
