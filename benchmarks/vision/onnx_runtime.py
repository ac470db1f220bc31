"""ONNX Runtime in fp32, with the optimizations that a session makes by itself."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.contestants import Setting, onnx_runtime
from benchmarks.contestants.batching import Vectors
from benchmarks.contestants.exports import export
from benchmarks.models import Checkpoint
from benchmarks.vision.pixels import Decoder, Pixels


class OnnxRuntime(onnx_runtime.OnnxRuntime):
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._path = export(checkpoint, "onnxruntime", "benchmarks.vision.pytorch") / "fp32.onnx"
        self._decoder, self._sessions = Decoder(checkpoint.folder), {}

    def _setting(self, name: str, threads: int, batch: int, streams: int = 1) -> Setting:
        session = self._session(threads)
        each = map if streams == 1 else ThreadPoolExecutor(streams).map

        def run(pixels: Pixels) -> Vectors:
            return session.run(None, {"pixels": pixels})[0]

        return self._decoder.setting(
            name, lambda batches: [*each(run, batches)], batch, streams > 1
        )
