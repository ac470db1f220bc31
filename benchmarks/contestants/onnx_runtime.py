"""ONNX Runtime on its fused transformer graph, in fp32 or dynamically quantized."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import onnxruntime

from benchmarks.contestants import Setting
from benchmarks.contestants.batching import (
    CPUS,
    Feed,
    Vectors,
    describe,
    embed_sorted,
    threads_and_batches,
)
from benchmarks.contestants.exports import export
from benchmarks.models import Checkpoint
from benchmarks.workloads import Kind

onnxruntime.disable_telemetry_events()


class OnnxRuntime:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._path = export(checkpoint, "onnxruntime") / f"{precision}.onnx"
        self._tokenizer = checkpoint.tokenizer()
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}

    def settings(self, kind: Kind) -> list[Setting]:
        settings = [
            self._setting(describe(kind, threads, batch), threads, batch)
            for threads, batch in threads_and_batches(kind)
        ]
        if kind is Kind.BULK:
            settings.append(self._setting(f"{CPUS} streams, batch 1", 1, 1, streams=CPUS))
        return settings

    def _setting(self, name: str, threads: int, batch: int, streams: int = 1) -> Setting:
        session = self._session(threads)
        each = map if streams == 1 else ThreadPoolExecutor(streams).map

        def run(feed: Feed) -> Vectors:
            return session.run(None, feed)[0]

        embed = partial(embed_sorted, self._tokenizer, partial(each, run), batch)
        return Setting.from_text(name, embed, streams > 1)

    def _session(self, threads: int) -> onnxruntime.InferenceSession:
        if threads not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            self._sessions[threads] = onnxruntime.InferenceSession(
                self._path, options, providers=["CPUExecutionProvider"]
            )
        return self._sessions[threads]
