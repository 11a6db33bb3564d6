"""What the tasks of ELMo and BERT share: shuffled chunks, no state, and one evaluation."""

import abc
import math
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Corpus
from pdlm.language import Scorer, bucket_metrics
from pdlm.models import Keys, Params
from pdlm.noise import Noise
from pdlm.system import parallel
from pdlm.training import Batch, Evaluation, Prediction, Weights, noise_for

# Outcomes of a side task by name: whether each example's is right, and whether it counts.
Outcomes = dict[str, tuple[Array, Array]]
ExamplesT = TypeVar("ExamplesT")  # a batch of examples, as a named tuple of arrays


class PretrainingTask(abc.ABC, Generic[ExamplesT]):
    """A task that cuts each split into chunks, and makes one example of each chunk.

    `Task` describes the methods that have no docstring.
    """

    def __init__(self, config: Config, corpus: Corpus, output: str, counts: np.ndarray) -> None:
        self._config, self._corpus, self._counts = config, corpus, counts
        self.output, self._scorer = (output, "bias"), Scorer(config, output)
        self.positions: int | None = config.batch_size * config.window
        self.row_rates: dict[str, np.ndarray] = {}
        self.module_rates: dict[str, float] = {}
        self._sharded = parallel.Sharded(self._score_batch)

    @abc.abstractmethod
    def chunks(self, split: str) -> int:
        """Returns the number of examples in a split."""

    @abc.abstractmethod
    def examples(
        self, split: str, chunks: Sequence[int], rows: int, seed: int, epoch: int
    ) -> ExamplesT:
        """Returns a batch of `rows` examples: those chunks, then padding."""

    @abc.abstractmethod
    def targets(self, split: str, chunks: Sequence[int], examples: ExamplesT) -> np.ndarray:
        """Returns the ids that the examples predict, in the shape of `Prediction.targets`.

        Each unknown word keeps an id of its own.
        """

    @abc.abstractmethod
    def rows(self, examples: ExamplesT) -> dict[str, Array]: ...

    @abc.abstractmethod
    def predict(
        self, model: Params, vectors: dict[str, Array], examples: ExamplesT, keys: Keys | None
    ) -> tuple[Prediction, Outcomes]:
        """Returns the prediction, and any side task's outcomes. `keys` turn dropout on."""

    def fresh_carry(self) -> tuple[()]:
        return ()

    def noise(self) -> Noise:
        return noise_for(self._config.loss, self._corpus, self._counts)

    def steps(self, seed: int, epoch: int) -> int:
        return math.ceil(self.chunks("train") / self._config.batch_size)

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        size = self._config.batch_size
        order = np.random.default_rng([seed, epoch]).permutation(self.chunks("train"))
        for start in range(cursor * size, len(order), size):
            chunks = order[start : start + size].tolist()
            yield Batch(
                self.examples("train", chunks, size, seed, epoch), np.ones(size, np.float32)
            )

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: ExamplesT,
        carry: tuple[()],
        keys: Keys,
    ) -> Prediction:
        return self.predict(model, vectors, examples, keys)[0]

    def evaluate(self, weights: Weights, split: str) -> Evaluation:
        ids, log_probs, outcomes = self._score_split(weights, split)
        raw, calibrated = log_probs.T
        vocabulary, counts = self._corpus.vocabulary, np.maximum(self._counts, 1)
        known = vocabulary.known(ids) if self._corpus.unknown_words else ids
        columns = {
            "cross_entropy": -raw,
            "calibrated_cross_entropy": -calibrated,
            "unigram_cross_entropy": -np.log(counts / counts.sum())[known],
            **outcomes,
        }
        means = {name: float(x.sum(dtype=float) / max(len(x), 1)) for name, x in columns.items()}
        by_frequency = bucket_metrics(
            raw,
            ids,
            vocabulary.counts,
            buckets=self._config.eval.buckets,
            calibrated_log_probs=calibrated,
        )
        result = means | {"tokens": len(ids)} | by_frequency
        return Evaluation(result, means | {"buckets": by_frequency["buckets"]})

    def _score_split(
        self, weights: Weights, split: str
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Returns the targets, their raw and calibrated log-probabilities, and the outcomes."""
        weights, size = parallel.replicate(weights), self._config.batch_size
        all_chunks, rows = range(self.chunks(split)), parallel.padded_size(size)
        targets, log_probs = [], []
        outcomes: dict[str, list[np.ndarray]] = {}
        for start in all_chunks[::size]:
            chunks = all_chunks[start : start + size]
            examples = self.examples(split, chunks, rows, 0, 0)  # The same for every run.
            values, is_target, batch_outcomes = self._sharded(weights, examples)
            is_target = np.asarray(is_target)
            targets.append(self.targets(split, chunks, examples)[is_target])
            log_probs.append(np.asarray(values)[is_target])
            for name, (is_right, counts) in batch_outcomes.items():
                outcomes.setdefault(name, []).append(np.asarray(is_right)[np.asarray(counts)])
        joined = {name: np.concatenate(parts) for name, parts in outcomes.items()}
        return np.concatenate(targets), np.concatenate(log_probs), joined

    def _score_batch(self, weights: Weights, examples: ExamplesT) -> tuple[Array, Array, Outcomes]:
        """Returns the log-probabilities, which of them belong to targets, and the outcomes."""
        tables = weights.params["tables"]
        vectors = {name: tables[name][ids] for name, ids in self.rows(examples).items()}
        out, outcomes = self.predict(weights.params["model"], vectors, examples, None)
        window = (out.hidden, out.context, out.targets)
        values = self._scorer.in_blocks(self._scorer.read_log_probs, weights, 1.0, *window)
        return parallel.gather((values, out.weights > 0, outcomes))
