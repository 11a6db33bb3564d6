"""Sending the devices several steps at once, so that small steps do not wait for the host."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.system import parallel
from pdlm.training.task import Batch

_State = TypeVar("_State")

_MOST_STEPS = 8
_MOST_STEPS_BY_ROWS = 32  # They can be so short that the gap between dispatches would show.
# About a second's work, since a signal or a checkpoint must wait for a dispatch to end.
_CPU_OPERATIONS, _ACCELERATOR_OPERATIONS = 1e11, 1e13


class Dispatch(NamedTuple):
    """Consecutive batches of one shape. Every array's leading axis is the global batch."""

    batches: Batch  # [batch, room, ...]; places past `counts` repeat the last batch
    counts: np.ndarray  # the number of real batches; the same for each example

    @property
    def steps(self) -> int:
        return int(self.counts[0])


def room_for(operations: float, by_rows: bool = False) -> int:
    """Returns how many steps a dispatch holds, given the floating-point operations of one."""
    budget = _CPU_OPERATIONS if jax.default_backend() == "cpu" else _ACCELERATOR_OPERATIONS
    most = _MOST_STEPS_BY_ROWS if by_rows else _MOST_STEPS
    return min(max(int(budget / operations), 1), most)


def grouped(batches: Iterable[Batch], room: int) -> Iterator[Dispatch]:
    """Yields the batches in order, up to `room` at a time."""
    for _, alike in itertools.groupby(batches, parallel.shapes):
        while group := list(itertools.islice(alike, room)):
            spare = [group[-1]] * (room - len(group))
            stacked = jax.tree.map(lambda *xs: np.stack(xs, 1), *group, *spare)
            yield Dispatch(stacked, np.full(len(stacked.rate), len(group), np.int32))


def run(
    step: Callable[[_State, Batch], tuple[_State, Array]], state: _State, dispatch: Dispatch
) -> tuple[_State, Array]:
    """Returns the state after all steps, and each step's loss as a sum and a count."""

    def take_step(index: Array | int, carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, loss = step(carry[0], jax.tree.map(lambda x: x[:, index], dispatch.batches))
        return state, carry[1].at[index].set(loss)

    _, room, *runs = dispatch.batches.rate.shape  # A population has an axis for its runs.
    start = (state, jnp.zeros((room, *runs, 2), jnp.float32))
    if room == 1:
        return take_step(0, start)
    # One program serves any count, so where a run was stopped cannot change a bit of it.
    return jax.lax.fori_loop(0, dispatch.counts[0], take_step, start)
