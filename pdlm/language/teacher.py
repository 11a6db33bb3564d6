"""A teacher within its student's training step."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdlm.config import Config
from pdlm.data import SpelledWindow
from pdlm.language.packed_readout import PackedReadout, readout_for
from pdlm.language.sources import open_source
from pdlm.models import ModelState
from pdlm.objective import Context, SoftTargets
from pdlm.training import Examples, Weights

# A row that only the student has lies so far below the teacher's least likely token. With no
# probability at all, it would make reverse kl infinite.
_SPARE_NATS = 30.0


class Inputs(NamedTuple):
    """The tokens that a student reads in a step."""

    words: Array  # [batch, time]
    lengths: Array
    positions: Array | None  # in packed rows; `None` if each row is one stretch of text
    predicted: int  # The last so many of them each have a target.


class CausalTeacher:
    """The calibrated model that `distill.teacher` names. See `training.Teacher` for the methods.

    It reads the student's rows. If both can carry a state from step to step, it does so too.
    """

    def __init__(
        self, config: Config, inputs: Callable[[Examples], Inputs], carries: bool, rows: int
    ) -> None:
        """`rows` is the size of the student's table."""
        assert config.distill.teacher is not None
        self._name, self._inputs, self._batch_size = (
            config.distill.teacher,
            inputs,
            config.batch_size,
        )
        self._rows = rows
        source = open_source(self._name, "distill.teacher")
        own = copy.deepcopy(source.config)
        self._dtype = own.dtype = own.transformer.eval_dtype = config.dtype
        self._readout = readout_for(own, source.vocabulary())
        self._carries = carries and not isinstance(self._readout, PackedReadout)

    def weights(self) -> Weights:
        return open_source(self._name, "distill.teacher").load().weights

    def fresh_carry(self) -> ModelState:
        return self._readout.initial_state(self._batch_size) if self._carries else ()

    def teach(
        self, weights: Weights, examples: Examples, carry: ModelState
    ) -> tuple[SoftTargets, ModelState]:
        readout, (words, lengths, positions, predicted) = self._readout, self._inputs(examples)
        if isinstance(readout, PackedReadout):
            if positions is None:
                positions = jnp.broadcast_to(jnp.arange(words.shape[1]), words.shape)
            hidden = readout.packed_hidden(weights, words, positions, lengths)
            context = Context.packed(words, positions)
        else:
            window = SpelledWindow(jnp.pad(words, ((0, 0), (0, 1))), lengths, None)  # type: ignore[arg-type]
            state = carry if self._carries else readout.initial_state(len(words))
            hidden, context, state = readout.hidden(weights, window, state)
            carry = state if self._carries else ()

        # The table is narrowed once, and not for each block.
        name, tables = readout.scorer.output, weights.params["tables"]
        narrow = weights._replace(
            params={"tables": tables | {name: tables[name].astype(self._dtype)}}
        )

        def logits(hidden: Array, previous: Array, earlier: Array) -> Array:
            _, calibrated = readout.scorer.logits(narrow, hidden, Context(previous, earlier))
            return _resized(calibrated, self._rows)

        per_token = jax.tree.map(lambda x: x[:, -predicted:], (hidden, *context))
        return SoftTargets(per_token, logits), carry


def _resized(logits: Array, rows: int) -> Array:
    """Returns logits for a table that has the same tokens, and fewer or more spare rows."""
    missing = rows - logits.shape[-1]
    if missing <= 0:
        return logits[..., :rows]
    unlikely = logits.min(-1, keepdims=True) - _SPARE_NATS
    return jnp.concatenate([logits, jnp.repeat(unlikely, missing, -1)], -1)
