"""Tagging as a task: the output table has a row for each tag."""

import dataclasses
from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm import noise
from pdlm.config import Config
from pdlm.encoders._passages import batched
from pdlm.encoders.tagger.inputs import Examples, Inputs, Text
from pdlm.encoders.tagger.treebank import UNTAGGED, Treebank
from pdlm.language import bucket_metrics
from pdlm.models import BiLSTMTagger, Keys, Params, uniform
from pdlm.objective import Context, scores
from pdlm.system import parallel
from pdlm.training import CLEAN, Batch, Evaluation, InitialValues, Prediction, Weights, replacements

TaggedExamples = tuple[Examples, np.ndarray]  # with each word's tag, or `UNTAGGED`


class TaggerModel:
    """Runs a tagger's parameters, in training and after it."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._config, self.inputs = config, inputs
        sizes = inputs.lexicon.speller.sizes if inputs.lexicon.speller else None
        self._module = BiLSTMTagger(config.model, config.characters, sizes, config.dtype)
        self._sharded = parallel.Sharded(self._likeliest)

    def init(self, key: Array, vectors: dict[str, Array], examples: Examples) -> Params:
        """Returns `params["model"]`, with zeros in the place of a fine-tuned encoder."""
        model, features = {}, examples.columns | vectors
        if tuned := self.inputs.tuned:
            model["encoder"] = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tuned.params)
            features["layers"] = jnp.zeros((*examples.places.shape, tuned.layers, tuned.features))
        return model | {"tagger": self._module.init(key, features, examples.lengths)["params"]}

    def rows(self, examples: Examples) -> dict[str, Array]:
        return {"words": jnp.asarray(examples.columns["ids"])} if self._config.tagger.words else {}

    def hidden(
        self, model: Params, vectors: dict[str, Array], examples: Examples, keys: Keys | None
    ) -> Array:
        """Returns a hidden vector for each word. `keys` turn dropout on."""
        own_keys, encoder_keys = (None, None) if keys is None else keys.split(2)
        features = examples.columns | vectors
        if tuned := self.inputs.tuned:
            layers = tuned.apply(model["encoder"], examples.encoder, encoder_keys)
            features["layers"] = layers[:, 1:]
        variables = {"params": model["tagger"]}
        return cast(Array, self._module.apply(variables, features, examples.lengths, own_keys))

    def tag(self, params: Params, text: Text) -> np.ndarray:
        """Returns the likeliest tag of each word."""
        tags = np.zeros(len(text.ids), np.int32)
        rows = parallel.padded_size(self._config.batch_size)
        for batch in batched(text.passages, lambda _: rows):
            examples = self.inputs.examples(text, batch, rows)
            kept = examples.places >= 0
            tags[examples.places[kept]] = np.asarray(self._sharded(params, examples))[kept]
        return tags

    def _likeliest(self, params: Params, examples: Examples) -> Array:
        tables = params["tables"]
        vectors = {name: tables[name][ids] for name, ids in self.rows(examples).items()}
        hidden = self.hidden(params["model"], vectors, examples, None)
        return parallel.gather((scores(hidden, tables["tags"]) + tables["bias"]).argmax(-1))


class TaggerTask:
    """A batch is `batch_size` sentences of about one length. See `Task` for the methods."""

    def __init__(self, config: Config, treebank: Treebank) -> None:
        self._config = config
        inputs = Inputs(config, treebank.vocabulary, treebank.network, treebank.vectors)
        self._texts = {
            split: inputs.text(sentences, cached=True)
            for split, sentences in treebank.sentences.items()
        }
        # A task outlives its run, so that later runs share its compiled step. It must not keep an
        # encoder or a table of vectors alive, and the texts now hold all that it needs of them.
        self._treebank = dataclasses.replace(treebank, network=None, vectors=None)
        self._inputs = Inputs(config, treebank.vocabulary, inputs.tuned, None)
        self._model = TaggerModel(config, self._inputs)
        self.output = ("tags", "bias")
        self.positions: int | None = None
        self.row_rates: dict[str, np.ndarray] = {}
        self.module_rates = {"encoder": config.tagger.encoder_rate} if self._inputs.tuned else {}

    def init(self, key: Array) -> Params:
        words_key, tags_key, model_key = jax.random.split(key, 3)
        config, tags, text = self._config.model, len(self._treebank.tags), self._texts["train"]
        tables = {
            "tags": uniform(0.1)(tags_key, (tags, 2 * config.hidden)),
            "bias": jnp.zeros(tags),
        }
        if self._config.tagger.words:
            shape = (len(self._treebank.vocabulary), config.features)
            tables["words"] = uniform(0.1)(words_key, shape)
        examples = self._inputs.examples(text, text.passages[:1], 1)
        vectors = {name: tables[name][ids] for name, ids in self._model.rows(examples).items()}
        return {"tables": tables, "model": self._model.init(model_key, vectors, examples)}

    def fresh_carry(self) -> tuple[()]:
        return ()

    def noise(self) -> noise.Noise:
        return noise.uniform(len(self._treebank.tags))

    def steps(self, seed: int, epoch: int) -> int:
        return len(batched(self._texts["train"].passages, lambda _: self._config.batch_size))

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        text, gold = self._texts["train"], self._treebank.gold["train"]
        if self._config.corruption.share:
            wrong = replacements(self._config.corruption, gold, len(self._treebank.tags), seed)
            gold = np.where((wrong == CLEAN) | (gold == UNTAGGED), gold, wrong)
        size, rng = self._config.batch_size, np.random.default_rng([seed, epoch])
        shuffled = (text.passages[index] for index in rng.permutation(len(text.passages)))
        batches = batched(shuffled, lambda _: size)
        for index in rng.permutation(len(batches))[cursor:].tolist():
            examples = self._inputs.examples(text, batches[index], size)
            if self._config.data.word_dropout:
                self._treebank.vocabulary.drop(examples.columns["ids"], seed, epoch, index)
            tags = np.where(examples.places >= 0, gold[examples.places], UNTAGGED)
            yield Batch((examples, tags), np.ones(size, np.float32))

    def rows(self, examples: TaggedExamples) -> dict[str, Array]:
        return self._model.rows(examples[0])

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: TaggedExamples,
        carry: tuple[()],
        keys: Keys,
    ) -> Prediction:
        inputs, tags = examples
        hidden = self._model.hidden(model, vectors, inputs, keys)
        targets, weights = jnp.maximum(tags, 0), (tags != UNTAGGED).astype(jnp.float32)
        return Prediction(hidden, targets, weights, Context.along(targets), jnp.zeros(()), ())

    def evaluate(self, weights: Weights, split: str) -> Evaluation:
        text, gold = self._texts[split], self._treebank.gold[split]
        is_right = self._model.tag(weights.params, text) == gold
        counted = gold != UNTAGGED
        # `bucket_metrics` averages minus its input, so each "cross-entropy" is an accuracy.
        table = bucket_metrics(
            -is_right.astype(float),
            text.ids,
            self._treebank.vocabulary.counts,
            buckets=self._config.eval.buckets,
            where=counted,
        )
        for row in [*table["buckets"], table["unknown"]]:
            row["accuracy"] = row.pop("cross_entropy")
        accuracy = float(is_right[counted].mean())
        followed = {"accuracy": accuracy, "unknown_accuracy": table["unknown"]["accuracy"]}
        result = {"accuracy": accuracy, "tokens": int(counted.sum())} | table
        return Evaluation(result, followed)


def pretrained_encoder(config: Config, treebank: Treebank) -> InitialValues | None:
    """Returns the parameters that a fine-tuned encoder starts from, or `None` without one."""
    if not (config.tagger.fine_tune and treebank.network):
        return None
    return InitialValues({}, {"encoder": treebank.network.params})
