"""Count vectors: a sparse co-occurrence matrix, its weighting, and its truncated SVD."""

from collections.abc import Iterable, Iterator

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from scipy.sparse import csr_array

from pdlm.config import Config, DataConfig, VectorsConfig
from pdlm.data import Corpus, Vocabulary, WordIds, conllu, sources, text
from pdlm.errors import UserError

_BLOCK = 2**22  # tokens that are paired at a time
_MOST_SENTENCE_PAIRS = 2**30  # some 12 GB


def cooccurrences(config: Config, corpus: Corpus) -> csr_array:
    """How often each word occurs with each context. `<eos>` and `<unk>` have empty rows."""
    vocabulary, contexts = corpus.vocabulary, config.vectors.contexts
    if contexts == "dependency":
        return _arcs(config.data, vocabulary)
    size = len(vocabulary)
    lines = _lines(np.asarray(corpus.splits["train"]), vocabulary)
    if contexts == "sentence":
        return _within_lines(lines, size, config.data)
    counts, held = csr_array((size, size)), np.zeros((2, 0), np.int64)
    for block in lines:
        words, numbers = joined = np.concatenate([held, block], 1)
        for distance in range(1, min(config.window, len(words) - 1) + 1):
            later = np.arange(max(distance, held.shape[1]), len(words))
            later = later[numbers[later] == numbers[later - distance]]
            counts += _counted(words[later - distance], words[later], (size, size))
        held = joined[:, -config.window :]
    return counts + counts.T


def weighted(counts: csr_array, options: VectorsConfig) -> csr_array:
    """Counts, PMI or PPMI. A pair that was never seen stays 0, so the matrix stays sparse."""
    if options.weighting == "raw":
        return counts
    pairs, contexts = counts.tocoo(), counts.sum(0)
    smoothed = np.where(contexts > 0, (contexts / contexts.max()) ** options.smoothing, 0)
    pmi = np.log(pairs.data / counts.sum(1)[pairs.row] * smoothed.sum() / smoothed[pairs.col])
    kept = pmi > 0 if options.weighting == "ppmi" else slice(None)
    return csr_array((pmi[kept], (pairs.row[kept], pairs.col[kept])), counts.shape)


def factorized(matrix: csr_array, features: int, singular_power: float, seed: int) -> np.ndarray:
    """U Sᵖ for the largest singular values. Columns past the matrix's rank are 0."""
    if min(matrix.shape) <= 2 * features + 1:  # Too small for Lanczos iterations.
        left, values, _ = np.linalg.svd(matrix.toarray(), full_matrices=False)
    else:
        start = np.random.default_rng(seed).standard_normal(min(matrix.shape))
        left, values, _ = scipy.sparse.linalg.svds(
            matrix.astype(np.float32), features, v0=start.astype(np.float32)
        )
    order = np.argsort(-values, kind="stable")[:features]
    left, values = left[:, order], values[order]
    # A singular vector's sign is arbitrary; this makes it the same on every machine.
    signs = np.sign(left[np.abs(left).argmax(0), np.arange(len(order))])
    scales = np.where(values > 1e-6 * values[0], values**singular_power, 0)
    left[np.diff(matrix.indptr) == 0] = 0
    return np.pad(left * signs * scales, [(0, 0), (0, features - len(order))]).astype(np.float32)


def _counted(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows)), (rows.astype(np.int32), columns.astype(np.int32))), shape)


def _lines(ids: np.ndarray, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Blocks of `[2, tokens]`: the words that have vectors, and the numbers of their lines."""
    ended = 0
    for start in range(0, len(ids), _BLOCK):
        block = ids[start : start + _BLOCK]
        numbers = ended + np.cumsum(block == vocabulary.eos)
        ended = int(numbers[-1])
        yield np.stack([block, numbers])[:, (block != vocabulary.eos) & (block != vocabulary.unk)]


def _within_lines(lines: Iterable[np.ndarray], size: int, data: DataConfig) -> csr_array:
    words, numbers = np.concatenate(list(lines), 1)
    bags = _counted(numbers, words, (int(numbers[-1]) + 1, size))
    if (longest := int(np.diff(bags.indptr).max())) ** 2 > _MOST_SENTENCE_PAIRS:
        raise UserError(
            f"vectors.contexts=sentence pairs all words of a line, and a line of {data.source} has "
            f"{longest:,} distinct ones. Put each sentence on a line, or use "
            "vectors.contexts=window."
        )
    counts = csr_array(bags.T @ bags - scipy.sparse.diags_array(bags.sum(0)))
    counts.eliminate_zeros()
    return counts


def _arcs(data: DataConfig, vocabulary: Vocabulary) -> csr_array:
    """A context is a word, a relation and a direction, as in Levy and Goldberg 2014."""
    part = sources.parts(data, ["train"])["train"]
    if part.kind != "conllu":
        raise UserError(
            f"vectors.contexts=dependency needs a .conllu file, not data.source={data.source}. "
            "Give a treebank whose name ends so, or use vectors.contexts=window."
        )
    known, size = WordIds(vocabulary.words), len(vocabulary)
    relations: dict[str, int] = {}
    found = [np.zeros((0, 3), np.int64)]
    for sentence in conllu.read(part.files[0], data.encoding):
        ids = known.encode([text.as_token(word.form, data) for word in sentence])
        arcs = [
            (ids[i], ids[word.head - 1], relations.setdefault(word.relation, len(relations)))
            for i, word in enumerate(sentence)
            if word.head
        ]
        found.append(np.array(arcs, np.int64).reshape(-1, 3))
    every = np.concatenate(found)
    if not len(every):
        raise UserError(f"{part.name} has no arcs. Fill its HEAD column, or use another treebank.")
    is_word = (every[:, :2] < size) & ~np.isin(every[:, :2], [vocabulary.eos, vocabulary.unk])
    dependents, heads, labels = every[is_word.all(1)].T
    contexts = np.r_[2 * labels * size + heads, (2 * labels + 1) * size + dependents]
    seen, columns = np.unique(contexts, return_inverse=True)
    return _counted(np.r_[dependents, heads], columns, (size, max(len(seen), 1)))
