"""Refusing work that cannot fit in a device's memory, before anything is allocated."""

import math

import jax
import psutil

from pdlm.errors import UserError


def capacity() -> float:
    """Returns the bytes that one device can hold. On a CPU, that is memory and swap."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    if psutil.LINUX and (allowed := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return min(total, allowed)  # as `ulimit -v` sets it
    return total


def require(needed: int, what: str, fix: str) -> None:
    """Raises `UserError` if a device has fewer than `needed` bytes.

    Args:
        needed: A lower bound, so that nothing is refused that could run.
        what: What needs them, such as "A training step".
        fix: A sentence that names the fields to lower.
    """
    if needed > (available := capacity()):
        raise UserError(
            f"{what} would need at least {needed / 1e9:,.1f} GB of memory, and this device has "
            f"{available / 1e9:,.1f} GB. {fix}"
        )


def of_arrays(tree: object) -> int:
    """Returns the bytes of a pytree of arrays, or of their shapes and types."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def of_program(program: jax.stages.Compiled) -> int:
    """Returns the bytes that XLA plans for a program on one device, or 0 if it does not say."""
    plan = program.memory_analysis()
    return plan.argument_size_in_bytes + plan.temp_size_in_bytes if plan else 0
