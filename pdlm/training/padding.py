"""Filling a batch with sequences of weight 0, so that any number of devices can share it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.models import ModelState
from pdlm.system import parallel
from pdlm.training.task import Batch


class Padding:
    """The spare sequences after the real ones of a global batch.

    They let each device read its share in `parts` equal parts. Where the batch divides so there
    are none, and no method adds an operation to a step.
    A run's state never holds them, so a checkpoint still loads on any number of devices.
    """

    def __init__(self, batch_size: int, parts: int) -> None:
        self._real = batch_size
        self._spare = parallel.padded_size(batch_size, parts) - batch_size

    def added_to(self, batch: Batch) -> Batch:
        """Returns a host batch with empty sequences at its end."""
        if not self._spare:
            return batch
        examples = jax.tree.map(lambda x: np.pad(x, self._widths(x)), batch.examples)
        alike = batch._replace(examples=None)  # The rest is the same for each sequence.
        alike = jax.tree.map(lambda x: np.pad(x, self._widths(x), "edge"), alike)
        return alike._replace(examples=examples)

    def own_carry(self, carry: ModelState) -> ModelState:
        """Returns this device's part of the carried state. Spare sequences copy the last one's."""
        if self._spare:
            carry = jax.tree.map(lambda x: jnp.pad(x, self._widths(x), "edge"), carry)
        return parallel.own_part(carry)

    def whole_carry(self, carry: ModelState) -> ModelState:
        """Returns the carried state of all real sequences: the inverse of `own_carry`."""
        carry = parallel.gather(carry)
        return jax.tree.map(lambda x: x[: self._real], carry) if self._spare else carry

    def own_real(self) -> Array | None:
        """Returns which of this device's sequences are real, or `None` if there is no spare one."""
        if not self._spare:
            return None
        return parallel.own_part(jnp.arange(self._real + self._spare) < self._real)

    def _widths(self, x: np.ndarray | Array) -> list[tuple[int, int]]:
        return [(0, self._spare)] + [(0, 0)] * (x.ndim - 1)


def masked(x: Array, is_real: Array | None, fill: int) -> Array:
    """Returns a `[batch, ...]` array with `fill` for the spare sequences."""
    if is_real is None:
        return x
    return jnp.where(is_real.reshape(-1, *[1] * (x.ndim - 1)), x, fill)
