"""The ONNX operators that can work on a graph's inputs. docs/onnx.md gives their limits."""

from collections.abc import Callable

from crosslane.architectures.graph import pointwise, rows, views, windows
from crosslane.architectures.graph.patterns import POINTWISE
from crosslane.architectures.graph.tensors import Data
from crosslane.architectures.graph.uses import Use
from crosslane.checkpoints.graph import Node

OPERATORS: dict[str, Callable[[Use], Data]] = {
    **dict.fromkeys(pointwise.ACTIVATIONS, pointwise.activation),
    "Add": pointwise.add_or_subtract,
    "AveragePool": windows.pool,
    "BatchNormalization": pointwise.batch_norm,
    "Cast": views.cast,
    "Clip": pointwise.clip,
    "Concat": views.concat,
    "Conv": windows.conv,
    "Div": pointwise.divide,
    "Dropout": views.dropout,
    "Flatten": views.flatten,
    "Gelu": pointwise.gelu,
    "Gemm": rows.gemm,
    "GlobalAveragePool": windows.global_pool,
    "GlobalMaxPool": windows.global_pool,
    "HardSigmoid": pointwise.hard_sigmoid,
    "Identity": views.identity,
    "LayerNormalization": rows.layer_norm,
    "LeakyRelu": pointwise.leaky_relu,
    "LogSoftmax": rows.softmax,
    "LpNormalization": rows.lp_norm,
    "MatMul": rows.matmul,
    "MaxPool": windows.pool,
    "Mul": pointwise.multiply,
    "Neg": pointwise.negate,
    "PRelu": pointwise.leaky_relu,
    "Pad": windows.pad,
    "ReduceMax": windows.reduce,
    "ReduceMean": windows.reduce,
    "Reshape": views.reshape,
    "Softmax": rows.softmax,
    "Squeeze": views.squeeze,
    "Sub": pointwise.add_or_subtract,
    "Swish": pointwise.swish,
    "Transpose": views.transpose,
    "Unsqueeze": views.unsqueeze,
}

_CHANNELS = {
    **dict.fromkeys(("Conv", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"), 1),
    **dict.fromkeys(
        ("MatMul", "LayerNormalization", "LpNormalization", "Softmax", "LogSoftmax"), -1
    ),
}
_KEEP_AXES = {
    *POINTWISE,
    *pointwise.ACTIVATIONS,
    *("BatchNormalization", "Cast", "Concat", "Dropout", "Gelu", "Identity", "LeakyRelu"),
    *("PRelu", "Swish"),
}


def wanted_axes(nodes: list[Node]) -> dict[str, int]:
    """For each tensor, the axis that a later node will take for the channels.

    It decides only how an input is laid out, so a wrong guess cannot change a result.
    """
    wanted: dict[str, int] = {}
    for node in reversed(nodes):
        axis, order = wanted.get(node.outputs[0]), node.attributes.get("perm")
        if node.op in _CHANNELS:
            axis = node.attributes.get("axis", _CHANNELS[node.op])
        elif node.op == "Transpose" and axis and isinstance(order, list) and abs(axis) < len(order):
            axis = order[axis]
        elif node.op not in _KEEP_AXES:
            continue
        if isinstance(axis, int):
            wanted.update(dict.fromkeys(node.inputs, axis))
    return wanted
