"""On-policy distillation: the teacher corrects answers that the student has just drawn.

In shapes, B is the batch, K the records in a row, and T the most tokens in a record.
"""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Corpus, Ids, Mask, SubwordText, SubwordVocabulary, packing
from pdlm.errors import UserError
from pdlm.evaluation import Prompts, Rules, Stops, Weights, draw
from pdlm.language.kind import LanguageKind, evaluator_for
from pdlm.language.packed_task import PackedRows, PackedTask
from pdlm.language.teacher import Inputs
from pdlm.models import Keys, Params
from pdlm.system import parallel
from pdlm.training import Batch, Frozen, Loss


class Records(NamedTuple):
    """A batch in which each record has room for another answer. An empty place has length 0."""

    ids: Ids  # [B, K, 1 + T] the token that is read first, and then the record
    is_target: Mask  # [B, K, T]
    lengths: Ids  # [B, K]
    prompt_lengths: Ids  # [B, K] with that first token; 0 if the record keeps its own answer


def check_on_policy(config: Config, corpus: Corpus) -> None:
    """Refuses a run that has no prompts to answer, or no records to put the answers in."""
    if not config.distill.on_policy:
        return
    name = f"distill.on_policy={config.distill.on_policy:g}"
    if not (isinstance(corpus, SubwordText) and corpus.has_prompts):
        raise UserError(
            f"{name} draws answers to prompts, and data.source={config.data.source} is read "
            "without any. Name its prompts with data.prompt_field, or give chats, or drop it."
        )
    if not LanguageKind.of(config).is_transformer:
        raise UserError(
            f"{name} is for a transformer. model.kind={config.model.kind} does not read each "
            "record by itself, so drop it."
        )
    if config.data.word_dropout:
        raise UserError(f"{name} does not go with data.word_dropout=true. Drop one.")


def transformer_task(config: Config, corpus: Corpus) -> PackedTask:
    """Returns the task of a model that sees only a window."""
    return (OnPolicyTask if config.distill.on_policy else PackedTask)(config, corpus)


class OnPolicyTask(PackedTask):
    """Replaces the answers of a share of the records by the student's own, inside the step.

    An epoch has the steps that it has on fixed text. But the records are dealt out evenly and not
    packed, since the length of an answer is not known beforehand. The draws depend on the step's
    keys and weights alone, so a run resumes exactly.
    """

    def __init__(self, config: Config, corpus: Corpus) -> None:
        check_on_policy(config, corpus)
        super().__init__(config, corpus)
        self._records = [piece for row in self._rows for piece in row]
        spans = np.array([self._last_answer(piece) for piece in self._records])
        self._prompt_lengths = 1 + spans[:, 0]
        self._longest_answer = int(np.max(spans[:, 1] - spans[:, 0]))
        longest = max(piece.length for piece in self._records)
        wanted = max(int(spans[:, 0].max()) + self._longest_answer, longest)
        self._width = min(wanted, self._window)
        self._in_row = math.ceil(len(self._records) / (self.steps(0, 0) * config.batch_size))
        self._drawn_in_row = math.ceil(config.distill.on_policy * self._in_row)
        self.positions = config.batch_size * self._in_row * self._width

        vocabulary = cast(SubwordVocabulary, corpus.vocabulary)
        self._rules = Rules(Stops(vocabulary.tokenizer, vocabulary).next_state)
        # It draws as it trains: in that precision, and with the whole record in sight.
        as_trained = copy.deepcopy(config)
        as_trained.transformer.eval_dtype = config.dtype
        as_trained.transformer.eval_window = self._window
        self._student = evaluator_for(as_trained, vocabulary)

    def _last_answer(self, piece: packing.Piece) -> tuple[int, int]:
        """Returns where a record's last run of targets starts and stops. A chat has several."""
        mask = self._train.mask[piece.start : piece.stop]
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        return int(edges[-2]), int(edges[-1])

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        size = self.config.batch_size
        steps = self.steps(seed, epoch)
        rng = np.random.default_rng([seed, epoch])
        of_each_step = np.array_split(rng.permutation(len(self._records)), steps)
        roundings = rng.random(steps)
        for step in range(cursor, steps):
            numbers = of_each_step[step]
            drawn = int(self.config.distill.on_policy * len(numbers) + roundings[step])
            yield Batch(self._deal(numbers, drawn), np.ones(size, np.float32))

    def _deal(self, numbers: np.ndarray, drawn: int) -> Records:
        """Deals records to the rows in turn. The first `drawn` are to get a new answer."""
        size = self.config.batch_size
        places = self._in_row * size
        rows = [[self._records[number]] for number in numbers]
        layout = packing.lay_out(rows, self._train.ids, (places, self._width))
        ids = np.concatenate([layout.befores[:, :1], layout.targets], 1)
        ids = self._corpus.vocabulary.known(ids)
        is_target = (layout.places != packing.NOWHERE) & self._train.mask[layout.places]
        prompt_lengths = np.zeros(places, np.int32)
        prompt_lengths[:drawn] = self._prompt_lengths[numbers[:drawn]]
        flat = Records(ids, is_target, layout.lengths, prompt_lengths)
        return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]).swapaxes(0, 1), flat)

    def loss(self, params: Params, frozen: Frozen, batch: Batch, keys: Keys) -> Loss:
        """Draws the answers, and returns the usual loss with each record as a sequence."""
        split = jax.vmap(lambda key: jax.random.split(key, (2, self._in_row)), out_axes=1)
        draw_keys, record_keys = split(keys.sequences)  # each [B, K]
        weights = Weights(params, frozen.noise, frozen.power)
        rows = self.answered_rows(weights, batch.examples, draw_keys)
        rest = batch._replace(examples=None)
        rest = jax.tree.map(lambda x: jnp.repeat(x, self._in_row, 0), rest)
        keys = Keys(jnp.concatenate([keys.shared[None], record_keys.ravel()]))
        with parallel.split_activations(sequences=record_keys.size):
            return super().loss(params, frozen, rest._replace(examples=rows), keys)

    def answered_rows(self, weights: Weights, records: Records, keys: Array) -> PackedRows:
        """Returns a row for each record, `[B * K, T]`, with the new answers in their places."""
        ids, is_target, lengths, prompt_lengths = map(jnp.asarray, records)
        answers, answer_lengths = self._draw(weights, ids, prompt_lengths, keys)
        is_drawn = prompt_lengths > 0
        positions = jnp.broadcast_to(jnp.arange(self._width), is_target.shape)
        in_answer = positions - (prompt_lengths[..., None] - 1)
        is_new = is_drawn[..., None] & (in_answer >= 0)
        new = jnp.take_along_axis(answers, jnp.maximum(in_answer, 0), -1, mode="clip")

        targets = jnp.where(is_new, new, ids[..., 1:])
        words = jnp.concatenate([ids[..., :1], targets[..., :-1]], -1)
        is_target = jnp.where(is_new, in_answer < answer_lengths[..., None], is_target)
        lengths = jnp.where(is_drawn, prompt_lengths - 1 + answer_lengths, lengths)
        rows = (words, targets, positions, is_target.astype(jnp.float32), lengths)
        return PackedRows(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows))

    def _draw(
        self, weights: Weights, ids: Array, prompt_lengths: Array, keys: Array
    ) -> tuple[Array, Array]:
        """Returns each record's new answer, `[B, K, T]`, and its length."""
        # Only the first places of a row can hold a record that is to be answered.
        first = self._drawn_in_row
        words, lengths, keys = (
            jax.lax.collapse(x[:, :first], 0, 2) for x in (ids[..., :-1], prompt_lengths, keys)
        )
        limits = jnp.minimum(self._longest_answer, self._width + 1 - lengths)
        prompts = Prompts(cast(Ids, words), cast(Ids, lengths), None, cast(Ids, limits))
        drawn = draw(self._student, weights, prompts, keys[:, None], self._rules)
        unused = (0, self._in_row - first)
        return (
            jnp.pad(drawn.ids.reshape(len(ids), first, -1), ((0, 0), unused, (0, 0))),
            jnp.pad(drawn.lengths.reshape(len(ids), first), ((0, 0), unused)),
        )

    def inputs(self, examples: PackedRows) -> Inputs:
        return Inputs(examples.words, examples.lengths, examples.positions, self._width)
