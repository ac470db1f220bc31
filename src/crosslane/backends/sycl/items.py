"""The steps of the item ops."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.backends.sycl.steps import Given, Steps
from crosslane.program import (
    Conv,
    Feed,
    Flatten,
    ItemOp,
    Join,
    Patches,
    Pooling,
    Scale,
    Softmax,
    Window,
    WindowPool,
)

_LEAST_COLUMNS = 32  # that make a multiply of its own worth it, for one group of several


def add(steps: Steps, op: ItemOp) -> None:
    match op:
        case Feed():
            form = steps.program.form
            assert form is not None
            source = {"size": form.size, "is_bytes": form.dtype is np.uint8, "offset": op.offset}
            steps.add("feed", op.out, planar=op.planar, scale=op.scale, shift=op.shift, **source)
        case Conv():
            _add_conv(steps, op)
        case WindowPool():
            mode = {"is_max": op.mode is Pooling.MAX, "counts_padding": op.counts_padding}
            steps.add("window_pool", op.out, x=op.x, **mode, **_window(op))
        case Scale():
            after: dict[str, Given] = {"activation": op.activation, "gate": op.gate}
            affine = {"scale": op.scale, "shift": op.shift}
            steps.add("scale", op.out, x=op.x, residual=op.residual, **affine, **after)
        case Softmax():
            steps.add("softmax", op.out, x=op.x, log=op.log)
        case Join() | Flatten():
            first = 0
            for part in op.inputs:
                steps.add("join", op.out, x=part, first=first)
                first += part.width
        case Patches():
            steps.add("patches", op.out, x=op.x, table=op.table, length=len(op.table))


def _add_conv(steps: Steps, op: Conv) -> None:
    held = steps.held
    weight = held.upload(
        (op, "weight"), lambda: op.weight.reshape(op.out.width, -1).T.astype(held.dtype, order="C")
    )
    arguments: dict[str, Given] = {
        "x": op.x,
        "weight": weight,
        "bias": op.bias,
        "groups": op.groups,
        "activation": op.activation,
        "residual": op.residual,
        **_window(op),
    }
    if op.groups > 1 and op.out.width // op.groups < _LEAST_COLUMNS:
        steps.add("narrow_conv", op.out, **arguments)
        return
    is_pointwise = op.window == Window((1, 1))
    places = None if is_pointwise else held.upload((op, "places"), lambda: _places(op))
    steps.add("conv", op.out, places=places, **arguments)


def _places(op: Conv) -> NDArray[Any]:
    places = np.indices(op.weight.shape[1:], np.int32).reshape(3, -1)
    return places * np.array([*op.window.dilation, 1], np.int32)[:, None]


def _window(op: Conv | WindowPool) -> dict[str, int]:
    w = op.window
    fields = {"from": op.x.grid, "to": op.out.grid, "size": w.size, "stride": w.stride}
    fields |= {"padding": w.padding[:2], "dilation": w.dilation}
    return {
        f"{axis}_{name}": pair[index]
        for index, axis in enumerate(("down", "across"))
        for name, pair in fields.items()
    }
