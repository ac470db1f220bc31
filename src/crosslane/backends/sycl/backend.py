"""The sycl back end: a forward pass is one native call, with the GIL released."""

import time
from ctypes import byref
from functools import partial

import numpy as np

from crosslane.backends.base import Backend, Device, Lane, Worked
from crosslane.backends.sycl import decoders, discovery
from crosslane.backends.sycl.library import Request, Traits
from crosslane.backends.sycl.lowering import lower
from crosslane.backends.sycl.memory import Handle, Held
from crosslane.backends.sycl.steps import Forward, Limits, Steps
from crosslane.errors import CrosslaneError
from crosslane.preemption._gate import Gate
from crosslane.preemption.gates import gate_of
from crosslane.program import Batch, Floats, Program, Rows, Step
from crosslane.program.splits import parts_of

_GPU_TOKENS, _CPU_TOKENS = 8192, 2048
# Offline work yields only between kernels, so its batches keep the largest to so many products.
_GPU_SLICE, _CPU_SLICE = 1 << 32, 1 << 27
_STEP_TOKENS, _MOST_PICKS = 256, 128  # each pick is a row of logits
_HEADROOM = 512 << 20  # for the runtime's kernels and graphs, and oneMKL
_POOL_ROUNDING = 17 / 16  # at most


class SyclBackend(Backend):
    def __init__(self, device: Device, precision: str = "auto", memory: int | None = None) -> None:
        """`memory` bounds what this process holds on the device, when a cache is sized."""
        self._memory = memory
        index = discovery.index_of(device.name)
        self._facts = facts = discovery.all_facts()[index]
        self.device = self.station = device.name
        self.precision = device.choose_precision(precision)
        self.hardware = f"sycl {facts.model} {facts.driver} {facts.compute_units} units"
        discovery.mention_missing_gpu()
        self.gate = gate_of(self.device)
        self.handle = Handle(device.name, Traits(index, facts.is_cpu, facts.local_bytes))

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        tokens = max_tokens or (_CPU_TOKENS if self._facts.is_cpu else _GPU_TOKENS)
        return SyclLane(program, tokens, Held(self.handle, self.precision, 0), self.gate)

    def compile_paged(self, program: Program, pages: int, max_tokens: int | None = None) -> Lane:
        held = Held(self.handle, self.precision, pages)
        return SyclLane(program, max_tokens or _STEP_TOKENS, held, self.gate)

    def compile_part(self, part: Program, whole: Lane, max_tokens: int) -> Lane:
        assert isinstance(whole, SyclLane)
        return SyclLane(part, max_tokens, whole.share(), self.gate)

    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        assert isinstance(whole, SyclLane)
        most = _CPU_SLICE if self._facts.is_cpu else _GPU_SLICE
        tokens = max(int(most // max(1, *map(program.products, program.ops))), 1)
        tokens = whole.max_tokens if program.paged else min(tokens, whole.max_tokens)
        return SyclLane(program, tokens, whole.share(), self.gate, offline=True)

    def page_bytes(self, program: Program) -> int:
        return decoders.page_bytes(program, self.precision)

    def spare_bytes(self, program: Program) -> float:
        free = self.handle.ask("free_bytes") - _HEADROOM
        if self._memory is not None:
            free = min(free, self._memory - self.handle.ask("used_bytes"))
        limits, arenas = Limits(_STEP_TOKENS, _MOST_PICKS), 0
        for part in parts_of(program):
            sizes = sorted(4 * limits.rows_of(op.out) * op.out.width for op in part.ops)
            arenas += 2 * sum(sizes[-5:])  # online and offline
        return free / _POOL_ROUNDING - decoders.weight_bytes(program, self.precision) - arenas


class SyclLane(Lane):
    def __init__(
        self, program: Program, max_tokens: int, held: Held, gate: Gate, offline: bool = False
    ) -> None:
        if program.paged:
            sequences = min(max_tokens, _MOST_PICKS)
        else:
            max_tokens = max(max_tokens, program.max_length)
            sequences = max_tokens // (program.max_length if program.form else 1)
        super().__init__(program, max_tokens, sequences, pages=held.pages)
        steps = Steps(program, held, Limits(max_tokens, sequences))
        lower(steps)
        self.forward, self._held, self._handle = Forward(steps), held, held.handle
        self._output, self._gate, self._offline = program.output, gate, offline

    def share(self) -> Held:
        if self._closed:
            raise CrosslaneError("the model is closed; load it again")
        return self._held

    def warm(self) -> None:
        """The runtime compiles a kernel when it is first launched."""
        if not self.paged and not self._offline:
            width = 0 if self._input is None else self._input.width
            self.run(self.least_batch(), np.zeros((1, width), np.float32) if width else None)

    def _forward(self, batch: Batch, rows: Floats | None, _port: int) -> Worked:
        tokens, offsets = np.ascontiguousarray(batch.tokens), np.ascontiguousarray(batch.offsets)
        request = Request(batch.token_count, batch.sequence_count, 0, int(batch.lengths.max()))
        request.pool_from = min(batch.pool_from, self.max_length)
        ids, stride = tokens.ctypes.data, 4 * batch.token_count
        request.ids, request.types, request.positions = ids, ids + stride, ids + 2 * stride
        request.offsets = offsets.ctypes.data
        if isinstance(batch, Step) and self.paged:
            pages = np.ascontiguousarray(batch.pages[:, : self.forward.page_columns], np.int32)
            picks = np.ascontiguousarray(batch.picks, np.int32)
            request.pages, request.page_columns = pages.ctypes.data, pages.shape[1]
            request.picked, request.picks = picks.ctypes.data, len(picks)
        if (input_ := batch.items if self._input is None else rows) is not None:
            input_ = np.ascontiguousarray(input_)
            request.input, request.input_bytes = input_.ctypes.data, input_.nbytes
        counts = {Rows.TOKENS: request.tokens, Rows.PICKS: request.picks}
        count = counts.get(self._output.rows, request.sequences * self._output.pixels)
        out = np.empty((count, self._output.width), np.float32)
        request.out, request.out_bytes = out.ctypes.data, out.nbytes
        launched = time.monotonic()
        if self._offline:
            self._gate.watching(partial(self._run_in_slices, request))
        else:
            self._gate.holding(
                partial(self._handle.call, "run", self.forward.address, byref(request))
            )
        return out, launched, request.started, request.ended

    def _run_in_slices(self, request: Request) -> None:
        gate = self._gate.page.address
        while not self._handle.call("run_offline", self.forward.address, byref(request), gate):
            self._gate.pass_()

    def _release(self) -> None:
        del self.forward, self._held
