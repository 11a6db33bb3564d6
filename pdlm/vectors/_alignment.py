"""Aligning two languages' vectors: orthogonal Procrustes, refined and read out with CSLS.

CSLS and the refinement are those of Conneau et al. 2018.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pdlm.config import NOT_NEGATIVE, check_encoding, require
from pdlm.data import Matrix, word_lists
from pdlm.errors import UserError
from pdlm.system import say
from pdlm.training import Lookup
from pdlm.vectors import _plots
from pdlm.vectors._vectors import (
    PathLike,
    Vectors,
    as_vectors,
    folded,
    product_blocks,
    unit_rows,
)

_NEIGHBOURS = 10  # that measure how much of a hub a word is
_REFINING_WORDS = 15_000  # the most frequent of each language
_PLOTTED_PAIRS = 15


@dataclasses.dataclass(frozen=True, eq=False)
class Alignment:
    """Two languages in one space. `align` makes one.

    Attributes:
        source: The source's vectors, centred, at unit length and rotated.
        target: The target's vectors, centred and at unit length.
        rotation: The orthogonal matrix that the source's vectors were multiplied by.
        result: What `pdlm vectors align --json` prints.
    """

    source: Vectors
    target: Vectors
    rotation: Matrix
    result: dict[str, Any]
    _pairs: np.ndarray = dataclasses.field(repr=False)

    def plot(self, path: PathLike) -> None:
        """Draws some words and their translations before and after, as .png, .pdf or .svg.

        They are from `test`, or else from the dictionary that the rotation was fitted to.
        """
        ours, theirs = self._pairs.T
        cosines = np.sum(self.source.matrix[ours] * self.target.matrix[theirs], 1)
        # Each word's nearest translation, for words evenly spaced by frequency: not the best ones.
        order = np.lexsort((-cosines, ours))
        best = order[np.unique(ours[order], return_index=True)[1]]
        shown = best[np.unique(np.linspace(0, len(best) - 1, _PLOTTED_PAIRS).astype(int))]
        ours, theirs = ours[shown], theirs[shown]
        after, target = self.source.matrix[ours], self.target.matrix[theirs]
        words = [self.source.words[i] for i in ours], [self.target.words[i] for i in theirs]
        _plots.before_and_after(path, words, after @ self.rotation.T, after, target)


def align(
    source: Vectors | PathLike,
    target: Vectors | PathLike,
    dictionary: PathLike,
    *,
    test: PathLike | None = None,
    refine: int = 5,
    encoding: str = "utf-8",
) -> Alignment:
    """Rotates one language's vectors onto another's.

    Args:
        source: `Vectors`, or a path that `load` takes.
        target: Likewise, with as many features.
        dictionary: A file with a source word and a translation on each line.
        test: Such a file of other words, on which precision at 1 and 5 is measured.
        refine: Rounds that add the words which are each other's nearest to the dictionary.
        encoding: That of a dictionary which is not plainly Unicode.
    """
    require("refine", refine, NOT_NEGATIVE)
    check_encoding(encoding, "encoding")
    paths = [Path(path).expanduser() for path in (dictionary, test) if path is not None]
    listed = [word_lists.dictionary(path, encoding) for path in paths]
    source, target = as_vectors(source), as_vectors(target)
    if (ours := source.matrix.shape[1]) != (theirs := target.matrix.shape[1]):
        raise UserError(
            f"The source has {ours} features and the target {theirs}. Train both with one "
            "model.features."
        )
    known, *tested = (_rows(*one, source, target) for one in zip(paths, listed, strict=True))
    if len(known) < ours:
        say(
            f"Warning: only {len(known)} pairs of {dictionary} have vectors, which is too few to "
            f"fix a rotation of {ours} features. Add pairs, with the source's word first."
        )
    x, y = _centred(source.matrix), _centred(target.matrix)
    rotation = _procrustes(x[known[:, 0]], y[known[:, 1]])
    for _ in range(refine):
        found = _mutual_neighbours(x[:_REFINING_WORDS] @ rotation, y[:_REFINING_WORDS])
        pairs = np.unique(np.r_[known, found], axis=0)
        rotation = _procrustes(x[pairs[:, 0]], y[pairs[:, 1]])

    x = x @ rotation
    result = {"dictionary": {"pairs": len(set(listed[0])), "covered": len(known)}}
    if tested:
        if seen := len(np.intersect1d(tested[0][:, 0], known[:, 0])):
            say(f"Warning: {seen} words of {test} are in {dictionary} too, which flatters them.")
        words = len({word for word, _ in listed[1]})
        result["test"] = {"words": words} | _precision(x, y, tested[0])
    aligned = Vectors(source.words, x, source.counts), Vectors(target.words, y, target.counts)
    return Alignment(*aligned, rotation, result, [known, *tested][-1])


def _rows(path: Path, pairs: list[tuple[str, str]], source: Vectors, target: Vectors) -> np.ndarray:
    """The pairs that both sides have vectors for, as `[pairs, 2]`."""
    sides = zip((source, target), zip(*pairs, strict=True), strict=True)
    found = np.stack([Lookup(vectors.words, folded)(words) for vectors, words in sides], 1)
    if not len(found := np.unique(found[(found >= 0).all(1)], axis=0)):
        raise UserError(
            f"No pair of {path}, such as {' '.join(pairs[0])!r}, has vectors on both sides. Put "
            "the source's word first, or swap --source and --target."
        )
    return found


def _centred(matrix: Matrix) -> Matrix:
    """Without its mean, which no translation shares."""
    unit = unit_rows(matrix)
    return unit_rows(unit - unit.mean(0, dtype=float).astype(np.float32))


def _procrustes(x: Matrix, y: Matrix) -> Matrix:
    """The orthogonal W with the least ‖xW - y‖."""
    left, _, right = np.linalg.svd(x.T.astype(float) @ y)
    return (left @ right).astype(np.float32)


def _csls(queries: Matrix, own: Matrix, other: Matrix) -> Iterator[tuple[slice, Matrix]]:
    """Blocks of 2 cos(query, word) - the word's mean cosine to its neighbours in `own`.

    The query's own mean is left out, since it changes no ranking.
    """
    count = min(_NEIGHBOURS, len(own))
    hubness = np.concatenate(
        [np.partition(s, -count, 1)[:, -count:].mean(1) for _, s in product_blocks(other, own)]
    )
    return ((part, 2 * scores - hubness) for part, scores in product_blocks(queries, other))


def _mutual_neighbours(x: Matrix, y: Matrix) -> np.ndarray:
    there, back = (
        np.concatenate([scores.argmax(1) for _, scores in _csls(a, a, b)])
        for a, b in ((x, y), (y, x))
    )
    (ours,) = np.nonzero(back[there] == np.arange(len(x)))
    return np.stack([ours, there[ours]], 1)


def _precision(x: Matrix, y: Matrix, pairs: np.ndarray) -> dict[str, Any]:
    """The share of words that have any of their translations among the first 1, or 5."""
    words, ranks = np.unique(pairs[:, 0]), []
    for part, scores in _csls(x[words], x, y):
        for word, own in zip(words[part], scores, strict=True):
            right = own[pairs[pairs[:, 0] == word, 1]]
            # A tie with a wrong word counts against it.
            ranks.append((own >= right.max()).sum() - (right == right.max()).sum())
    shares = {f"precision_at_{k}": float(np.mean(np.array(ranks) < k)) for k in (1, 5)}
    return {"covered": len(words), **shares}
