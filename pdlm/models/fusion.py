"""Keeping XLA from fusing operations that a CPU runs faster apart."""

from typing import TypeVar

import jax

_Arrays = TypeVar("_Arrays")


def unfused(arrays: _Arrays) -> _Arrays:
    """Returns its argument. On a CPU, the arrays are written to memory before anything reads them.

    XLA would otherwise work them out again inside each operation that reads them. Such a fused
    loop often uses no vector instructions, above all if it also takes a slice of a scan's input.
    """
    return jax.lax.optimization_barrier(arrays) if jax.default_backend() == "cpu" else arrays
