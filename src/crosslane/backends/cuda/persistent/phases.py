"""A Program as the persistent kernel's list of phases. Nothing here needs a real GPU.

A phase is a call of a template in `kernel/`, and the arrays that it works on. A stage is the phases
between two barriers: most have one.
"""

import struct
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from crosslane.backends.cuda.kernels.matrix import Matrix
from crosslane.backends.cuda.layout import Layout
from crosslane.program import (
    Activation,
    Attention,
    Embed,
    Format,
    Linear,
    Lookup,
    Norm,
    Op,
    Pick,
    Pool,
    Program,
    Rope,
    Rows,
    Value,
)

_ACTIVATIONS = {Activation[name] for name in ("NONE", "GELU", "GELU_TANH", "RELU", "SILU", "TANH")}
_WIDEST_HEAD = 128
_UNLIMITED = 2**30  # a reach


class UnsuitedError(Exception):
    """The kernel cannot do this Program."""


class Array(NamedTuple):
    """One that the phases write and read, in their own arena."""

    name: Hashable
    row_bytes: int


@dataclass
class Phase:
    call: str
    arrays: dict[str, Array | Tensor | None]  # by their names in the kernel. No `out` is the sink.
    fetched: Tensor | None = None  # a matrix that comes through shared memory
    waits: bool = True  # for a barrier


@dataclass(frozen=True)
class Weights:
    """What a Lowered has on the device, by the value that each op writes."""

    dense: Mapping[Value, Sequence[Tensor]]
    matrices: Mapping[Value, Sequence[Matrix]]
    caches: Mapping[Value, Tensor]


@dataclass
class Phases:
    """Raises UnsuitedError."""

    program: Program
    layout: Layout
    weights: Weights
    each: list[Phase] = field(default_factory=list)

    def __post_init__(self) -> None:
        ops, output = self.program.ops, self.program.output
        _need(self.layout.dtype != torch.float32 and not self.layout.fp8.weights, "its precision")
        _need(output.rows is (Rows.PICKS if self.program.paged else Rows.SEQUENCES), "its output")
        self._readers = Counter(value for op in ops for value in op.inputs)
        self._held: tuple[Value, int] | None = None  # in shared memory, for so many columns
        self._sums: dict[Value, Value] = {}  # results that have a norm's residual added, with it
        for index, op in enumerate(ops):
            self._add(op, ops[index - 1] if index else None, ops[index + 1 :])
        _need(any(phase.fetched is not None for phase in self.each), "a model with no Linear")

    def _add(self, op: Op, before: Op | None, after: Sequence[Op]) -> None:
        held, self._held = self._held, None
        match op:
            case Embed() | Lookup():
                self._embed(op)
            case Norm() if op.out.rows is not Rows.SEQUENCES:
                _need(
                    op.residual is None or op.x in self._sums, "a residual that is not a Linear's"
                )
                if not (after and _multiplies(after[0], op.out)):
                    how, arrays = self._normed(op, is_read=True)
                    self.each.append(Phase(f"norm<{how}>", arrays))
            case Linear() if op.out.rows is Rows.SEQUENCES:
                self._head(op)
            case Linear():
                self._linear(op, before, after, is_held=held == (op.x, op.out.width))
            case Rope():
                _need(bool(after) and after[0].inputs == (op.out,), "a Rope with no Attention")
                _need(len(self.each) > 1, "a Rope before the fields have come")
                self._rope(op, after[0])
            case Attention() if self.program.paged:
                _need(isinstance(before, Rope), "a cache with no Rope")
                self._attention_to_cache(op)
            case Attention():
                self._attention(op, is_first=len(self.each) == 1)
            case Pick():
                _need(self._type(op.x) == self._type(op.out) == "float", "a 16-bit Pick")
                self._append(f"pick<{op.out.width}>", op, x=self._array(op.x))
            case Pool():
                self._pool(op)
            case _:
                raise UnsuitedError(f"{type(op).__name__} on {op.out.rows.name.lower()}")

    def _embed(self, op: Embed | Lookup) -> None:
        _need(op.out.width % 32 == 0, "a width that is no multiple of 32")
        tables = self.weights.dense[op.out] if isinstance(op, Embed) else [self._matrix(op)]
        call = f"embed<{op.out.width}, {len(tables)}, {self._type(op.out)}>"
        self._append(call, op, **dict(zip(("weight", "gain", "shift"), tables, strict=False)))

    def _normed(self, op: Norm, is_read: bool) -> tuple[str, dict[str, Array | Tensor | None]]:
        _need(op.out is not self.program.output, "a norm at the end")
        gain, shift = self.weights.dense[op.out]
        types = f"{self._type(op.x)}, {self._type(op.out)}"
        how = f"Normed<{op.out.width}, {types}, {int(op.centred)}, {_bits(op.epsilon)}>"
        normed = self._array(op.out) if is_read else None
        return how, {"x": self._array(op.x), "gain": gain, "shift": shift, "normed": normed}

    def _linear(self, op: Linear, before: Op | None, after: Sequence[Op], is_held: bool) -> None:
        _need(op.activation in _ACTIVATIONS, op.activation.name)
        _need(op.x.width % 32 == op.out.width % 8 == 0, "a ragged matrix")
        residual, following = op.residual, after[0] if after else None
        if isinstance(following, Norm) and following.x is op.out and following.residual:
            _need(residual is None and self._readers[op.out] == 1, "two residuals")
            residual = self._sums[op.out] = following.residual

        arrays: dict[str, Array | Tensor | None] = {}
        if is_held:
            how = f"Kept<{op.x.width}>"
        elif isinstance(before, Norm) and before.out is op.x:
            twice = _multiplies(following, op.x) and after[0].out.width == op.out.width
            how, arrays = self._normed(before, is_read=self._readers[op.x] > 1 + twice)
        else:
            how, arrays = f"Plain<{op.x.width}>", {"x": self._narrow(op.x)}
        _need(op.x not in (op.gate, residual), "an input that is used twice")
        if not how.startswith("Plain"):
            self._held = op.x, op.out.width

        weight, bias = self._matrix(op), self.weights.dense[op.out][-1]
        types = self._type(op.out), _name(bias.dtype), self._type(op.gate), self._type(residual)
        shape = f"{op.x.width}, {op.out.width}, Activation::{op.activation.name}"
        extras = {"gate": op.gate, "residual": residual}
        arrays |= {name: self._array(value) for name, value in extras.items() if value}
        self._append(f"linear<{how}, {shape}, {', '.join(types)}>", op, bias=bias, **arrays)
        self.each[-1].fetched, self.each[-1].waits = weight, not is_held

    def _head(self, op: Linear) -> None:
        is_plain = op.gate is None and op.residual is None and op.x.width % 4 == 0
        _need(is_plain and op.activation in _ACTIVATIONS, "this head")
        call = f"head<{op.x.width}, {op.out.width}, Activation::{op.activation.name}>"
        bias = self.weights.dense[op.out][-1]
        self._append(call, op, x=self._array(op.x), weight=self._matrix(op), bias=bias)

    def _rope(self, op: Rope, attention: Op) -> None:
        _need(isinstance(attention, Attention), "a Rope with no Attention")
        assert isinstance(attention, Attention)
        frequencies, *norms = self.weights.dense[op.out]
        cache = self.weights.caches.get(attention.out)
        numbers = f"{_bits(op.magnitude)}, {_bits(op.epsilon)}"
        call = f"rope<{_heads(attention)}, {numbers}, {len(norms)}, {int(cache is not None)}>"
        arrays = {"weight": frequencies, "gain": norms[0] if norms else None, "cache": cache}
        self._append(call, op, x=self._narrow(op.qkv), **arrays)

    def _attention(self, op: Attention, is_first: bool) -> None:
        _need(not is_first, "attention before the fields have come")
        bias = next(iter(self.weights.dense[op.out]), None)
        call = f"attention<{_heads(op)}, {0 if bias is None else bias.shape[1]}>"
        self._append(call, op, x=self._narrow(op.qkv), bias=bias)
        self._narrow(op.out)

    def _attention_to_cache(self, op: Attention) -> None:
        _need(op.heads <= 16 * op.kv_heads, "more than 16 heads to a key")
        count = 32 * min(4, max(1, 32 // op.kv_heads))  # about one for each warp of the GPU
        shares = Array((op.out, "shares"), 4 * count * (op.out.width + op.heads))
        x, cache = self._narrow(op.qkv), self.weights.caches[op.out]
        call = f"attend_to_cache<{_heads(op)}, {count}>"
        self.each.append(Phase(call, {"out": shares, "x": x, "cache": cache}))
        self._append(f"merge_shares<{_heads(op)}, {count}>", op, x=shares)
        self._narrow(op.out)

    def _pool(self, op: Pool) -> None:
        width = op.x.width
        for index, mode in enumerate(op.modes):
            how = f"{self._type(op.x)}, Pooling::{mode.name}, {index * width}, {op.out.width}"
            self._append(f"pool<{width}, {how}>", op, x=self._array(op.x))
            self.each[-1].waits = not index

    def _append(self, call: str, op: Op, **arrays: Array | Tensor | None) -> None:
        is_last = op.out is self.program.output
        _need(not is_last or self._type(op.out) == "float", "a 16-bit result")
        self.each.append(Phase(call, {"out": None if is_last else self._array(op.out), **arrays}))

    def _matrix(self, op: Linear | Lookup) -> Tensor:
        if op.out not in self.weights.matrices:
            return self.weights.dense[op.out][0]
        first, *others = self.weights.matrices[op.out]
        _need(first.format is Format.F32 and not others, "quantized weights")
        return first.low

    def _type(self, value: Value | None) -> str:
        """That of its most precise form. A sum has its residual's."""
        if value is None:
            return "None"
        return _name(self.layout.forms(self._sums.get(value, value))[-1][1])

    def _array(self, value: Value) -> Array:
        return Array(value, value.width * (4 if self._type(value) == "float" else 2))

    def _narrow(self, value: Value) -> Array:
        _need(self._type(value) == "u16", "an operand in fp32")
        return self._array(value)


def _need(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnsuitedError(otherwise)


def _multiplies(op: Op | None, value: Value) -> bool:
    return isinstance(op, Linear) and op.x is value


def _heads(op: Attention) -> str:
    _need(op.head_width <= _WIDEST_HEAD, f"heads wider than {_WIDEST_HEAD}")
    behind, ahead = (_UNLIMITED if reach is None else reach for reach in (op.behind, op.ahead))
    return (
        f"Heads<{op.heads}, {op.kv_heads}, {op.head_width}, {_bits(op.scale)}, {behind}, {ahead}>"
    )


def _name(dtype: torch.dtype) -> str:
    return "float" if dtype == torch.float32 else "u16"


def _bits(number: float) -> str:
    """A template takes no float."""
    return f"0x{struct.pack('>f', number).hex()}u"
