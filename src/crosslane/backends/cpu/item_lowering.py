"""The native step for each op on items."""

import numpy as np

from crosslane.backends.cpu import _native
from crosslane.backends.cpu._native import LINE, Slot
from crosslane.backends.cpu.buffers import Buffer, Step
from crosslane.backends.cpu.centring import Zeros, to_bf16
from crosslane.backends.cpu.convs import bundles_of, is_depthwise, matrix_of
from crosslane.backends.cpu.packing import pack, pad, pad_bias, runs_of
from crosslane.program import (
    Conv,
    Feed,
    Flatten,
    Form,
    Join,
    Patches,
    Scale,
    Softmax,
    WindowPool,
)


def add_item_step(
    forward: _native.Forward,
    step: Step,
    out: list[Slot],
    inputs: list[Slot],
    form: Form,
    zeros: Zeros,
) -> None:
    rows = step.outputs[0].height
    match op := step.op:
        case Feed():
            run = step.outputs[0].run
            source = form.bytes, op.offset, form.dtype is np.uint8, op.planar
            scale, shift = pad(np.tile(op.scale, run)), pad(np.tile(op.shift, run))
            forward.add_feed(rows, out, *source, op.out.pixels, op.out.width, run, scale, shift)
        case Conv():
            _add_conv(forward, op, step.inputs[0], rows, out, inputs, zeros)
        case WindowPool():
            mode = _native.Pooling[op.mode.name]
            forward.add_window_pool(rows, out, inputs[0], _window(op), mode, op.counts_padding)
        case Scale():
            residual = None if op.residual is None else inputs[1]
            gate = None if op.gate is None else inputs[-1]
            served = 1 if op.gate is None else op.x.pixels // op.gate.pixels
            affine = pad(op.scale), pad_bias(op.shift, op.activation)
            activation = _native.Activation[op.activation.name]
            forward.add_scale(rows, out, inputs[0], residual, gate, served, *affine, activation)
        case Softmax():
            forward.add_softmax(rows, out, inputs[0], op.x.width, op.log)
        case Join() | Flatten():
            parts = [
                _native.Part(slot, value.width, value.pixels // op.out.pixels)
                for slot, value in zip(inputs, op.inputs, strict=True)
            ]
            forward.add_join(rows, out, parts)
        case Patches():
            forward.add_patches(out, inputs[0], op.x.pixels, pad(op.table))


def _add_conv(
    forward: _native.Forward,
    op: Conv,
    x: Buffer,
    rows: _native.Height,
    out: list[Slot],
    inputs: list[Slot],
    zeros: Zeros,
) -> None:
    residual = None if op.residual is None else inputs[1]
    bias, activation = pad_bias(op.bias, op.activation), _native.Activation[op.activation.name]
    if is_depthwise(op):
        by_tap = np.ascontiguousarray(pad(op.weight.reshape(op.out.width, -1).T))
        forward.add_depthwise(rows, out, inputs[0], residual, by_tap, bias, activation, _window(op))
        return
    bundles = bundles_of(op, x.type, may_pad=x.tiled)
    weight = pack(forward, runs_of(matrix_of(op, bundles))[0], x.type)
    channels = bundles.span, bundles.columns, bundles.starts, x.run, op.x.width
    x_zeros = (
        np.pad(to_bf16(pad(zeros[op.x])), (0, LINE)).view(np.float32) if op.x in zeros else None
    )
    out_zeros = pad(zeros[op.out]) if op.out in zeros else None
    linear = out[0], inputs[0], residual, weight, bias, activation
    arguments = rows, *linear, _window(op), *channels, x_zeros, out_zeros
    forward.add_conv(*arguments)


def _window(op: Conv | WindowPool) -> _native.Window:
    w = op.window
    axes = zip(op.x.grid, op.out.grid, w.size, w.stride, w.padding[:2], w.dilation, strict=True)
    return _native.Window(*(_native.Axis(*axis) for axis in axes))
