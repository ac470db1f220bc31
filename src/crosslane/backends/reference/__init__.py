"""The reference back end: each op in plain NumPy. It is the specification of the others."""

import time
from functools import partial

import numpy as np

from crosslane.backends.base import Backend, Device, Lane, Worked
from crosslane.backends.reference.ops import Held, evaluate
from crosslane.preemption._gate import Gate
from crosslane.preemption.gates import gate_of
from crosslane.program import Batch, Floats, Program, Value

DEVICE = Device("reference", "NumPy, for checking results", "none", ("fp32",))


class ReferenceBackend(Backend):
    def __init__(self, precision: str = "auto") -> None:
        self.device = self.station = self.hardware = DEVICE.name
        self.precision = DEVICE.choose_precision(precision)
        self.gate = gate_of(self.device)

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        return _ReferenceLane(program, max_tokens or 2048, self.gate, Held(program, 0), False)

    def compile_paged(self, program: Program, pages: int, max_tokens: int | None = None) -> Lane:
        return _ReferenceLane(program, max_tokens or 256, self.gate, Held(program, pages), False)

    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        assert isinstance(whole, _ReferenceLane)
        return _ReferenceLane(program, whole.max_tokens, self.gate, whole.held, offline=True)


class _ReferenceLane(Lane):
    def __init__(
        self, program: Program, max_tokens: int, gate: Gate, held: Held, offline: bool
    ) -> None:
        super().__init__(program, max_tokens, max_sequences=max_tokens, pages=held.pages)
        self._ops, self._gate, self.held, self._offline = program.ops, gate, held, offline

    def _forward(self, batch: Batch, rows: Floats | None, _port: int) -> Worked:
        inside = self._gate.watching if self._offline else self._gate.holding
        return inside(partial(self._evaluate_all, batch, rows))

    def _evaluate_all(self, batch: Batch, rows: Floats | None) -> Worked:
        started = time.monotonic()
        last_reader = {value: op for op in self._ops for value in op.inputs}
        values: dict[Value, Floats] = {}
        with np.errstate(all="ignore"):  # the engine reports a result that is not finite
            for op in self._ops:
                if self._offline:
                    self._gate.pass_()
                result = evaluate(op, values, self.held, batch, rows)
                values = {v: x for v, x in values.items() if last_reader.get(v) is not op}
                values[op.out] = result.astype(np.float32, copy=False)
        return values[self._ops[-1].out], started, started, time.monotonic()

    def _release(self) -> None:
        self._ops = ()
        del self.held
