"""The states of several runs, stacked on the devices, and one vmapped step for all of them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config, find
from pdlm.data import Corpus
from pdlm.errors import UserError
from pdlm.system import memory, parallel
from pdlm.training import alike, dispatch
from pdlm.training.dispatch import Dispatch
from pdlm.training.kind import task_for
from pdlm.training.step import State, Trainer
from pdlm.training.task import Batch
from pdlm.training.trainers import compiled_fields, trainer_for

_SHARE_OF_MEMORY = 0.8  # The rest is for validation, and for the gaps between arrays.
_KEPT_PROGRAMS = 8
_LOOK_AHEAD = 200  # batches, among which the longest shape nearly always turns up


class TooMany(UserError):
    """So many runs do not fit in a device's memory together, but `fitting` would."""

    def __init__(self, cause: str, fitting: int) -> None:
        self.cause, self.fitting = cause, max(fitting, 1)
        super().__init__(f"{cause} Give --together={self.fitting}.")


class _Stacked(NamedTuple):
    """Every array's leading axis is the run."""

    states: State
    values: dict[str, Array]  # of the fields that vary, by dotted name


class Population:
    """The `States` of runs that `alike.can_join` allows together. Set each place before a step.

    Attributes:
        trainers: Each run's own, for all but its steps. Runs of one family share theirs.
    """

    def __init__(self, configs: Sequence[Config], corpus: Corpus) -> None:
        fields = alike.varying_fields(configs)
        plain = [alike.without_own_values(config, fields) for config in configs]
        self.trainers = [trainer_for(config, corpus) for config in plain]
        self._trainer = trainer_for(alike.leader(plain), corpus)
        self._step = _Step(self._trainer, fields, alike.leader(plain), corpus)
        self._one = self._trainer.state_shapes()
        self._resize(len(configs))

        values = {
            name: np.array([find(config, name).value for config in configs], np.float32)
            for name in fields
        }

        def empty() -> _Stacked:
            states = jax.tree.map(lambda x: jnp.zeros((self._count, *x.shape), x.dtype), self._one)
            return _Stacked(states, jax.tree.map(jnp.asarray, values))

        self._compile_largest(jax.eval_shape(empty), configs[0].seed)
        self.state = parallel.replicate(jax.jit(empty)())

    def dispatches(self, batches: Sequence[Iterator[Batch] | None]) -> Iterator[Dispatch]:
        live = [place for place, own in enumerate(batches) if own is not None]

        def of_one_step(*own: Batch) -> Batch:
            # A place whose run has ended reads another's batch, and nobody reads its state.
            by_place = dict(zip(live, own, strict=True))
            every = [by_place.get(place, own[0]) for place in range(self._count)]
            return self._trainer.padded(jax.tree.map(_side_by_side, *every))

        room = self._trainer.steps_per_dispatch(self._one.params, self._count)
        return dispatch.grouped(map(of_one_step, *filter(None, batches)), room)

    def __getitem__(self, place: int) -> State:
        return _take(self.state.states, place)

    def __setitem__(self, place: int, state: State) -> None:
        self.state = self.state._replace(states=_put(self.state.states, place, state))

    def keep(self, places: Sequence[int]) -> None:
        self.state = _take(self.state, np.array(places))
        self._resize(len(places))

    def _resize(self, count: int) -> None:
        self._count, self.advance = count, _program(self._step, count)

    def _compile_largest(self, shapes: _Stacked, seed: int) -> None:
        """Raises `TooMany`, before any state is allocated, unless the largest step fits."""
        ahead = itertools.islice(self._trainer.task.batches(seed, 0, 0), _LOOK_AHEAD)
        largest = max(ahead, key=memory.of_arrays)
        dispatches = self.dispatches([iter([largest]) for _ in range(self._count)])
        self.advance.compile(parallel.replicated_shapes(shapes), dispatches)


@dataclasses.dataclass(frozen=True)
class _Step:
    """`Trainer.step` for a whole population. The trainer stands for the config and the corpus."""

    trainer: Trainer
    fields: tuple[str, ...]
    config: Config = dataclasses.field(compare=False)
    corpus: Corpus = dataclasses.field(compare=False)

    def __call__(self, stacked: _Stacked, batch: Batch) -> tuple[_Stacked, Array]:
        states, losses = jax.vmap(self._of_one_run, (0, 0, 1))(*stacked, batch)
        return stacked._replace(states=states), losses

    def _of_one_run(
        self, state: State, values: dict[str, Array], batch: Batch
    ) -> tuple[State, Array]:
        # The model and the optimiser are built here, from a config that holds traced values.
        config = compiled_fields(self.config)
        for name, value in values.items():
            one = find(config, name)
            setattr(one.section, one.field.name, value)
        return Trainer(config, task_for(config, self.corpus)).step(state, batch)


@functools.lru_cache(maxsize=_KEPT_PROGRAMS)
def _program(step: _Step, count: int) -> parallel.Sharded:
    def require_room(needed: int) -> None:
        room = _SHARE_OF_MEMORY * memory.capacity()
        if count > 1 and needed > room:
            raise TooMany(
                f"{count} of these runs together would need {needed / 1e9:,.1f} GB of memory, and "
                f"this device has {room / 1e9:,.1f} GB for them.",
                fitting=int(count * room / needed),
            )

    run = functools.partial(dispatch.run, step)
    return parallel.Sharded(run, donate=True, require_room=require_room)


def _side_by_side(*arrays: np.ndarray) -> np.ndarray:
    """Returns `[batch, run, ...]`. Shorter windows are padded, and their lengths mask that."""
    stacked = np.zeros((len(arrays), *np.max([x.shape for x in arrays], 0)), arrays[0].dtype)
    for place, x in enumerate(arrays):
        stacked[place][tuple(slice(size) for size in x.shape)] = x
    return stacked.swapaxes(0, 1)


@jax.jit
def _take(stacked: parallel.Tree, places: Array) -> parallel.Tree:
    return jax.tree.map(lambda x: x[places], stacked)


@functools.partial(jax.jit, donate_argnums=0)
def _put(stacked: State, place: Array, state: State) -> State:
    return jax.tree.map(lambda x, own: x.at[place].set(own), stacked, state)
