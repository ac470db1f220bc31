"""What the CPU peers share: the settings to try, and the way from text to padded batches."""

import os
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.workloads import Kind

Feed = dict[str, NDArray[np.int32]]
Vectors = NDArray[np.float32]
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
CPUS = len(os.sched_getaffinity(0))


def threads_and_batches(kind: Kind) -> list[tuple[int, int]]:
    """Half of the CPUs is often all of the cores, and a query may be quicker on fewer still."""
    half, quarter = max(CPUS // 2, 1), max(CPUS // 4, 1)
    if kind is Kind.QUERY:
        pairs = [(CPUS, 1), (half, 1), (quarter, 1)]
    else:
        pairs = [(CPUS, 1), (CPUS, 4), (CPUS, 16), (half, 4), (half, 16)]
    return list(dict.fromkeys(pairs))


def describe(kind: Kind, threads: int, batch: int) -> str:
    return f"{threads} threads" + ("" if kind is Kind.QUERY else f", batch {batch}")


def embed_sorted(
    tokenizer: Tokenizer,
    infer: Callable[[list[Feed]], Iterable[Vectors]],
    batch: int,
    texts: list[str],
) -> Vectors:
    """Infer batches of like lengths, longest first, and return the vectors in input order."""
    if len(texts) == 1:  # spares a query the tokenizer's thread pool, and the sort
        (vectors,) = infer([pad([tokenizer.encode(texts[0]).ids])])
        return vectors
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
    feeds = [pad([ids[row] for row in order[i : i + batch]]) for i in range(0, len(ids), batch)]
    return np.concatenate(list(infer(feeds)))[np.argsort(order)]


def pad(sequences: list[list[int]]) -> Feed:
    ids, mask, types = np.zeros((3, len(sequences), max(map(len, sequences))), np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
        mask[row, : len(sequence)] = 1
    return dict(zip(INPUTS, (ids, mask, types), strict=True))
