"""The state that lives on the devices, and the training steps on it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdlm import optim
from pdlm.config import Config
from pdlm.models import Keys, ModelState, Params
from pdlm.noise import Noise
from pdlm.objective import Objective, as_drawn, as_read, finishes_exactly, side_by_side
from pdlm.system import memory, parallel, release_freed_memory
from pdlm.training import dispatch, sizes
from pdlm.training.dispatch import Dispatch
from pdlm.training.optimizer import build_optimizer
from pdlm.training.padding import Padding, masked
from pdlm.training.source_models import checksum_of
from pdlm.training.task import Batch, Examples, InitialValues, Prediction, Task, Teacher, Weights
from pdlm.training.updates import Gradients, RowGradient, add_rows_in_loops, choose_update


class State(NamedTuple):
    """All that a run keeps on the devices. The field names are part of the checkpoint format."""

    params: Params
    optimizer: optax.OptState
    carry: ModelState  # of the global batch
    key: Array  # as raw key data, which can be saved
    step: Array
    power: Array
    noise: Noise
    is_exact: Array | None = None  # with `loss.exact_finish`, whether that part has begun
    teacher: Weights | None = None
    teacher_checksum: Array | None = None  # A checkpoint has this in the teacher's place.

    def as_stored(self) -> "State":
        """Returns the part that a checkpoint holds."""
        return self._replace(teacher=None)


class _Phase(NamedTuple):
    """How some of a run's steps are taken."""

    objective: Objective
    by_rows: bool  # whether only the rows that a step read are updated
    update: Callable[..., tuple[Params, optax.OptState]]

    @classmethod
    def of(cls, objective: Objective, config: Config) -> "_Phase":
        by_rows = config.optimizer.updates == "rows" and objective.estimator.samples
        return cls(objective, by_rows, choose_update(config.optimizer, by_rows))


class _Sequences(NamedTuple):
    """Some of a device's sequences, with all that belongs to each."""

    examples: Examples
    carry: ModelState
    is_real: Array | None  # `None` if all are


class Trainer:
    """A task, an objective and an optimiser, compiled into one sharded step.

    Attributes:
        sampled_steps: The steps before `loss.exact_finish` begins, or `None` without one.
    """

    def __init__(self, config: Config, task: Task) -> None:
        self._how_to_shrink = sizes.how_to_shrink(config)
        sizes.require_room_for_batch(config, task.positions, self._how_to_shrink)
        self._config, self.task = config, task
        self._teacher: Teacher | None = getattr(task, "teacher", None)
        self._padding = Padding(config.batch_size, config.accumulate)
        objective = Objective.from_config(config.loss, config.dtype)
        self._main, self._finish = (_Phase.of(x, config) for x in (objective, objective.exact()))
        self._horizon = config.optimizer.horizon or config.epochs
        self._averages = config.optimizer.name == "asgd"
        # Epochs are about equally long; a fixed seed keeps the seed out of the compiled step.
        steps = self._horizon * task.steps(0, 0)
        by_rows = self._main.by_rows
        self._optimizer = build_optimizer(config.optimizer, steps, by_rows, task.module_rates)
        self.sampled_steps = None
        if finishes_exactly(config.loss):
            self.sampled_steps = steps - max(round(config.loss.exact_finish * steps), 1)
        self.advance = parallel.Sharded(
            functools.partial(dispatch.run, self.step),
            donate=True,
            how_to_shrink=f"{self._how_to_shrink} A larger accumulate reads a batch in parts.",
        )
        self._initial = jax.jit(self._initialize)

    def dispatches(self, state: State, batches: Iterable[Batch]) -> Iterator[Dispatch]:
        """Yields the batches, grouped for `advance`."""
        for is_exact, own in itertools.groupby(batches, lambda batch: batch.is_exact is not None):
            room = self.steps_per_dispatch(state.params, is_exact=is_exact)
            yield from dispatch.grouped(map(self.padded, own), room)

    def for_step(self, step: int, batch: Batch, exact_from: int | None = None) -> Batch:
        """Returns the batch that follows so many steps, marked if its loss is the exact one.

        `exact_from` brings the start of `loss.exact_finish` forward.
        """
        if self.sampled_steps is None or step < (exact_from or self.sampled_steps):
            return batch
        return batch._replace(is_exact=np.ones(len(batch.rate), bool))

    def padded(self, batch: Batch) -> Batch:
        """Returns a host batch of a size that the devices divide."""
        return self._padding.added_to(batch)

    def steps_per_dispatch(self, params: Params, runs: int = 1, is_exact: bool = False) -> int:
        """Returns how many steps to send at once, if `runs` runs take each of them together."""
        if self.task.positions is None:
            return 1
        rows, features = params["tables"][self.task.output[0]].shape
        objective, by_rows, _ = self._finish if is_exact else self._main
        scored = objective.samples if objective.estimator.samples else rows
        model = sum(x.size for x in jax.tree.leaves(params["model"]))
        operations = 6 * runs * self.task.positions * (model + scored * features)
        return dispatch.room_for(operations, by_rows)

    def initial_state(self, seed: int, power: float, initial: InitialValues | None = None) -> State:
        """Returns the state before the first step. The seed and the power are not compiled in."""
        noise = self._noise()
        release_freed_memory()
        arguments = (np.uint32(seed), np.float32(power), noise, initial or InitialValues({}, {}))
        shapes = self._initial.eval_shape(*arguments)
        gradients = shapes.params["model"] if self._main.by_rows else shapes.params
        memory.require(memory.of_arrays((shapes, gradients)), "The model", self._how_to_shrink)
        state = self._initial(*arguments)
        if self._teacher is None:
            return state
        teacher = self._teacher.weights()
        checksum = jnp.uint32(checksum_of(teacher.params))
        return state._replace(teacher=teacher, teacher_checksum=checksum)

    def state_shapes(self) -> State:
        """Returns the shape and the type of each array of a state."""
        nothing = InitialValues({}, {})
        return self._initial.eval_shape(np.uint32(0), np.float32(1), self._noise(), nothing)

    def _noise(self) -> Noise:
        return as_drawn(self._config.loss, self.task.noise())

    def _initialize(self, seed: Array, power: Array, noise: Noise, initial: InitialValues) -> State:
        init_key, key = jax.random.split(jax.random.key(seed))
        params, raw_key = self.task.init(init_key), jax.random.key_data(key)
        if self._config.model.unigram_bias and len(self.task.output) == 2:
            bias = self.task.output[1]
            params["tables"][bias] = self._first_bias(params["tables"][bias], noise, power)
        for name, (ids, rows) in initial.rows.items():
            params["tables"][name] = params["tables"][name].at[ids].set(rows)
        params["tables"] |= initial.tables or {}
        params["model"] = params["model"] | initial.modules
        optimizer, carry = self._optimizer.init(params), self._fresh_carry()
        is_exact = None if self.sampled_steps is None else jnp.asarray(False)
        return State(params, optimizer, carry, raw_key, jnp.int32(0), power, noise, is_exact)

    def _first_bias(self, bias: Array, noise: Noise, power: Array) -> Array:
        """Returns the bias that starts this family's calibrated model where `bias` starts kl's."""
        objective = Objective.from_config(as_read(self._config), self._config.dtype)
        scale = self._config.model.output_scale
        return objective.uncalibrate(scale * bias, noise, power) / scale

    def _fresh_carry(self) -> ModelState:
        carry = self.task.fresh_carry()
        return (carry, self._teacher.fresh_carry()) if self._teacher else carry

    def weights(self, state: State) -> Weights:
        """Returns the weights to evaluate: the average, if the optimiser keeps one."""
        params = optim.averaged_params(state.optimizer) if self._averages else state.params
        return Weights(cast(Params, params), state.noise, state.power, state.is_exact)

    def is_averaging(self, state: State) -> bool:
        return self._averages and bool(optim.is_averaging(state.optimizer))

    def end_epoch(self, state: State, epoch: int, monitored: float) -> State:
        """Returns the state for the epoch after number `epoch`, counted from 1."""
        if self._averages:
            half_way = epoch == self._horizon // 2
            state = state._replace(
                optimizer=optim.observe(state.optimizer, monitored, restart=half_way)
            )
        return parallel.replicate(state._replace(carry=self._fresh_carry()))

    def step(self, state: State, batch: Batch) -> tuple[State, Array]:
        """Returns the next state, and the batch's loss as a sum and a count, on each device."""
        phase = self._main
        if batch.is_exact is not None:
            phase, state = self._finish, self._switched_to_exact(state)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        keys, padding = Keys.for_shard(key, len(batch.rate)), self._padding
        sequences = _Sequences(batch.examples, padding.own_carry(state.carry), padding.own_real())
        if self._config.accumulate == 1:
            gradients, carry, loss = self._gradients(phase, state, sequences, keys, _share_of_mean)
        else:
            gradients, carry, loss = self._gradients_in_parts(phase, state, sequences, keys)
        params, optimizer = phase.update(
            self._optimizer, state.params, state.optimizer, gradients, batch.rate[0]
        )
        carry = padding.whole_carry(carry)
        state = state._replace(params=params, optimizer=optimizer, carry=carry, step=state.step + 1)
        return state, parallel.total(loss)

    def _switched_to_exact(self, state: State) -> State:
        """Moves the output bias, once, so that the switch keeps the calibrated model as it is."""
        assert state.is_exact is not None
        if len(self.task.output) == 1:  # It has no bias to move.
            return state._replace(is_exact=jnp.asarray(True))
        shift = self._main.objective.shift_to_exact(state.noise, state.power)
        shift = jnp.where(state.is_exact, 0, shift / self._config.model.output_scale)

        def shifted(params: Params) -> Params:
            tables, bias = params["tables"], self.task.output[1]
            return params | {"tables": tables | {bias: tables[bias] + shift}}

        optimizer = optim.map_average(shifted, state.optimizer)
        return state._replace(
            params=shifted(state.params), optimizer=optimizer, is_exact=jnp.asarray(True)
        )

    def _gradients_in_parts(
        self, phase: _Phase, state: State, sequences: _Sequences, keys: Keys
    ) -> tuple[Gradients, ModelState, Array]:
        """Returns what `_gradients` gives for the mean, with one part in memory at a time."""
        count = self._config.accumulate

        def add(sums: Params, part: tuple[_Sequences, Keys]) -> tuple[Params, parallel.Tree]:
            (model, tables, rows), carry, loss = self._gradients(phase, state, *part, jnp.ones_like)
            sums = optax.tree.add(sums, {"model": model, "tables": tables})
            return sums, (rows, carry, loss)

        whole = () if phase.by_rows else self.task.output
        tables = {name: state.params["tables"][name] for name in whole}
        zeros = optax.tree.zeros_like({"model": state.params["model"], "tables": tables})
        parts = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), sequences)
        sums, (rows, carry, losses) = jax.lax.scan(add, zeros, (parts, keys.in_parts(count)))

        loss = losses.sum(0)
        share = _share_of_mean(loss[1])
        means = optax.tree.scale(share, sums)
        rows = [one.times(share) for one in rows]
        carry = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), carry)
        return Gradients(means["model"], means["tables"], rows), carry, loss

    def _gradients(
        self,
        phase: _Phase,
        state: State,
        sequences: _Sequences,
        keys: Keys,
        scale: Callable[[Array], Array],
    ) -> tuple[Gradients, ModelState, Array]:
        """Differentiates model and objective apart, as the rows to score depend on the targets.

        The loss is a sum, times what `scale` gives for its count.
        """
        task, tables = self.task, state.params["tables"]
        examples, carry, is_real = sequences
        model_keys, noise_keys = keys.split(2)
        soft_targets = None
        if self._teacher and state.teacher:
            carry, of_teacher = carry
            soft_targets, of_teacher = self._teacher.teach(state.teacher, examples, of_teacher)

        def predict(
            model: Params, vectors: dict[str, Array]
        ) -> tuple[tuple[Array, ...], Prediction]:
            out = task.apply(model, vectors, examples, carry, model_keys)
            return (out.hidden, jnp.asarray(out.log_normalizer), jnp.asarray(out.extra_loss)), out

        read = task.rows(examples)
        vectors = {name: tables[name][ids] for name, ids in read.items()}
        primals, backward, out = jax.vjp(predict, state.params["model"], vectors, has_aux=True)
        hidden, log_z, _ = primals
        weights = masked(out.weights, is_real, 0)

        objective, table_name, bias_name = phase.objective, task.output[0], task.output[-1]
        candidates = objective.draw(state.noise, noise_keys, out.targets, out.context)
        in_loops = phase.update is add_rows_in_loops and len(task.output) == 2
        in_place = in_loops and objective.can_read_in_place(hidden, weights)
        output = [tables[name] for name in task.output]
        if in_place:
            scored = side_by_side(candidates.targets, candidates.samples)
            output[1] = tables[bias_name][scored]
        elif phase.by_rows:
            output = [candidates.rows_of(table) for table in output]

        def loss(
            hidden: Array, log_z: Array, table: Array, bias: Array | None = None
        ) -> tuple[Array, Array]:
            if bias is None:
                bias = jnp.zeros(len(tables[table_name]))
            if (factor := self._config.model.output_scale) != 1:
                hidden, bias = optax.tree.scale(factor, (hidden, bias))
            if soft_targets:
                targets = (out.targets, weights, state.power)
                return soft_targets.loss(self._config, hidden, table, bias, *targets)
            function = objective.loss_in_place if in_place else objective.loss
            return function(hidden, table, bias, candidates, weights, state.power, log_z)

        total, loss_backward, count = jax.vjp(loss, hidden, log_z, *output, has_aux=True)

        share = scale(count)
        d_hidden, d_log_z, *d_output = loss_backward(share)
        d_model, d_vectors = backward((d_hidden, d_log_z, share))

        def of_sequences(name: str, ids: Array, *gradient: Array) -> RowGradient:
            # A spare sequence points past the table, or Adam would count its rows as read.
            return RowGradient(name, masked(ids, is_real, len(tables[name])), *gradient)

        rows = [of_sequences(name, read[name], d_vectors[name]) for name in read]
        whole = dict(zip(task.output, d_output, strict=True))
        if in_place:
            # A row's gradient is its hidden vector times that of its score, which its bias has too.
            d_scores, whole = whole[bias_name], {}
            rows.append(of_sequences(table_name, scored, hidden, d_scores))
            rows.append(of_sequences(bias_name, scored, d_scores))
        elif phase.by_rows:
            assert candidates.samples is not None
            of_samples = of_sequences if objective.per_token else RowGradient
            for name in task.output:
                d_targets, d_samples = whole.pop(name)
                rows.append(of_sequences(name, candidates.targets, d_targets))
                rows.append(of_samples(name, candidates.samples, d_samples))
        gradients = Gradients(d_model, whole, rows).scaled(task.row_rates)
        carry = (out.carry, of_teacher) if soft_targets else out.carry
        return gradients, carry, jnp.stack([total, count])


def _share_of_mean(count: Array) -> Array:
    """Returns what turns a sum into a mean over all devices, given this device's count."""
    total = parallel.total(count)
    return jnp.where(total > 0, 1 / total, 0)  # A batch may hold nothing but prompts.
