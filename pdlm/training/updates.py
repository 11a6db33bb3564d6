"""Applying gradients: to whole tables, or only to the rows that a step read."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdlm import parallel
from pdlm.training.task import Params


class RowGradient(NamedTuple):
    """The gradient of some rows of a table. An id may occur many times."""

    table: str
    ids: Array  # [...]
    values: Array  # [..., *row shape]


class Gradients(NamedTuple):
    """One device's share of a step's gradient."""

    model: Any
    tables: dict[str, Array]  # of whole tables
    rows: list[RowGradient]


def update_dense(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    state: Any,
    gradients: Gradients,
    rate: Array,
) -> tuple[Params, Any]:
    """Updates every parameter, as decay and averaging need."""
    tables = jax.tree.map(jnp.zeros_like, params["tables"]) | gradients.tables
    for name, ids, values in gradients.rows:
        tables[name] = tables[name].at[ids].add(values)
    summed = parallel.total({"tables": tables, "model": gradients.model})
    updates, state = optimizer.update(summed, state, params, rate=rate)
    return optax.apply_updates(params, updates), state


def update_rows(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    state: Any,
    gradients: Gradients,
    rate: Array,
) -> tuple[Params, Any]:
    """Runs the optimiser on tables of just the rows read, at a cost that ignores their size."""
    read, tables = {}, {}
    for name, table in params["tables"].items():
        own = [rows for rows in gradients.rows if rows.table == name]
        ids = jnp.concatenate([rows.ids.ravel() for rows in own])
        values = jnp.concatenate([rows.values.reshape(-1, *table.shape[1:]) for rows in own])
        ids, values = parallel.gather((ids, values))
        # Spare places point past the table: they read as 0, and are not written.
        size = min(len(ids), len(table))
        read[name], places = jnp.unique(ids, return_inverse=True, size=size, fill_value=len(table))
        tables[name] = jax.ops.segment_sum(values, places, size)

    def ids_at(path: tuple[Any, ...]) -> Array | None:
        """The rows read, if `path` leads to a table or to the optimiser's moments of one."""
        keys = [getattr(entry, "key", None) for entry in path]
        return read[str(keys[-1])] if keys[-2:-1] == ["tables"] else None

    def take(path: tuple[Any, ...], whole: Array) -> Array:
        return (
            whole if (ids := ids_at(path)) is None else whole.at[ids].get(mode="fill", fill_value=0)
        )

    def put(path: tuple[Any, ...], whole: Array, part: Array) -> Array:
        return part if (ids := ids_at(path)) is None else whole.at[ids].set(part, mode="drop")

    few_params, few_state = jax.tree.map_with_path(take, (params, state))
    summed = {"tables": tables, "model": parallel.total(gradients.model)}
    updates, few_state = optimizer.update(summed, few_state, few_params, rate=rate)
    return jax.tree.map_with_path(
        put, (params, state), (optax.apply_updates(few_params, updates), few_state)
    )
