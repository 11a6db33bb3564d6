"""Intrinsic evaluation: word similarity and analogies, overall and by word frequency."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pdlm.config import BUCKETS, check_encoding, require
from pdlm.data import word_lists
from pdlm.errors import UserError
from pdlm.language import between
from pdlm.vectors._vectors import (
    PathLike,
    Vectors,
    as_vectors,
    folded,
    product_blocks,
    rows_in_any_case,
    unit_rows,
)

Paths = PathLike | Sequence[PathLike]
Buckets = int | Sequence[int]
Score = Callable[[Any], dict[str, float | None]]  # of the items that an index picks


def evaluate(
    vectors: Vectors | PathLike,
    *,
    similarity: Paths = (),
    analogies: Paths = (),
    buckets: Buckets = 3,
    encoding: str = "utf-8",
) -> list[dict[str, Any]]:
    """Scores vectors on benchmark files. Case is ignored, and so is an item with an unknown word.

    Args:
        vectors: `Vectors`, or a path that `load` takes.
        similarity: Files of two words and a score a line. Their result has `spearman`.
        analogies: Files of four words a line. Their result has `accuracy` and `sections`.
        buckets: Items are grouped by their rarest word: into this many groups of equal size,
            or at these training counts.
        encoding: That of the files which are not plainly Unicode.

    Returns:
        For each file its `file`, `items`, the number `covered`, its score, and `buckets`.
    """
    return Benchmarks(similarity, analogies, buckets, encoding).score(as_vectors(vectors))


class Benchmarks:
    """Benchmark files, read once, and before any vectors that take long to load."""

    def __init__(
        self, similarity: Paths, analogies: Paths, buckets: Buckets, encoding: str
    ) -> None:
        check_encoding(encoding, "encoding")
        self._buckets = np.asarray(buckets).tolist()
        require("buckets", self._buckets, BUCKETS)
        self._pairs = [(p, word_lists.similarities(p, encoding)) for p in _paths(similarity)]
        self._analogies = [(p, word_lists.analogies(p, encoding)) for p in _paths(analogies)]
        if not self._pairs and not self._analogies:
            raise UserError(
                "There is nothing to score. Give --similarity=FILE, such as WordSim-353, or "
                "--analogies=FILE, such as word2vec's questions."
            )

    def score(self, vectors: Vectors) -> list[dict[str, Any]]:
        if isinstance(self._buckets, list) and vectors.counts is None:
            raise UserError(
                f"buckets={','.join(map(str, self._buckets))} are training counts, which a vector "
                "file lacks. Give a number of buckets, or the run's folder."
            )
        known, unit, results = rows_in_any_case(vectors), unit_rows(vectors.matrix), []
        for path, pairs in self._pairs:
            covered, rows = _covered([pair[:2] for pair in pairs], known)
            cosines = np.sum(unit[rows[:, 0]] * unit[rows[:, 1]], 1)
            given = np.array([pair.score for pair in pairs])[covered]
            score = functools.partial(_spearman, cosines, given)
            results.append(self._result(path, covered, rows, score, vectors))
        for path, questions in self._analogies:
            covered, rows = _covered([question.words for question in questions], known)
            spelling = np.array([known[folded(word)] for word in vectors.words])
            score = functools.partial(_accuracy, _answered(unit, rows, spelling))
            sections = _by_section([question.section for question in questions], covered, score)
            results.append(self._result(path, covered, rows, score, vectors) | sections)
        return results

    def _result(
        self, path: Path, covered: np.ndarray, rows: np.ndarray, score: Score, vectors: Vectors
    ) -> dict[str, Any]:
        rarest, counts = rows.max(1), vectors.counts
        if isinstance(self._buckets, list) and counts is not None:
            bucket = between(self._buckets, counts[rarest])
            groups = [np.flatnonzero(bucket == index) for index in range(len(self._buckets) + 1)]
        else:
            groups = np.array_split(np.argsort(rarest, kind="stable"), self._buckets)
        buckets = [
            {"covered": len(group), **score(group), "ranks": _range(rarest[group] + 1)}
            | {"counts": None if counts is None else _range(counts[rarest[group]])}
            for group in groups
        ]
        sizes = {"items": len(covered), "covered": len(rows)}
        return {"file": str(path), **sizes, **score(slice(None)), "buckets": buckets}


def _paths(paths: Paths) -> list[Path]:
    return [
        Path(p).expanduser() for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]


def _covered(
    items: Sequence[Sequence[str]], known: dict[str, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Which items have a vector for each word, and those items' rows."""
    rows = np.array([[known.get(folded(word), -1) for word in item] for item in items])
    covered = (rows >= 0).all(1)
    return covered, rows[covered]


def _range(values: np.ndarray) -> list[int] | None:
    return [int(values.min()), int(values.max())] if len(values) else None


def _spearman(cosines: np.ndarray, given: np.ndarray, index: Any) -> dict[str, float | None]:
    from scipy.stats import spearmanr  # It takes a second, which training should not pay.

    ours, theirs = cosines[index], given[index]
    if min(len(set(ours)), len(set(theirs))) < 2:
        return {"spearman": None}
    return {"spearman": float(spearmanr(ours, theirs).statistic)}


def _answered(unit: np.ndarray, rows: np.ndarray, spelling: np.ndarray) -> np.ndarray:
    """Whether the word nearest b - a + c, other than those three in any case, is d."""
    (a, b, c, d), right = rows.T, np.zeros(len(rows), bool)
    (variants,) = np.nonzero(spelling != np.arange(len(spelling)))
    for part, scores in product_blocks(unit[b] - unit[a] + unit[c], unit):
        asked = rows[part, :3]
        np.put_along_axis(scores, asked, -math.inf, 1)
        guesses = scores.argmax(1)
        for index in np.flatnonzero((spelling[guesses, None] == asked).any(1)):
            scores[index, variants[np.isin(spelling[variants], asked[index])]] = -math.inf
            guesses[index] = scores[index].argmax()
        right[part] = spelling[guesses] == d[part]
    return right


def _accuracy(right: np.ndarray, index: Any) -> dict[str, float | None]:
    return {"accuracy": float(right[index].mean()) if len(right[index]) else None}


def _by_section(names: list[str], covered: np.ndarray, score: Score) -> dict[str, Any]:
    each = np.array(names)
    sections = [
        {"name": name, "items": int((each == name).sum())}
        | {"covered": int((each[covered] == name).sum()), **score(each[covered] == name)}
        for name in dict.fromkeys(names)
    ]
    return {"sections": sections}
