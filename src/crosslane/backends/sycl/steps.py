"""A lane's steps: each is a kernel's name and its arguments. Their values lie in an arena."""

from ctypes import byref
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.backends.sycl.library import Argument, Tensor
from crosslane.backends.sycl.memory import Block, Held
from crosslane.program import PAGE_TOKENS, Attention, Input, Program, Rows, Value
from crosslane.program.arena import plan_arena

# A Value is in the arena, an array is uploaded as it is, and None is a null pointer.
Given = Value | Block | NDArray[Any] | Enum | float | None

_ALIGNMENT = 128


@dataclass(frozen=True)
class Limits:
    tokens: int
    sequences: int  # and picks

    def rows_of(self, value: Value) -> int:
        return self.tokens if value.rows is Rows.TOKENS else self.sequences * value.pixels


class Steps:
    def __init__(self, program: Program, held: Held, limits: Limits) -> None:
        self.program, self.held, self.limits = program, held, limits
        self.halves = _halves(program) if held.dtype is np.float16 else set()
        self.all: list[tuple[str, dict[str, Value | Block | Enum | float | None]]] = []

    def add(self, kernel: str, out: Value, **arguments: Given) -> None:
        """A Value that no op writes is fp32 scratch, from its first step to its last."""
        placed = {
            name: self._upload(given) if isinstance(given, np.ndarray) else given
            for name, given in arguments.items()
        }
        self.all.append((kernel, {"out": out, **placed}))

    def _upload(self, array: NDArray[Any]) -> Block:
        return self.held.upload(_Same(array), lambda: array)


class Forward:
    """The steps, on the device."""

    def __init__(self, steps: Steps) -> None:
        program, limits, handle = steps.program, steps.limits, steps.held.handle
        given = [list(arguments.values()) for _, arguments in steps.all]
        uses = [[each for each in step if isinstance(each, Value)] for step in given]
        uses = [[program.ops[0].out], *uses, [program.output]]
        sizes = {
            value: _aligned(limits.rows_of(value) * value.width * (4 >> (value in steps.halves)))
            for use in uses
            for value in use
        }
        offsets, size = plan_arena(uses, sizes)
        self.page_columns = -(-program.max_length // PAGE_TOKENS) if program.paged else 0
        int_count = 4 * limits.tokens + limits.sequences * (2 + self.page_columns) + 1
        item_bytes = _aligned(limits.sequences * program.form.bytes) if program.form else 0
        # On a CPU, a tile's masked loads are very slow from pages that were never written.
        arena = Block.zeros(handle, size + item_bytes + 4 * int_count)
        self._blocks = [arena, *(b for step in given for b in step if isinstance(b, Block))]

        def argument(name: str, each: Value | Block | Enum | float | None) -> Argument:
            tensor, number = Tensor(), 0.0
            if isinstance(each, Value):
                at, is_half = arena.address + offsets[each], each in steps.halves
                tensor = Tensor(at, each.width, is_half, each.rows.value, each.pixels)
            elif isinstance(each, Block):
                tensor = Tensor(each.address, each.width, each.is_half)
            elif each is not None:
                number = each.value if isinstance(each, Enum) else each
            return Argument(name.encode(), number, tensor)

        ints = arena.address + size + item_bytes
        input_ = arena.address + (offsets[program.input] if program.input else size)
        result = arena.address + offsets[program.output]
        self.address = handle.ask("make", ints, int_count, input_, result)
        handle.undo_with(self, handle.call, "destroy", self.address)
        for kernel, named in steps.all:
            arguments = (Argument * len(named))(*(argument(*pair) for pair in named.items()))
            step = kernel.encode(), arguments, len(named), byref(handle.traits)
            handle.call("add", self.address, *step)


class _Same:
    """An array as a key. It is kept alive, so that no other takes its id."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array


def _halves(program: Program) -> set[Value]:
    """The values that fp16 rounds. A decoder's can pass its range, so there it is none of them."""
    if program.paged or any(isinstance(op, Attention) and op.ahead == 0 for op in program.ops):
        return set()
    inner = (op for op in program.ops[:-1] if not isinstance(op, Input))
    return {op.out for op in inner if op.out.rows in (Rows.TOKENS, Rows.PIXELS)}


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
