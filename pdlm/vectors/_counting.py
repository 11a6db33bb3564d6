"""Count vectors: a sparse co-occurrence matrix, its weighting, and its truncated SVD."""

import numpy as np
import scipy.sparse.linalg
from scipy.sparse import csr_array

from pdlm.config import VectorsConfig
from pdlm.errors import UserError
from pdlm.vectors._contexts import cooccurrences as cooccurrences

_DECADES = 38  # float32 holds numbers from 1e-38 to 1e38.


def weighted(counts: csr_array, options: VectorsConfig) -> csr_array:
    """Returns counts, PMI or PPMI. A pair that was never seen stays 0, which keeps it sparse."""
    if options.weighting == "raw":
        return counts
    pairs = counts.tocoo()
    word_totals, context_totals = counts.sum(1), counts.sum(0)
    relative = context_totals / context_totals.max()
    smoothed = np.where(context_totals > 0, relative**options.smoothing, 0)
    with np.errstate(divide="ignore", over="ignore"):
        pmi = np.log(pairs.data / word_totals[pairs.row] * smoothed.sum() / smoothed[pairs.col])
    if not np.isfinite(pmi).all():
        raise UserError(
            f"vectors.smoothing={options.smoothing:g} makes the PMI of rare contexts infinite. "
            "Lower it; 0.75 and 1 are usual."
        )
    kept = pmi > 0 if options.weighting == "ppmi" else slice(None)
    return csr_array((pmi[kept], (pairs.row[kept], pairs.col[kept])), counts.shape)


def factorized(matrix: csr_array, features: int, singular_power: float, seed: int) -> np.ndarray:
    """Returns U Sᵖ for the largest singular values. Columns past the matrix's rank are 0."""
    if singular_power > 1:  # One singular value is quick to find, and all of them are not.
        _check_scale(_truncated_svd(matrix, 1, seed)[1][0], singular_power)
    left, values = _truncated_svd(matrix, features, seed)
    # A singular vector's sign is arbitrary; this makes it the same on every machine.
    signs = np.sign(left[np.abs(left).argmax(0), np.arange(len(values))])
    scales = np.where(values > 1e-6 * values[0], values**singular_power, 0)
    has_no_contexts = np.diff(matrix.indptr) == 0
    left[has_no_contexts] = 0
    vectors = (left * signs * scales).astype(np.float32)
    return np.pad(vectors, [(0, 0), (0, features - len(values))])


def _truncated_svd(matrix: csr_array, rank: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the left singular vectors of up to `rank` singular values, and those, falling."""
    if min(matrix.shape) <= 2 * rank + 1:  # Too small for Lanczos iterations.
        left, values, _ = np.linalg.svd(matrix.toarray(), full_matrices=False)
    else:
        start = np.random.default_rng(seed).standard_normal(min(matrix.shape))
        left, values, _ = scipy.sparse.linalg.svds(
            matrix.astype(np.float32), rank, v0=start.astype(np.float32)
        )
    order = np.argsort(-values, kind="stable")[:rank]
    return left[:, order], values[order]


def _check_scale(largest: float, singular_power: float) -> None:
    """Refuses a power that takes the largest singular value out of float32's range."""
    decades = abs(float(np.log10(largest)))
    if decades * singular_power > _DECADES:
        raise UserError(
            f"vectors.singular_power={singular_power:g} takes the largest singular value, "
            f"{largest:.3g}, out of float32's range. Use at most {int(_DECADES / decades)}, in a "
            "new --workdir; 0 to 1 are usual."
        )
