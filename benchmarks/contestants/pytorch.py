"""PyTorch three ways: eager on the CPU, compiled into a CUDA graph, and as the fp32 reference."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModel

from benchmarks.contestants import Call, Setting
from benchmarks.contestants.batching import (
    Feed,
    Vectors,
    describe,
    embed_sorted,
    threads_and_batches,
)
from benchmarks.contestants.encoder import Encoder
from benchmarks.models import Checkpoint
from benchmarks.workloads import Kind

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from <malloc.h>


def keep_freed_memory() -> None:
    # Have malloc keep what is freed, as the allocators advised for PyTorch do. Otherwise each
    # large activation is mapped and faulted in afresh.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Eager:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        keep_freed_memory()
        self._encoder = Encoder(checkpoint.folder, DTYPES[precision])
        self._tokenizer = checkpoint.tokenizer()

    def settings(self, kind: Kind) -> list[Setting]:
        return [
            Setting.from_text(
                describe(kind, threads, batch),
                partial(embed_sorted, self._tokenizer, partial(self._infer, threads), batch),
            )
            for threads, batch in threads_and_batches(kind)
        ]

    @torch.inference_mode()
    def _infer(self, threads: int, feeds: list[Feed]) -> list[Vectors]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        results = []
        for feed in feeds:
            ids, mask, types = map(torch.from_numpy, feed.values())
            padded = not feed["attention_mask"].all()
            results.append(self._encoder(ids, mask if padded else None, types).numpy())
        return results


class Compiled:
    """Equal lengths with no mask. Only the graph's replay is timed: nothing is copied."""

    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        encoder = Encoder(checkpoint.folder, DTYPES[precision]).to(device)
        self._forward = torch.compile(encoder, dynamic=False)
        self._tokenizer = checkpoint.tokenizer()
        self._device = device

    def settings(self, kind: Kind) -> list[Setting]:
        return [Setting("graph replay", self._capture)]

    def _capture(self, texts: list[str]) -> Call:
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        ids = torch.tensor(rows, device=self._device)
        return capture(self._forward, ids)


@torch.no_grad()
def capture(forward: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor) -> Call:
    # Compiling and the libraries' first calls cannot be captured, so they come first.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward(ids)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        vectors = forward(ids)
    return partial(_replay, graph, ids, vectors)


def _replay(graph: torch.cuda.CUDAGraph, ids: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """`ids` is here to stay alive: the graph holds only its address."""
    graph.replay()
    torch.cuda.synchronize()
    return vectors


class Reference:
    """The vectors that all are checked against: the stock model, on one text at a time."""

    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        torch.set_num_threads(min(4, torch.get_num_threads()))  # it runs while the others load
        self._model = AutoModel.from_pretrained(checkpoint.folder, dtype=DTYPES[precision])
        self._tokenizer = checkpoint.tokenizer()

    def settings(self, kind: Kind) -> list[Setting]:
        return [Setting.from_text("unbatched", self._embed)]

    @torch.inference_mode()
    def _embed(self, texts: list[str]) -> torch.Tensor:
        ids = (torch.tensor([self._tokenizer.encode(text).ids]) for text in texts)
        means = [self._model(row).last_hidden_state.mean(1) for row in ids]
        return torch.nn.functional.normalize(torch.cat(means))
