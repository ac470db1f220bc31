"""The reference back end: each op in plain NumPy. It is the specification of the others."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from crosslane.backends.base import Backend, Device, Lane, Worked
from crosslane.preemption._gate import Gate
from crosslane.preemption.gates import gate_of
from crosslane.program import (
    Activation,
    Attention,
    Batch,
    Embed,
    Floats,
    Input,
    Linear,
    Norm,
    Op,
    Pool,
    Pooling,
    Program,
    Value,
)

DEVICE = Device("reference", "NumPy, for checking results", "none", ("fp32",))


class ReferenceBackend(Backend):
    def __init__(self, precision: str = "auto") -> None:
        self.device = self.station = self.hardware = DEVICE.name
        self.precision = DEVICE.choose_precision(precision)
        self.gate = gate_of(self.device)

    def compile(self, program: Program, max_tokens: int | None = None) -> Lane:
        return _ReferenceLane(program, max_tokens or 2048, self.gate, offline=False)

    def compile_offline(self, program: Program, whole: Lane) -> Lane:
        return _ReferenceLane(program, whole.max_tokens, self.gate, offline=True)


class _ReferenceLane(Lane):
    def __init__(self, program: Program, max_tokens: int, gate: Gate, offline: bool) -> None:
        super().__init__(program, max_tokens, max_sequences=max_tokens)
        self._ops, self._gate, self._offline = program.ops, gate, offline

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
                result = _evaluate(op, [values[value] for value in op.inputs], batch, rows)
                values = {v: x for v, x in values.items() if last_reader.get(v) is not op}
                values[op.out] = result.astype(np.float32, copy=False)
        return values[self._ops[-1].out], started, started, time.monotonic()

    def _release(self) -> None:
        self._ops = ()


def _evaluate(op: Op, inputs: list[Floats], batch: Batch, rows: Floats | None) -> Floats:
    match op:
        case Input():
            return np.array(rows)
        case Embed():
            ids, types, positions = batch.tokens
            return np.asarray(op.words[ids] + op.types[types] + op.positions[positions])
        case Norm():
            x = np.sum(inputs, axis=0)
            x -= x.mean(axis=1, keepdims=True)
            x /= np.sqrt(np.square(x).mean(axis=1, keepdims=True) + op.epsilon)
            return np.asarray(x * op.weight + op.bias)
        case Linear():
            return _ACTIVATIONS[op.activation](inputs[0] @ op.weight.T + op.bias)
        case Attention():
            return np.concatenate([_attend(op, x) for x in _sequences(inputs[0], batch)])
        case Pool():
            return np.stack(
                [
                    np.concatenate([_pool(mode, x, batch.pool_from) for mode in op.modes])
                    for x in _sequences(inputs[0], batch)
                ]
            )


def _sequences(x: Floats, batch: Batch) -> list[Floats]:
    return [x[start:stop] for start, stop in pairwise(batch.offsets)]


def _attend(op: Attention, qkv: Floats) -> Floats:
    length = len(qkv)
    q, k, v = qkv.reshape(length, 3, op.heads, -1).transpose(1, 2, 0, 3)  # [heads, length, width]
    scores = q @ k.transpose(0, 2, 1) * op.scale
    if op.distance_bias is not None:
        index = np.arange(length)
        scores += op.distance_bias[:, op.distance_bias.shape[1] // 2 + index - index[:, None]]
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    return np.asarray(weights @ v).transpose(1, 0, 2).reshape(length, -1)


def _pool(mode: Pooling, x: Floats, pool_from: int) -> Floats:
    start = min(pool_from, len(x) - 1)
    x = x[start:]
    match mode:
        case Pooling.FIRST:
            row = x[0]
        case Pooling.LAST:
            row = x[-1]
        case Pooling.MAX:
            row = x.max(axis=0)
        case Pooling.MEAN:
            row = x.mean(axis=0)
        case Pooling.MEAN_SQRT:
            row = x.sum(axis=0) / math.sqrt(len(x))
        case Pooling.WEIGHTED_MEAN:
            row = np.average(x, axis=0, weights=start + 1 + np.arange(len(x)))
    return np.asarray(row)


_erf = np.vectorize(math.erf, otypes=[np.float32])

_ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    Activation.NONE: lambda x: x,
    Activation.GELU: lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    Activation.GELU_TANH: lambda x: (
        x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    ),
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.SILU: lambda x: x / (1 + np.exp(-x)),
    Activation.TANH: np.tanh,
}
