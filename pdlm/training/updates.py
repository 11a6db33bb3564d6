"""Applying gradients: to whole tables, or only to the rows that a step read."""

from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath

from pdlm.config import OptimizerConfig
from pdlm.models import Params
from pdlm.system import parallel


class RowGradient(NamedTuple):
    """The gradient of some rows of a table. An id may occur many times."""

    table: str
    ids: Array  # [...]
    values: Array  # [..., *row shape]


class Gradients(NamedTuple):
    """One device's share of a step's gradient."""

    model: Params
    tables: dict[str, Array]  # of whole tables
    rows: list[RowGradient]

    def scaled(self, row_rates: dict[str, np.ndarray]) -> "Gradients":
        """Returns a copy in which each row of the named tables is multiplied by its rate."""

        def scale(name: str, ids: Array | EllipsisType, values: Array) -> Array:
            if name not in row_rates:
                return values
            rates = jnp.asarray(row_rates[name], values.dtype)[ids]
            return values * (rates[..., None] if values.ndim > rates.ndim else rates)

        tables = {name: scale(name, ..., values) for name, values in self.tables.items()}
        rows = [RowGradient(name, ids, scale(name, ids, values)) for name, ids, values in self.rows]
        return Gradients(self.model, tables, rows)


def choose_update(
    config: OptimizerConfig, by_rows: bool
) -> Callable[..., tuple[Params, optax.OptState]]:
    """Returns the cheapest of the functions below that is right for this optimiser."""
    if not by_rows:
        return update_dense
    return add_rows if config.name == "sgd" and config.clip_norm is None else update_rows


def update_dense(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    state: optax.OptState,
    gradients: Gradients,
    rate: Array,
) -> tuple[Params, optax.OptState]:
    """Updates every parameter, as decay and averaging need."""
    tables = jax.tree.map(jnp.zeros_like, params["tables"]) | gradients.tables
    for name, ids, values in gradients.rows:
        tables[name] = tables[name].at[ids].add(values)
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
