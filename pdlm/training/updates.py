"""Applying gradients: to whole tables, or only to the rows that a step read."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from pdlm.config import OptimizerConfig
from pdlm.models import Params
from pdlm.objective import row_loops
from pdlm.system import parallel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGradient:
    """The gradient of some rows of a table. An id may occur many times.

    With `factors`, each of `values` stands for k rows, whose gradients are those multiples of it.
    Only `add_rows_in_loops` takes that form.
    """

    table: str = dataclasses.field(metadata={"static": True})
    ids: Array  # [...], or [..., k] with factors
    values: Array  # [..., *row shape]
    factors: Array | None = None  # [..., k]

    def times(self, rates: Array) -> "RowGradient":
        """Returns a copy that is multiplied by one rate, or by one for each id."""
        if self.factors is None:
            return dataclasses.replace(self, values=_rows_times(self.values, rates))
        return dataclasses.replace(self, factors=self.factors * rates)

    def with_factors(self) -> "RowGradient":
        """Returns the same gradient, in the form that has factors."""
        if self.factors is not None:
            return self
        ids = self.ids[..., None]
        return RowGradient(self.table, ids, self.values, jnp.ones_like(ids, self.values.dtype))


class Gradients(NamedTuple):
    """One device's share of a step's gradient."""

    model: Params
    tables: dict[str, Array]  # of whole tables
    rows: list[RowGradient]

    def scaled(self, row_rates: dict[str, np.ndarray]) -> "Gradients":
        """Returns a copy in which each row of the named tables is multiplied by its rate."""
        rates = {name: jnp.asarray(x, jnp.float32) for name, x in row_rates.items()}
        tables = {
            name: _rows_times(values, rates[name]) if name in rates else values
            for name, values in self.tables.items()
        }
        rows = [x.times(rates[x.table][x.ids]) if x.table in rates else x for x in self.rows]
        return Gradients(self.model, tables, rows)


def _rows_times(values: Array, rates: Array) -> Array:
    return values * (rates[..., None] if values.ndim > rates.ndim else rates)


def choose_update(
    config: OptimizerConfig, by_rows: bool
) -> Callable[..., tuple[Params, optax.OptState]]:
    """Returns the cheapest of the functions below that is right for this optimiser."""
    if not by_rows:
        return update_dense
    if config.name != "sgd" or config.clip_norm is not None:
        return update_rows
    return add_rows_in_loops if row_loops.are_fast() else add_rows


def update_dense(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    state: optax.OptState,
    gradients: Gradients,
    rate: Array,
) -> tuple[Params, optax.OptState]:
    """Updates every parameter, as decay and averaging need."""
    tables = jax.tree.map(jnp.zeros_like, params["tables"]) | gradients.tables
    for rows in gradients.rows:
        tables[rows.table] = tables[rows.table].at[rows.ids].add(rows.values)
    summed = parallel.total({"tables": tables, "model": gradients.model})
    updates, state = optimizer.update(summed, state, params, rate=rate)
    return optax.apply_updates(params, updates), state


def add_rows(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    state: optax.OptState,
    gradients: Gradients,
    rate: Array,
) -> tuple[Params, optax.OptState]:
    """Does what `update_rows` does, for plain SGD, which needs no merging of repeated ids."""
    ids, values = {}, {}
    for name, table in params["tables"].items():
        ids[name], values[name] = _joined(gradients, name, table)
    summed = {"tables": values, "model": parallel.total(gradients.model)}
    # Decay reads the model's parameters, and skips the tables'.
    updates, state = optimizer.update(summed, state, summed | {"model": params["model"]}, rate=rate)
    tables = {
        name: table.at[ids[name]].add(updates["tables"][name])
        for name, table in params["tables"].items()
    }
    model = optax.apply_updates(params["model"], updates["model"])
    return {"tables": tables, "model": model}, state


def add_rows_in_loops(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    state: optax.OptState,
    gradients: Gradients,
    rate: Array,
) -> tuple[Params, optax.OptState]:
    """Does what `add_rows` does, one row at a time. The optimiser scales only the factors."""
    # All reads of a table must come before its first write, or XLA would copy it.
    rows, d_model = jax.lax.optimization_barrier((gradients.rows, gradients.model))
    rows = parallel.gather([one.with_factors() for one in rows])
    factors = {place: one.factors for place, one in enumerate(rows)}
    summed = {"tables": factors, "model": parallel.total(d_model)}
    updates, state = optimizer.update(summed, state, summed | {"model": params["model"]}, rate=rate)
    tables = dict(params["tables"])
    for one, update in zip(rows, updates["tables"].values(), strict=True):
        tables[one.table] = row_loops.add(tables[one.table], one.ids, update, one.values)
    model = optax.apply_updates(params["model"], updates["model"])
    return {"tables": tables, "model": model}, state


def update_rows(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    state: optax.OptState,
    gradients: Gradients,
    rate: Array,
) -> tuple[Params, optax.OptState]:
    """Runs the optimiser on tables of just the rows read, at a cost that ignores their size."""
    read, tables = {}, {}
    for name, table in params["tables"].items():
        ids, values = _joined(gradients, name, table)
        # Spare places point past the table: they read as 0, and are not written.
        size = min(len(ids), len(table))
        read[name], places = jnp.unique(ids, return_inverse=True, size=size, fill_value=len(table))
        tables[name] = jax.ops.segment_sum(values, places, size)

    def ids_at(path: KeyPath) -> Array | None:
        """Returns the rows read, if `path` leads to a table or to the moments of one."""
        keys = [getattr(entry, "key", None) for entry in path]
        # A model may have a module of its own that is called "tables".
        is_table = keys[-2:-1] == ["tables"] and "model" not in keys[:-2]
        return read[str(keys[-1])] if is_table else None

    def take(path: KeyPath, whole: Array) -> Array:
        ids = ids_at(path)
        return whole if ids is None else whole.at[ids].get(mode="fill", fill_value=0)

    def put(path: KeyPath, whole: Array, part: Array) -> Array:
        ids = ids_at(path)
        return part if ids is None else whole.at[ids].set(part, mode="drop")

    few_params, few_state = jax.tree.map_with_path(take, (params, state))
    summed = {"tables": tables, "model": parallel.total(gradients.model)}
    updates, few_state = optimizer.update(summed, few_state, few_params, rate=rate)
    few_params = optax.apply_updates(few_params, updates)
    return jax.tree.map_with_path(put, (params, state), (few_params, few_state))


def _joined(gradients: Gradients, name: str, table: Array) -> tuple[Array, Array]:
    """Returns all devices' ids and gradients for a table. Each further write would copy it."""
    own = [rows for rows in gradients.rows if rows.table == name]
    ids = jnp.concatenate([rows.ids.ravel() for rows in own])
    values = jnp.concatenate([rows.values.reshape(-1, *table.shape[1:]) for rows in own])
    return parallel.gather((ids, values))
