"""The cuda back end: a forward pass is one launch of the graph for its bucket of token counts."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError

import torch
from triton.errors import TritonError

from crosslane.backends.base import Backend, Lane
from crosslane.backends.cuda.graphs import capture, setup_lock
from crosslane.backends.cuda.lowering import Lowered
from crosslane.backends.cuda.staging import MAX_SEQUENCES, Bucket, bucket_size
from crosslane.backends.cuda.streams import give_back, take_stream
from crosslane.backends.cuda.tuning import choose
from crosslane.errors import DeviceError
from crosslane.program import Batch, Floats, Program

_MAX_TOKENS = 32768
# From PyTorch, and from Triton's compiler, its C build and its cache.
_FAILURES = (RuntimeError, TritonError, CalledProcessError, OSError)


class CudaBackend(Backend):
    def __init__(self, index: int, precision: str) -> None:
        self.device, self.precision = f"cuda:{index}", precision

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        return _CudaLane(
            program, max_tokens or _MAX_TOKENS, torch.device(self.device), self.precision
        )


class _CudaLane(Lane):
    def __init__(
        self, program: Program, max_tokens: int, device: torch.device, precision: str
    ) -> None:
        super().__init__(program, max_tokens, MAX_SEQUENCES)
        self._device = device
        self._runners: dict[int, Callable[[Batch], Floats]] = {}
        try:
            self._stream = take_stream(device)
            with self._setting_up():
                self._lowered = Lowered(program, device, precision, self.max_tokens)
        except _FAILURES as error:
            raise self._failure(error) from error

    def _forward(self, batch: Batch) -> Floats:
        size = bucket_size(batch.token_count)
        try:
            if size not in self._runners:
                self._runners[size] = self._capture(Bucket(size))
            return self._runners[size](batch)
        except _FAILURES as error:
            raise self._failure(error) from error

    def _capture(self, bucket: Bucket) -> Callable[[Batch], Floats]:
        with self._setting_up():
            self._lowered.clear()
            try:
                graph = capture(self._lowered.launches(bucket, choose))
            except BaseException as error:
                # Freeing the unfinished graph frees the workspace of the others: see streams.py.
                self._runners.clear()
                traceback.clear_frames(error.__traceback__)
                raise
        stream = self._stream

        def replay() -> None:
            with torch.cuda.stream(stream):
                try:
                    graph.replay()
                finally:  # even on Ctrl-C: the next batch must not be staged under this one
                    stream.synchronize()

        return self._lowered.runner(bucket, replay)

    def _release(self) -> None:
        with self._setting_up():
            self._runners.clear()
            del self._lowered
            gc.collect()  # its steps refer back to it
            torch.cuda.empty_cache()
        give_back(self._stream)

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        with (
            setup_lock,
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            torch.inference_mode(),
        ):
            try:
                yield
            finally:
                self._stream.synchronize()

    def _failure(self, error: Exception) -> DeviceError:
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            return DeviceError(f"{self._device} is out of memory; free some, or use the cpu")
        return DeviceError(f"{self._device} failed: {str(error).partition(chr(10))[0]}")
