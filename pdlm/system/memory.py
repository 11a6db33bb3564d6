"""Refusing work that cannot fit in a device's memory, before anything is allocated."""

import contextlib
import math
from pathlib import Path

import jax
import psutil

from pdlm.errors import UserError

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def capacity() -> float:
    """Returns the bytes that one device can hold. On a CPU, that is the memory and swap allowed."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    ram = min(psutil.virtual_memory().total, _limit("memory.max"), _limit("memory.limit_in_bytes"))
    swap = min(psutil.swap_memory().total, _limit("memory.swap.max"))
    total = min(ram + swap, _limit("memory.memsw.limit_in_bytes"))
    if psutil.LINUX and (allowed := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return min(total, allowed)  # as `ulimit -v` sets it
    return total


def _limit(name: str) -> float:
    """Returns the lowest limit of that name on this process's control groups and their parents.

    Containers and Slurm set them. Versions 1 and 2 name them differently.
    """
    lowest = math.inf
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)  # Version 2 names no controller.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                lowest = min(lowest, int((_GROUPS / controllers / folder / name).read_text()))
    return lowest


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
