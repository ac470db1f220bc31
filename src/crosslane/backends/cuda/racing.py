"""Choosing among whole ways to run a bucket, by the time from the host and back."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from crosslane.backends.cuda.link import Runner
from crosslane.backends.cuda.paging import StepBucket
from crosslane.backends.cuda.staging import Bucket
from crosslane.errors import DeviceError
from crosslane.program import Batch, Floats, Step, Stretch

_ROUNDS = 11
# To catch a gross fault. Two bf16 passes of a deep model differ by some percent, and a lone logit
# may be near zero.
_MOST_APART, _LEAST_NORM = 0.05, 1.0


def soonest(runners: Mapping[str, Runner], batch: Batch, rows: Floats | None = None) -> str:
    times: dict[str, list[float]] = {way: [] for way in runners}
    for way in [*runners] * _ROUNDS:
        runners[way](batch, rows)  # a resident kernel has left for the other
        start = time.perf_counter()
        runners[way](batch, rows)
        times[way].append(time.perf_counter() - start)
    return min(times, key=lambda way: sorted(times[way])[1])  # other processes only add time


def beats(rival: Runner, graph: Runner, batch: Batch) -> bool:
    """The rival goes first, so that it cannot pass on what the other left in the port."""
    got, want = rival(batch, None)[0], graph(batch, None)[0]
    if not np.linalg.norm(got - want) <= _MOST_APART * max(
        float(np.linalg.norm(want)), _LEAST_NORM
    ):
        raise DeviceError(f"it disagrees with the graph at {batch.token_count} tokens")
    return soonest({"graph": graph, "rival": rival}, batch) == "rival"


def sample(bucket: Bucket, max_length: int, vocabulary: int) -> Batch:
    """Random tokens that fill the bucket. A step's go to the start of page 0."""
    ids = np.random.default_rng(bucket.tokens).integers(vocabulary, size=bucket.tokens).tolist()
    if isinstance(bucket, StepBucket):
        return Step.through([Stretch(ids[:max_length], 0, [0], 1)])
    length = min(32, max_length)
    return Batch.of([ids[start : start + length] for start in range(0, len(ids), length)])


@contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, saved, strict=True):
            tensor.copy_(copy)
