"""What the tasks of ELMo and BERT share: shuffled chunks, no state, and one evaluation."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Corpus
from pdlm.language import Scorer, bucket_metrics
from pdlm.models import Keys
from pdlm.noise import Noise
from pdlm.system import parallel
from pdlm.training import Batch, Evaluation, Prediction, Weights, noise_for

# Outcomes of a side task by name: whether each example's is right, and whether it counts.
Outcomes = dict[str, tuple[Array, Array]]


class PretrainingTask(abc.ABC):
    """See `Task` for the methods that have no docstring."""

    def __init__(self, config: Config, corpus: Corpus, output: str, counts: np.ndarray) -> None:
        self._config, self._corpus, self._counts = config, corpus, counts
        self.output, self._scorer = (output, "bias"), Scorer(config, output)
        self.positions: int | None = config.batch_size * config.window
        self.row_rates: dict[str, Any] = {}
        self.module_rates: dict[str, float] = {}
        self._sharded = parallel.Sharded(self._read)

    @abc.abstractmethod
    def chunks(self, split: str) -> int:
        """The number of examples in a split."""

    @abc.abstractmethod
    def examples(self, split: str, chunks: Sequence[int], rows: int, seed: int, epoch: int) -> Any:
        """A batch of `rows` examples: those chunks, then padding."""

    @abc.abstractmethod
    def targets(self, split: str, chunks: Sequence[int], examples: Any) -> np.ndarray:
        """The ids that the examples predict, with unknown words apart, in `Prediction`'s shape."""

    @abc.abstractmethod
    def rows(self, examples: Any) -> dict[str, Array]: ...

    @abc.abstractmethod
    def predict(
        self, model: Any, vectors: dict[str, Array], examples: Any, keys: Keys | None
    ) -> tuple[Prediction, Outcomes]:
        """Runs the model; `keys` turn dropout on."""

    def fresh_carry(self) -> Any:
        return ()

    def noise(self) -> Noise:
        return noise_for(self._config.loss, self._corpus, self._counts)

    def steps(self, seed: int, epoch: int) -> int:
        return -(-self.chunks("train") // self._config.batch_size)

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        size = self._config.batch_size
        order = np.random.default_rng([seed, epoch]).permutation(self.chunks("train"))
        for start in range(cursor * size, len(order), size):
            chunks = order[start : start + size].tolist()
            yield Batch(
                self.examples("train", chunks, size, seed, epoch), np.ones(size, np.float32)
            )

    def apply(
        self, model: Any, vectors: dict[str, Array], examples: Any, carry: Any, keys: Keys
    ) -> Prediction:
        return self.predict(model, vectors, examples, keys)[0]

    def evaluate(self, weights: Weights, split: str) -> Evaluation:
        weights, size = parallel.replicate(weights), self._config.batch_size
        every, scores, targets, outcomes = range(self.chunks(split)), [], [], []
        for start in every[::size]:
            chunks = every[start : start + size]
            examples = self.examples(split, chunks, size, 0, 0)  # The same for every run.
            values, counted, sides = self._sharded(weights, examples)
            scores.append(np.asarray(values)[np.asarray(counted)])
            targets.append(self.targets(split, chunks, examples)[np.asarray(counted)])
            outcomes.append({n: np.asarray(x)[np.asarray(real)] for n, (x, real) in sides.items()})

        ids, (raw, calibrated) = np.concatenate(targets), np.concatenate(scores).T
        vocabulary, counts = self._corpus.vocabulary, np.maximum(self._counts, 1)
        known = vocabulary.known(ids) if self._corpus.unknown_words else ids
        columns = {
            "cross_entropy": -raw,
            "calibrated_cross_entropy": -calibrated,
            "unigram_cross_entropy": -np.log(counts / counts.sum())[known],
            **{name: np.concatenate([batch[name] for batch in outcomes]) for name in outcomes[0]},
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

    def _read(self, weights: Weights, examples: Any) -> tuple[Array, Array, Outcomes]:
        tables = weights.params["tables"]
        vectors = {name: tables[name][ids] for name, ids in self.rows(examples).items()}
        out, outcomes = self.predict(weights.params["model"], vectors, examples, None)
        window = (out.hidden, out.previous, out.targets)
        values = self._scorer.in_blocks(self._scorer.read_log_probs, weights, 1.0, *window)
        return parallel.gather((values, out.weights > 0, outcomes))
