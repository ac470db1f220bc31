"""OpenVINO with static shapes: in latency mode, and as throughput streams behind a queue."""

from collections.abc import Callable
from functools import cache, partial

from benchmarks.contestants import Setting
from benchmarks.contestants.batching import CPUS, Vectors, describe, threads_and_batches
from benchmarks.contestants.exports import export
from benchmarks.contestants.open_vino import compile_for_cpu, infer_queued, ov
from benchmarks.models import Checkpoint
from benchmarks.vision.pixels import Decoder, Pixels
from benchmarks.workloads import Kind


class OpenVino:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._path = export(checkpoint, "openvino", "benchmarks.vision.pytorch") / "model.xml"
        self._decoder, self._precision, self._core = (
            Decoder(checkpoint.folder),
            precision,
            ov.Core(),
        )
        self._compiled = cache(self._compile)

    def settings(self, kind: Kind) -> list[Setting]:
        choices = [("LATENCY", *pair) for pair in threads_and_batches(kind)]
        if kind is Kind.BULK:
            choices += [("THROUGHPUT", CPUS, batch) for batch in (1, 4)]
        return [
            self._decoder.setting(
                f"{hint.lower()}, {describe(kind, threads, batch)}",
                partial(self._infer, hint, threads),
                batch,
                streams=hint == "THROUGHPUT",
            )
            for hint, threads, batch in choices
        ]

    def _infer(self, hint: str, threads: int, batches: list[Pixels]) -> list[Vectors]:
        return self._compiled(hint, threads, len(batches[0]))(batches)

    def _compile(self, hint: str, threads: int, batch: int) -> Callable[..., list[Vectors]]:
        model = self._core.read_model(self._path)
        model.reshape([batch, *self._decoder.shape])
        compiled = compile_for_cpu(self._core, model, hint, threads, self._precision)
        if hint == "THROUGHPUT":
            return partial(infer_queued, ov.AsyncInferQueue(compiled))
        request = compiled.create_infer_request()
        return lambda batches: [request.infer(each, share_inputs=True)[0] for each in batches]
