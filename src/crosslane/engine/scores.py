"""The last step, on the host: from a lane's finite rows to probabilities and rankings."""

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Floats


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def softmax(logits: Floats) -> NDArray[np.float64]:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def best(scores: Floats, count: int) -> NDArray[np.int64]:
    """Where the highest are, highest first. In a tie the earlier one wins."""
    if count >= len(scores):
        return np.argsort(-scores, kind="stable")
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


def fused(similarities: Floats, kept: NDArray[np.int64], scores: Floats, weight: float) -> Floats:
    """One order for all the documents: those that were reranked, and then those left out.

    A cosine is within 1 of 0, so taking 2 from it puts it below any score.
    """
    out = similarities - np.float32(2 - scores.min(initial=0))
    out[kept] = (1 - weight) * scores + weight * (1 + similarities[kept]) / 2
    return out
