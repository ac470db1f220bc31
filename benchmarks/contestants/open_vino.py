"""OpenVINO: latency mode with static or dynamic shapes, and throughput streams behind a queue."""

import sys
from collections.abc import Callable
from functools import partial

from benchmarks import BenchmarkError
from benchmarks.contestants import Setting
from benchmarks.contestants.batching import (
    CPUS,
    INPUTS,
    Feed,
    Vectors,
    describe,
    embed_sorted,
    threads_and_batches,
)
from benchmarks.contestants.exports import export
from benchmarks.models import Checkpoint
from benchmarks.workloads import QUERY_LENGTH, Kind

# Importing OpenVINO sends a usage report, unless this module cannot be imported.
sys.modules["openvino_telemetry"] = None
import openvino as ov  # noqa: E402

Infer = Callable[[list[Feed]], list[Vectors]]


class OpenVino:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._path = export(checkpoint, "openvino") / "model.xml"
        self._tokenizer = checkpoint.tokenizer()
        self._precision = precision
        self._core = ov.Core()
        self._in_turn: dict[tuple[int, str], Infer] = {}

    def settings(self, kind: Kind) -> list[Setting]:
        settings = [
            self._setting(
                f"latency, {shapes}, {describe(kind, threads, batch)}",
                self._latency(threads, shapes),
                batch,
            )
            for shapes in (("static", "dynamic") if kind is Kind.QUERY else ("dynamic",))
            for threads, batch in threads_and_batches(kind)
        ]
        if kind is Kind.BULK:
            queue = ov.AsyncInferQueue(self._compile("THROUGHPUT", CPUS, "dynamic"))
            name, infer = f"throughput, {len(queue)} streams", partial(infer_queued, queue)
            settings += [self._setting(f"{name}, batch {n}", infer, n, True) for n in (1, 4)]
        return settings

    def _setting(self, name: str, infer: Infer, batch: int, streams: bool = False) -> Setting:
        embed = partial(embed_sorted, self._tokenizer, infer, batch)
        return Setting.from_text(name, embed, streams)

    def _latency(self, threads: int, shapes: str) -> Infer:
        if (threads, shapes) not in self._in_turn:
            request = self._compile("LATENCY", threads, shapes).create_infer_request()
            self._in_turn[threads, shapes] = lambda feeds: [
                request.infer(feed, share_inputs=True)[0] for feed in feeds
            ]
        return self._in_turn[threads, shapes]

    def _compile(self, hint: str, threads: int, shapes: str) -> ov.CompiledModel:
        model = self._core.read_model(self._path)
        if shapes == "static":
            model.reshape({name: [1, QUERY_LENGTH] for name in INPUTS})
        return compile_for_cpu(self._core, model, hint, threads, self._precision)


def compile_for_cpu(
    core: ov.Core, model: ov.Model, hint: str, threads: int, precision: str
) -> ov.CompiledModel:
    precision = precision.replace("fp", "f")
    options = {
        "PERFORMANCE_HINT": hint,
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": threads == CPUS,
    }
    compiled = core.compile_model(model, "CPU", options)
    if compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != precision:
        raise BenchmarkError(f"OpenVINO has no {precision} on this CPU")
    return compiled


def infer_queued(queue: ov.AsyncInferQueue, feeds: list[Feed]) -> list[Vectors]:
    results: dict[int, Vectors] = {}

    def keep(request: ov.InferRequest, index: int) -> None:
        results[index] = request.get_output_tensor().data.copy()

    queue.set_callback(keep)
    for index, feed in enumerate(feeds):
        queue.start_async(feed, index, share_inputs=True)
    queue.wait_all()
    return [results[index] for index in range(len(feeds))]
