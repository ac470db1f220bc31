"""The last step, on the host: from a lane's finite rows to unit vectors and probabilities."""

import math

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Floats

_LEAST_NORM = 1e-12  # so that a zero vector stays zero


def normalized(vectors: Floats) -> Floats:
    """Scale each row to unit length, in place. The sums are in fp64, where no square overflows."""
    if len(vectors) == 1:  # a query, where each NumPy call counts
        row = vectors[0].astype(np.float64)
        vectors *= 1 / max(math.sqrt(row.dot(row)), _LEAST_NORM)
    else:
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
        vectors *= (1 / np.maximum(norms, _LEAST_NORM)).astype(np.float32)[:, None]
    return vectors


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def softmax(logits: Floats) -> NDArray[np.float64]:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
