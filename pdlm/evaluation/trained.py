"""A trained language model, opened from its run folder."""

import copy
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pdlm import parallel
from pdlm.commands import require_kind
from pdlm.config import LANGUAGE_MODELS, SEED, Config, DataConfig
from pdlm.data import text as reader
from pdlm.data.batching import Stream
from pdlm.data.corpus import corpus_for
from pdlm.data.vocabulary import Ids
from pdlm.errors import UserError, did_you_mean
from pdlm.evaluation.generation import Generator
from pdlm.evaluation.perplexity import measure, measure_tempered
from pdlm.evaluation.readout import Readout
from pdlm.evaluation.scorer import Weights
from pdlm.fields import NOT_NEGATIVE, POSITIVE, Rule, find, require
from pdlm.objective import restore_noise
from pdlm.runs.checkpoints import Checkpoint
from pdlm.runs.folder import RunFolder

PathLike = str | os.PathLike[str]

# Lines are sorted by length within groups of this many, to spare padding.
_SORTED_LINES = 1024


def weights_of(checkpoint: Checkpoint) -> Weights:
    """What a checkpoint holds of a language model."""
    return Weights(
        checkpoint.kept_params,
        restore_noise(checkpoint.arrays["noise"]),
        checkpoint.arrays["power"],
    )


class LanguageModel:
    """The best checkpoint of a run; `pdlm.load` makes one.

    All text is read with the options that the run was trained with. Only `evaluate` of
    a split needs anything but the run folder.
    """

    def __init__(self, workdir: PathLike) -> None:
        folder = RunFolder(workdir)
        self._record = folder.record()
        require_kind(self._record.config, LANGUAGE_MODELS, folder.path)
        parallel.device_count()
        best = folder.checkpoints.best()
        self._step, self._weights = best.progress.step, parallel.replicate(weights_of(best))
        self._vocabulary = folder.vocabulary()
        folder.check_vocabulary(self._vocabulary, len(self._weights.params["tables"]["bias"]))
        self._readout = Readout(self._record.config, self._vocabulary)
        self._generator = Generator(self._readout)
        self._ids = self._readout.lexicon.ids

    @property
    def config(self) -> Config:
        """A copy of the run's config."""
        return copy.deepcopy(self._record.config)

    @property
    def words(self) -> tuple[str, ...]:
        """The vocabulary, by id: most frequent first."""
        return self._vocabulary.words

    @property
    def embeddings(self) -> np.ndarray:
        """The input word table, `[vocabulary, features]`, in the order of `words`."""
        return np.array(self._weights.params["tables"]["words"])

    def evaluate(
        self,
        *,
        split: str | None = None,
        text: PathLike | None = None,
        temperature: float = 1.0,
        buckets: int | Sequence[int] | str | None = None,
        encoding: str | None = None,
    ) -> dict[str, Any]:
        """Perplexities and buckets, as one entry of `results.json`.

        Args:
            split: "valid" (the default) or "test", from the run's corpus.
            text: The path of a file to read in place of a split; "-" is standard input.
            temperature: Divides the raw and the calibrated scores.
            buckets: In place of the run's `eval.buckets`.
            encoding: That of `text`, if it differs from the run's `data.encoding`.
        """
        require("temperature", temperature, POSITIVE)
        config = self.config
        if buckets is not None:
            find(config, "eval.buckets").assign(buckets)
        if text is None:
            name = split or "valid"
            ids = self._split(name)
        elif split is not None:
            raise UserError(f"Both split={split} and text={text} were given. Choose one.")
        else:
            given = reader.open_input(text, config.data, encoding)
            name, chunks = "text", reader.tokens_of(given, config.data)
            ids = np.concatenate([np.zeros(0, np.int32), *map(self._ids.encode, chunks)])
            if not len(ids):
                raise UserError(f"text={text} is empty. Give a file with some words.")
        result = measure(self._readout, self._weights, ids, name, temperature, config.eval.buckets)
        return result | {"step": self._step}

    def temperature_curve(self, temperatures: Sequence[float]) -> list[dict[str, Any]]:
        """`evaluate` on validation at several temperatures, in one pass and raw only.

        Returns:
            For each, its `temperature`, `perplexity`, `buckets`, `unknown` and `step`.
        """
        for temperature in temperatures:
            require("temperature", temperature, POSITIVE)
        curve = measure_tempered(self._readout, self._weights, self._split("valid"), temperatures)
        return [result | {"step": self._step} for result in curve]

    def score(
        self, lines: str | Iterable[str], *, per_token: bool = False, calibrated: bool = True
    ) -> list[dict[str, Any]]:
        """The log-probability of each line, read from a fresh state after `<eos>`.

        Args:
            lines: The lines, or one string that holds them.
            per_token: Adds `words` (as written), `log_probs` and `unknown`, a value a token.
            calibrated: False gives the raw distribution.

        Returns:
            For each line, `log_prob` (natural, `<eos>` included) and `tokens`.
        """
        if isinstance(lines, str):
            lines = reader.split_lines(lines)
        return list(
            self._score(
                reader.read_records(lines, "lines", self._every_line), per_token, calibrated
            )
        )

    def score_file(
        self,
        text: PathLike,
        *,
        per_token: bool = False,
        calibrated: bool = True,
        encoding: str | None = None,
    ) -> Iterator[dict[str, Any]]:
        """`score` for a file of any size, a line at a time; "-" is standard input."""
        given = reader.open_input(text, self._every_line, encoding)
        return self._score(reader.tokens_of(given, self._every_line), per_token, calibrated)

    def generate(
        self,
        prompt: str = "",
        *,
        tokens: int = 50,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        calibrated: bool = True,
    ) -> list[str]:
        """The words that the model draws after `prompt`; `<eos>` ends a line.

        Args:
            prompt: The start of a line.
            tokens: How many to draw.
            temperature: Divides the scores; 0 always takes the likeliest word.
            top_k: Draw from the k likeliest words only.
            top_p: Then from the fewest of those whose probability reaches this.
            seed: The same seed gives the same words.
            calibrated: False draws from the raw distribution.
        """
        require("tokens", tokens, POSITIVE)
        require("temperature", temperature, NOT_NEGATIVE)
        require("top_k", 1 if top_k is None else top_k, POSITIVE)
        require("top_p", top_p, Rule(lambda p: 0 < p <= 1, "above 0 and at most 1"))
        require("seed", seed, SEED)
        words = next(reader.read_records([prompt], "prompt", self._every_line))[:-1]
        drawn = self._generator(
            self._weights,
            self._ids.encode(words),
            calibrated=calibrated,
            seed=seed,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
        )
        return [self.words[word] for word in itertools.islice(drawn, tokens)]

    @property
    def _every_line(self) -> DataConfig:
        return dataclasses.replace(self._record.config.data, keep_blank_lines=True)

    def _split(self, split: str) -> Ids:
        if split not in ("valid", "test"):
            raise UserError(
                f"split={split!r} is not known. {did_you_mean(split, ('valid', 'test'))}"
            )
        data, fix = (
            self._record.config.data,
            "To evaluate without the run's corpus, give a file with --text.",
        )
        try:
            corpus = corpus_for(self._record.config)
        except UserError as error:
            raise UserError(f"{error} {fix}") from error
        if corpus.checksum != self._record.corpus_checksum:
            raise UserError(
                f"The text of data.source={data.source} has changed since training. {fix}"
            )
        if not corpus.unknown_words:
            return corpus.splits[split]
        # Text that was read before may have given unknown words other ids.
        return self._ids.encode([*self.words, *corpus.unknown_words])[corpus.splits[split]]

    def _score(
        self, tokens: reader.Tokens, per_token: bool, calibrated: bool
    ) -> Iterator[dict[str, Any]]:
        lines = reader.lines_of(tokens)
        while group := list(itertools.islice(lines, _SORTED_LINES)):
            encoded = [self._ids.encode(line) for line in group]
            for line, ids, values in zip(
                group, encoded, self._log_probs(encoded, calibrated), strict=True
            ):
                row: dict[str, Any] = {
                    "log_prob": float(values.sum(dtype=float)),
                    "tokens": len(line),
                }
                if per_token:
                    row["words"] = [*line[:-1], reader.EOS]
                    row["log_probs"] = values.tolist()
                    row["unknown"] = (ids >= len(self._vocabulary)).tolist()
                yield row

    def _log_probs(self, lines: Sequence[Ids], calibrated: bool) -> list[np.ndarray]:
        order = sorted(range(len(lines)), key=lambda index: len(lines[index]))
        width, found = self._record.config.eval.streams, {}
        for start in range(0, len(order), width):
            indices = order[start : start + width]
            scored = self._readout(
                self._weights, [Stream(self._vocabulary.eos, lines[i]) for i in indices]
            )
            for index, values in zip(indices, scored, strict=True):
                found[index] = values.calibrated_log_prob if calibrated else values.log_prob
        return [found[index] for index in range(len(lines))]


def load(workdir: PathLike) -> LanguageModel:
    """Opens the best checkpoint of a run, finished or not."""
    return LanguageModel(workdir)


def evaluate(
    workdir: PathLike,
    *,
    split: str | None = None,
    text: PathLike | None = None,
    temperature: float = 1.0,
    buckets: int | Sequence[int] | str | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """What `pdlm evaluate` does: `load(workdir).evaluate(...)`."""
    return load(workdir).evaluate(
        split=split, text=text, temperature=temperature, buckets=buckets, encoding=encoding
    )
