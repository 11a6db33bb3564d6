"""Sharing a machine's GPUs and cores among workers."""

import contextlib
import importlib.util
import os
import subprocess
from collections.abc import Iterator


def cores() -> int:
    """Returns the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def gpus() -> list[str]:
    """Returns the GPUs that JAX would use. JAX is not started, since it would take their memory."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not importlib.util.find_spec("jax_plugins"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [card for card in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if card.strip()]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def gpu_variables(cards: list[str], index: int, count: int) -> dict[str, str]:
    """Returns the environment variables that give worker `index` of `count` its GPU."""
    if not cards:
        return {}
    variables = {"CUDA_VISIBLE_DEVICES": cards[index % len(cards)]}
    if count > len(cards):  # Workers share a card, so none may take all of its memory.
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return variables


@contextlib.contextmanager
def on_share_of_cores(index: int, count: int) -> Iterator[None]:
    """Keeps this process, for the block, to the cores of worker `index` of `count`.

    A worker that starts within the block inherits those cores, and XLA starts one thread for each.
    """
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    ours = sorted(os.sched_getaffinity(0))
    start = index * len(ours) // count
    stop = max((index + 1) * len(ours) // count, start + 1)
    os.sched_setaffinity(0, ours[start:stop])
    try:
        yield
    finally:
        os.sched_setaffinity(0, ours)
