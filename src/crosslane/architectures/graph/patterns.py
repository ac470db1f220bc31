"""Activations and norms that an exporter has spelled out as several nodes.

There are many ways to spell GELU, so an activation is known by its values and not by its nodes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosslane.architectures.graph.pointwise import affine
from crosslane.architectures.graph.rows import normalized, unit_length
from crosslane.architectures.graph.tensors import Data, UnsupportedError
from crosslane.architectures.graph.uses import Known, Use, Varying, at_batch, at_trial, within
from crosslane.checkpoints.graph import Array, Node
from crosslane.program import Activation

_MOST_NODES = 12  # of one activation
_FAR = np.geomspace(8, 1e30, 40)
_POINTS = np.concatenate([-_FAR, np.linspace(-8, 8, 257), _FAR])

_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


# Each takes a node's inputs, and then its attributes by name.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Exp": np.exp,
    "Erf": _erf,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x, min=None, max=None: np.clip(x, min, max),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
}
POINTWISE = frozenset(_FUNCTIONS)

_CUBIC = math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)
_GATES = {  # each activation is x times this
    Activation.GELU: (1 + _erf(_POINTS / math.sqrt(2))) / 2,
    Activation.GELU_TANH: _sigmoid(2 * _CUBIC),
    Activation.SILU: _sigmoid(_POINTS),
    Activation.MISH: np.tanh(np.logaddexp(_POINTS, 0)),
    Activation.HARD_SWISH: np.clip(_POINTS / 6 + 0.5, 0, 1),
}


@dataclass(frozen=True)
class Match:
    source: str
    inner: list[Node]
    write: Callable[[Use, Data], Data]  # given the source


class Patterns:
    def __init__(self, nodes: list[Node], known: Mapping[str, Known]) -> None:
        self._known = known
        self._makers = {node.outputs[0]: node for node in nodes if node.outputs}
        self._turns = {name: turn for turn, name in enumerate(self._makers)}

    def ending_at(self, node: Node) -> Match | None:
        if node.op not in ("Mul", "Div"):
            return None
        if (match := self._activation(node) or self._norm(node) or self._unit(node)) is None:
            return None
        source = self._known.get(match.source)  # None after a fault
        if isinstance(source, np.ndarray | Varying):
            return None
        ranks = (
            np.ndim(self._array(name)) for each in (node, *match.inner) for name in each.inputs
        )
        return None if source and max(ranks) > len(source.shape) else match

    def _activation(self, last: Node) -> Match | None:
        """Go back a node at a time. Whenever all depends on one tensor, try the function so far."""
        nodes, reads = [last], set[str]()
        while len(nodes) <= _MOST_NODES:
            reads |= {name for name in nodes[-1].inputs if name and self._scalar(name) is None}
            if len(reads) == 1 and len(nodes) > 1 and (found := self._tried(nodes, *reads)):
                return found
            latest = max(reads, key=lambda name: self._turns.get(name, -1), default="")
            if (maker := self._makers.get(latest)) is None or maker.op not in _FUNCTIONS:
                break
            reads.remove(latest)
            nodes.append(maker)
        return None

    def _tried(self, nodes: list[Node], source: str) -> Match | None:
        curves: dict[str, Any] = {source: _POINTS}
        for node in reversed(nodes):
            arguments = [curves.get(name, self._scalar(name)) for name in node.inputs]
            curves[node.outputs[0]] = curve = _FUNCTIONS[node.op](*arguments, **node.attributes)
        kinds = (k for k, gate in _GATES.items() if np.allclose(curve, _POINTS * gate, 2e-6, 2e-6))
        if (kind := next(kinds, None)) is None:
            return None
        return Match(source, nodes[1:], lambda use, x: affine(use, x, activation=kind))

    def _norm(self, last: Node) -> Match | None:
        """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)"""
        inner: list[Node] = []

        def made_by(name: str, *ops: str) -> Node:
            if (node := self._makers[name]).op not in ops:
                raise LookupError
            inner.append(node)
            return node

        def mean(name: str) -> tuple[str, list[int]]:
            node = made_by(name, "ReduceMean")
            if not (axes := self._kept_axes(node)):
                raise LookupError
            return node.inputs[0], axes

        def centred(name: str) -> tuple[str, list[int]]:
            x, middle = made_by(name, "Sub").inputs
            if (found := mean(middle))[0] != x:
                raise LookupError
            return found

        try:
            source, axes = centred(last.inputs[0])
            terms = made_by(made_by(last.inputs[1], "Sqrt").inputs[0], "Add").inputs
            variance, small = sorted(terms, key=lambda name: self._scalar(name) is not None)
            squares, same_axes = mean(variance)
            square = made_by(squares, "Pow", "Mul")
            base, other = square.inputs
            is_square = other == base if square.op == "Mul" else self._scalar(other) == 2
            is_norm = is_square and centred(base) == (source, axes) and same_axes == axes
        except LookupError:
            return None
        if last.op != "Div" or not is_norm or (epsilon := self._scalar(small)) is None:
            return None

        def write(use: Use, x: Data) -> Data:
            return normalized(use, x, sorted({within(a, len(x.shape)) for a in axes}), epsilon)

        return Match(source, inner, write)

    def _unit(self, last: Node) -> Match | None:
        """x / expand(clip(length(x), floor)), with or without the Expand and the Clip"""
        source, name = last.inputs
        inner: dict[str, Node] = {}
        for op in ("Expand", "Clip", "ReduceL2"):
            if (node := self._makers.get(name)) and node.op == op and node.inputs:
                inner[op], name = node, node.inputs[0]
        if last.op != "Div" or "ReduceL2" not in inner or name != source:
            return None
        axes, floor = self._kept_axes(inner["ReduceL2"]), self._floor(inner.get("Clip"))
        if not axes or floor is None:
            return None

        def write(use: Use, x: Data) -> Data:
            if "Expand" in inner and not self._fits(inner["Expand"].inputs[1], x, use.batches):
                raise UnsupportedError("it expands a length to a shape that is not its tensor's")
            return unit_length(use, x, sorted({within(a, len(x.shape)) for a in axes}), floor)

        return Match(source, list(inner.values()), write)

    def _kept_axes(self, node: Node) -> list[int]:
        """Those that a reduction names, if it keeps them."""
        axes = self._array(node.inputs[1]) if node.inputs[1:] else node.attributes.get("axes")
        keeps = node.attributes.get("keepdims", 1)
        return [int(axis) for axis in axes] if keeps and axes is not None else []

    def _floor(self, clip: Node | None) -> float | None:
        """Its lower bound, if that is a constant and it has no upper one."""
        if clip is None:
            return 0
        if any(clip.inputs[2:]) or "max" in clip.attributes:
            return None
        return self._scalar(clip.inputs[1]) if clip.inputs[1:] else clip.attributes.get("min")

    def _fits(self, name: str, x: Data, batches: tuple[int, ...]) -> bool:
        """Whether that shape broadcasts to the shape of `x`, at every size of batch."""
        shape = self._known.get(name)
        return isinstance(shape, np.ndarray | Varying) and all(
            np.broadcast_shapes(at_trial(shape, trial).tolist(), whole) == whole
            for trial, whole in enumerate(at_batch(x, batch) for batch in batches)
        )

    def _array(self, name: str) -> Any:
        known = self._known.get(name)
        return known if isinstance(known, np.ndarray) else None

    def _scalar(self, name: str) -> float | None:
        array = self._array(name)
        return float(array.item()) if array is not None and array.size == 1 else None
