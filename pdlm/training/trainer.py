"""A run's state on the devices, and the trainer that compiles its steps."""

import copy
import functools
import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdlm import device, optim, registry
from pdlm.config import Config, Field, all_fields, find
from pdlm.data import Corpus
from pdlm.evaluation import Weights
from pdlm.models import ModelState, Params, map_bias
from pdlm.noise import Noise
from pdlm.objective import Objective, as_drawn, as_read, finishes_exactly
from pdlm.system import compilation, memory, parallel, release_freed_memory
from pdlm.training.base import BaseOfRun, load_base, needs_base, whole_params
from pdlm.training.kind import Kind, task_for
from pdlm.training.optimizer import build_optimizer
from pdlm.training.placement import Dispatch, Placement, dispatch_size, group_batches, run_dispatch
from pdlm.training.resuming import checksum_of
from pdlm.training.sparse_step import SparseStep
from pdlm.training.step import DenseStep
from pdlm.training.task import Batch, Frozen, InitialValues, Task

_KEPT_TRAINERS = 16
_MOST_SIZES_NAMED = 3
_Tree = TypeVar("_Tree")


class State(NamedTuple):
    """All that a run keeps on the devices. The field names are part of the checkpoint format."""

    params: Params
    optimizer: optax.OptState
    carry: ModelState  # of the whole batch
    key: Array  # as raw key data, which can be saved
    step: Array
    power: Array
    noise: Noise
    is_exact: Array | None = None  # with `loss.exact_finish`, whether that part has begun
    frozen: dict[str, Weights] | None = None  # from `Task.load_frozen`
    teacher_checksum: Array | None = None  # A checkpoint has this in the place of `frozen`.
    base: Params | None = None  # from `load_base`. Other runs may hold the same arrays
    base_checksum: Array | None = None  # A checkpoint has this in the place of `base`.

    def as_stored(self) -> "State":
        """Returns the part that a checkpoint holds."""
        return self._replace(frozen=None, base=None)


class Trainer:
    """A task and an optimiser, compiled into one step for all devices.

    Attributes:
        advance: Takes the steps of a `Dispatch`. It gives the next state, and each step's loss.
        sampled_steps: The steps before `loss.exact_finish` begins, or `None` without one.
    """

    def __init__(self, config: Config, task: Task) -> None:
        self.task = task
        self._config = config
        self._how_to_shrink = _how_to_shrink(config)
        memory.require(_least_batch_bytes(config, task), "A training step", self._how_to_shrink)
        self._placement = Placement(config.batch_size, config.accumulate)
        is_by_rows = config.optimizer.updates == "rows" and not config.lora.rank  # It has no table.
        self._is_sparse = is_by_rows and task.objective.estimator.samples
        self._averages = config.optimizer.name == "asgd"
        self._horizon = config.optimizer.horizon or config.epochs

        # Epochs are about equally long; a fixed seed keeps the seed out of the compiled step.
        steps = self._horizon * task.steps(0, 0)
        self._optimizer = build_optimizer(
            config.optimizer, steps, self._is_sparse, task.module_rates
        )
        self.sampled_steps = None
        if finishes_exactly(config.loss):
            self.sampled_steps = steps - max(round(config.loss.exact_finish * steps), 1)

        self._initial = jax.jit(self._initialize)
        self.advance = parallel.Sharded(
            functools.partial(run_dispatch, self.step),
            donate=True,
            read_only=["base"] if needs_base(config) else [],
            how_to_shrink=f"{self._how_to_shrink} A larger accumulate reads a batch in parts.",
        )

    def step(self, state: State, batch: Batch) -> tuple[State, Array]:
        """Takes one step, on each device. Returns the next state, and the loss's sum and count."""
        is_exact = batch.is_exact is not None
        if is_exact:
            state = self._switch_to_exact(state)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        keys = self._placement.own_keys(key)
        batch = batch._replace(carry=self._placement.own_carry(state.carry))
        frozen = Frozen(state.noise, state.power, state.frozen or {}, state.base)

        step_class = SparseStep if self._is_sparse and not is_exact else DenseStep
        step = step_class(self.task, self._optimizer, self._config.accumulate)
        params, optimizer, loss = step(state.params, state.optimizer, frozen, batch, keys)

        carry = self._placement.whole_carry(loss.carry)
        state = state._replace(params=params, optimizer=optimizer, carry=carry, step=state.step + 1)
        return state, parallel.total(jnp.stack([loss.objective, loss.token_count]))

    def initial_state(
        self,
        seed: int,
        power: float,
        initial: InitialValues | None = None,
        base_of_run: BaseOfRun | None = None,
    ) -> State:
        """Returns the state before the first step. The seed and the power are not compiled in."""
        noise = self._noise()
        base = load_base(self._config, base_of_run)
        release_freed_memory()
        arguments = (np.uint32(seed), np.float32(power), noise, initial or InitialValues({}, {}))
        shapes = self._initial.eval_shape(*arguments)
        gradients = shapes.params["model"] if self._is_sparse else shapes.params
        sharding = self._config.sharding
        needed = parallel.bytes_on_device((shapes, gradients, base and base.params), sharding)
        fix = f"{parallel.how_to_spread(sharding)} {self._how_to_shrink}"
        memory.require(needed, "The model", fix)
        if sharding == parallel.FSDP:  # No device may ever hold the whole of it.
            initialize = jax.jit(self._initialize, out_shardings=parallel.fsdp_shardings(shapes))
            state = initialize(*self.place(arguments))
        else:
            state = self._initial(*arguments)
        if base:
            state = state._replace(base=base.params, base_checksum=jnp.uint32(base.checksum))
        frozen = self.task.load_frozen()
        if not frozen:
            return state
        checksum = checksum_of({role: weights.params for role, weights in frozen.items()})
        return state._replace(frozen=frozen, teacher_checksum=jnp.uint32(checksum))

    def check_family(self, state: State) -> None:
        """Refuses a user's loss of the wrong shape, which the first step would find too late."""
        family = self.task.objective.family
        if registry.origin(family):
            words, _ = self.task.head(state.base or state.params).table.shape
            family.check_shape(words)

    def place(self, tree: _Tree) -> _Tree:
        """Puts a state, or a part of one, on the devices as `sharding` says."""
        return parallel.place(tree, self._config.sharding)

    def state_shapes(self) -> State:
        """Returns the shape and the type of each array of a state."""
        nothing = InitialValues({}, {})
        return self._initial.eval_shape(np.uint32(0), np.float32(1), self._noise(), nothing)

    def weights(self, state: State) -> Weights:
        """Returns the weights to evaluate: the average, if the optimiser keeps one."""
        params = optim.averaged_params(state.optimizer) if self._averages else state.params
        params = whole_params(self._config, cast(Params, params), state.base)
        return Weights(params, state.noise, state.power, state.is_exact)

    def is_averaging(self, state: State) -> bool:
        return self._averages and bool(optim.is_averaging(state.optimizer))

    def end_epoch(self, state: State, epoch: int, monitored: float) -> State:
        """Returns the state for the epoch after number `epoch`, counted from 1."""
        if self._averages:
            is_half_way = epoch == self._horizon // 2
            optimizer = optim.observe(state.optimizer, monitored, restart=is_half_way)
            state = state._replace(optimizer=optimizer)
        return self.place(state._replace(carry=self.task.fresh_carry()))

    def for_step(self, step: int, batch: Batch, exact_from: int | None = None) -> Batch:
        """Returns the batch that follows so many steps, marked if its loss is the exact one.

        `exact_from` brings the start of `loss.exact_finish` forward.
        """
        if self.sampled_steps is None or step < (exact_from or self.sampled_steps):
            return batch
        return batch._replace(is_exact=np.ones(len(batch.rate), bool))

    def dispatches(self, state: State, batches: Iterable[Batch]) -> Iterator[Dispatch]:
        """Yields the batches, grouped for `advance`."""
        for is_exact, own in itertools.groupby(batches, lambda batch: batch.is_exact is not None):
            room = self.steps_per_dispatch(state.base or state.params, is_exact=is_exact)
            yield from group_batches(map(self.padded, own), room)

    def padded(self, batch: Batch) -> Batch:
        """Returns a host batch of a size that the devices divide."""
        return self._placement.pad(batch)

    def steps_per_dispatch(self, params: Params, runs: int = 1, is_exact: bool = False) -> int:
        """Returns how many steps to send at once, if `runs` runs take each of them together."""
        if self.task.positions is None:
            return 1
        objective = self.task.objective
        words, features = self.task.head(params).table.shape
        scored = objective.samples if objective.estimator.samples and not is_exact else words
        model_size = sum(x.size for x in jax.tree.leaves(params["model"]))
        operations = 6 * runs * self.task.positions * (model_size + scored * features)
        return dispatch_size(operations, self._is_sparse and not is_exact)

    def _noise(self) -> Noise:
        return as_drawn(self._config.loss, self.task.noise())

    def _initialize(self, seed: Array, power: Array, noise: Noise, initial: InitialValues) -> State:
        init_key, key = jax.random.split(jax.random.key(seed))
        params = self.task.init(init_key)
        if self._config.model.unigram_bias:
            # Each family's calibrated model then starts where kl's does.
            objective = Objective.from_config(as_read(self._config), self._config.dtype)
            scale = self._config.model.output_scale
            params = map_bias(
                lambda bias: objective.uncalibrate(scale * bias, noise, power) / scale, params
            )
        for name, (ids, rows) in initial.rows.items():
            params["tables"][name] = params["tables"][name].at[ids].set(rows)
        params["tables"] |= initial.tables or {}
        params["model"] = params["model"] | initial.modules
        return State(
            params=params,
            optimizer=self._optimizer.init(params),
            carry=self.task.fresh_carry(),
            key=jax.random.key_data(key),
            step=jnp.int32(0),
            power=power,
            noise=noise,
            is_exact=None if self.sampled_steps is None else jnp.asarray(False),
            base_checksum=jnp.uint32(0) if needs_base(self._config) else None,
        )

    def _switch_to_exact(self, state: State) -> State:
        """Moves the head's bias, once, so that the switch keeps the calibrated model as it is."""
        assert state.is_exact is not None
        shift = self.task.objective.shift_to_exact(state.noise, state.power)
        shift = jnp.where(state.is_exact, 0, shift / self._config.model.output_scale)
        move_bias = functools.partial(map_bias, lambda bias: bias + shift)
        return state._replace(
            params=move_bias(state.params),
            optimizer=optim.map_average(move_bias, state.optimizer),
            is_exact=jnp.asarray(True),
        )


_recent: dict[tuple[object, ...], Trainer] = {}  # the least recently used first


def trainer_for(config: Config, corpus: Corpus) -> Trainer:
    """Returns the same trainer for runs that differ only in seed, power or length."""
    static = compiled_fields(config)
    # A user may replace a part and keep its name, so the records themselves are in the key.
    names = {field: find(static, field).value for field in registry.FIELDS}
    parts = [registry.find(field, name) for field, name in names.items() if name]
    key = (repr(static), corpus.checksum, device.current(), *parts)
    # Each compiled program holds memory maps. Without any left, XLA fails to load the next.
    if compilation.is_short_of_memory_maps():
        _recent.clear()
        jax.clear_caches()
        gc.collect()
    trainer = _recent.pop(key, None) or Trainer(static, task_for(static, corpus))
    _recent[key] = trainer
    for old in list(_recent)[:-_KEPT_TRAINERS]:
        _recent.pop(old, None)
    return trainer


def compiled_fields(config: Config) -> Config:
    """Returns a copy with the default in each field that a compiled step does not depend on."""
    static = copy.deepcopy(config)
    static.optimizer.horizon = config.optimizer.horizon or config.epochs
    for field in all_fields(static):
        if not field.facts.is_compiled:
            field.assign(field.default)
    return static


def _least_batch_bytes(config: Config, task: Task) -> int:
    """Returns the size of a batch's embeddings and samples on a device, before any is built."""
    window = config.window if Kind.of(config).reads("window") else 1
    values = config.batch_size * window * config.model.features
    # Distinct samples are never more than the words.
    if task.objective.estimator.samples and config.loss.replacement:
        values += (task.positions or config.batch_size) * config.loss.samples // config.accumulate
    return np.float32().nbytes * values // parallel.device_count()


def _how_to_shrink(config: Config) -> str:
    """Returns a sentence that names the sizes that are furthest above their defaults."""
    kind = Kind.of(config)
    sizes = [
        field
        for field in all_fields(config)
        if field.facts.is_size and field.has_effect and kind.reads(field.name)
    ]
    sizes.sort(key=_times_default, reverse=True)
    # A field that is far less out of line than the first is not the cause.
    named = [field for field in sizes if _times_default(field) >= _times_default(sizes[0]) / 10]
    values = [f"{field.name}={field.value}" for field in named[:_MOST_SIZES_NAMED]]
    return f"Lower {' or '.join(values)}."


def _times_default(field: Field) -> float:
    if isinstance(field.value, tuple):
        return sum(field.value) / sum(field.default)
    return field.value / max(field.default, 1)
