"""Cosines between many vectors, in bounded memory."""

from collections.abc import Iterator

import numpy as np

from pdlm.data import Matrix

_BLOCK_SCORES = 2**24


def unit_rows(matrix: np.ndarray) -> Matrix:
    """Returns the matrix with each row scaled to length 1. A row of zeros stays as it is."""
    # In float64, since the squares of large float32 numbers overflow.
    lengths = np.sqrt(np.einsum("...d,...d->...", matrix, matrix, dtype=float))
    divisors = np.where(lengths > 0, lengths, 1)[..., None]
    return np.divide(matrix, divisors, out=np.empty(matrix.shape, np.float32))


def matmul_blocks(queries: Matrix, table: Matrix) -> Iterator[tuple[slice, Matrix]]:
    """Yields `queries @ table.T` a few rows at a time, each block with its slice of `queries`."""
    size = max(_BLOCK_SCORES // len(table), 1)
    for start in range(0, len(queries), size):
        block = slice(start, start + size)
        yield block, queries[block] @ table.T
