"""A user's function as a candidate: its arguments, and the result that it owes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from torch.nn import functional

from crosslane.backends.cuda.kernels import conv, linear
from crosslane.backends.cuda.kernels.activation import ACTIVATIONS
from crosslane.backends.cuda.kernels.launch import Launch
from crosslane.backends.cuda.own.records import Kernel
from crosslane.errors import DeviceError

Operands = linear.Operands | conv.Operands

_DEFAULTS = {"stride": (1, 1), "padding": (0, 0, 0, 0), "dilation": (1, 1), "groups": 1}
_PIECE = 2**23  # numbers, of x and out, that the reference takes at a time


class DeclinedError(DeviceError):
    """The kernel does not handle these operands."""


@dataclass(frozen=True)
class Own:
    kernel: Kernel

    def bind(self, o: Operands) -> Launch:
        kernel, options = self.kernel, _options(o)
        unmet = [name for name in _unusual(o) if name not in kernel.options]
        if unmet:
            raise DeclinedError(f"it has no parameter {unmet[0]}")
        arguments = o.out, o.x, o.weight, o.bias, o.activation.name.lower()
        named = {name: options[name] for name in kernel.options}

        def launch() -> None:
            if kernel.function(*arguments, **named) is NotImplemented:
                raise DeclinedError(f"{kernel.name} returned NotImplemented")

        return launch


def op_of(o: Operands) -> str:
    return "conv" if isinstance(o, conv.Operands) else "linear"


def describe(o: Operands) -> str:
    """It tells apart any two calls that a kernel could."""

    def show(value: object) -> str:
        if not isinstance(value, Tensor):
            return str(value)
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}".replace(" ", "")

    options = _options(o)
    shown = {"out": o.out, "x": o.x, "weight": o.weight, "activation": o.activation.name.lower()}
    shown |= {name: options[name] for name in _unusual(o) if options[name] is not None}
    return " ".join([op_of(o), *(f"{name}={show(value)}" for name, value in shown.items())])


def expected(o: Operands) -> Iterator[tuple[slice, Tensor]]:
    """All of `out` in fp64, a run of its first dimension at a time."""
    weight, bias, apply = o.weight.double(), o.bias.double(), ACTIVATIONS[o.activation]
    step = ceil(_PIECE / (o.x[0].numel() + o.out[0].numel()))
    for run in (slice(start, start + step) for start in range(0, len(o.x), step)):
        x, added = o.x[run].double(), 0 if o.residual is None else o.residual[run].double()
        if isinstance(o, linear.Operands):
            yield run, apply(torch.addmm(bias, x, weight.T)) + added
            continue
        w, (top, left, bottom, right) = o.window, o.window.padding
        x = functional.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
        y = functional.conv2d(
            x, weight.permute(0, 3, 1, 2), bias, w.stride, 0, w.dilation, o.groups
        )
        yield run, apply(y.permute(0, 2, 3, 1) + added)


def _options(o: Operands) -> dict[str, object]:
    options: dict[str, object] = {"residual": o.residual}
    if isinstance(o, conv.Operands):
        w = o.window
        options |= {"stride": w.stride, "padding": w.padding, "dilation": w.dilation}
        options["groups"] = o.groups
    return options


def _unusual(o: Operands) -> list[str]:
    """The options that a kernel must take to do this. An fp32 `out` starts a residual stream."""
    options = _options(o)
    names = [name for name, default in _DEFAULTS.items() if options.get(name, default) != default]
    return [*names, "residual"] if o.residual is not None or o.out.dtype != o.x.dtype else names
