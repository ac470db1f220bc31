"""Takes a graph's nodes in turn, and then either fuses their ops or says all that is wrong."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from crosslane.architectures.graph.folding import FOLDABLE, Folder
from crosslane.architectures.graph.fusing import fuse
from crosslane.architectures.graph.imported import Account, Fused, Imported
from crosslane.architectures.graph.naming import describe
from crosslane.architectures.graph.operators import OPERATORS, wanted_axes
from crosslane.architectures.graph.patterns import Patterns
from crosslane.architectures.graph.tensors import (
    MOST_NUMBERS,
    Given,
    Tensor,
    UnsupportedError,
    Writer,
    ramp,
)
from crosslane.architectures.graph.uses import Known, Use
from crosslane.checkpoints.graph import Graph, Node
from crosslane.errors import CheckpointError
from crosslane.program import Feed, Op, Value

# What the graph computes from a dynamic batch's size is worked out for each of these.
_TRIED_BATCHES = (1, 2, 65_537)
_MALFORMED = (
    *(ValueError, TypeError, LookupError, ArithmeticError),
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError),
)
_UNSUPPORTED = "the operator is not supported"
_LONGEST_REASON = 200


def import_graph(graph: Graph) -> Imported:
    with np.errstate(all="ignore"):  # a result that is not finite is reported when it is run
        return _Importer(graph).run()


class _Importer:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._writer, self._folder = graph, Writer(), Folder(graph)
        self._inputs, self._batches = _samples(graph)
        self._known: dict[str, Known] = dict(graph.constants)
        for name, shape in self._inputs.items():
            self._known[name] = Given(ramp(1, *shape), name)
        self._reads = {node: node.inputs for node in graph.nodes}
        self._nodes, self._read = _needed(self._reads, graph.outputs)
        self._patterns, self._wanted = Patterns(self._nodes, self._known), wanted_axes(self._nodes)
        self._from_inputs = _from_inputs(graph)
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._context.opset_imports = {"": graph.opset}
        self._faults: dict[Node, str] = {}
        self._folded: list[Node] = []
        self._credits: dict[Value, list[Node]] = defaultdict(list)

    def run(self) -> Imported:
        graph, writer = self._graph, self._writer
        for node in self._nodes:
            self._take(node)
        # A node that cannot stand alone is no fault if it is only part of a pattern.
        needed, _ = _needed(self._reads, graph.outputs)
        if faults := {node: self._faults[node] for node in needed if node in self._faults}:
            raise _refusal(graph, faults)
        outputs = []
        try:
            for name in graph.outputs:
                if not isinstance(output := self._known[name], Given | Tensor):
                    raise UnsupportedError(f"{name!r} does not depend on any input's numbers")
                outputs.append(writer.settled(output, 1))
            result, places = writer.side_by_side(outputs)
        except UnsupportedError as error:
            raise CheckpointError(
                f"{graph.name} has outputs that cannot be given: {error}; export it without them"
            ) from None
        fused = fuse(writer.ops, result)
        feeds = [(op, parts) for op, parts in fused.items() if isinstance(op, Feed)]
        sources = [writer.sources[parts[-1]] for _, parts in feeds]
        final = Writer()
        for op, _ in feeds:  # afresh, as those that nothing reads are gone
            final.feed(op.out.grid, op.out.width, planar=op.planar, scale=op.scale, shift=op.shift)
            final.ops[-1] = replace(final.ops[-1], out=op.out)
        final.ops.extend(list(fused)[len(feeds) :])
        named = dict(zip(graph.outputs, places, strict=True))
        return Imported(final.build(), self._inputs, sources, named, self._account(fused))

    def _take(self, node: Node) -> None:
        """After a fault, its results are made up if their shapes are known, to find the next."""
        inputs = [self._known.get(name) for name in node.inputs]
        is_blind = any(name and name not in self._known for name in node.inputs)
        wanted = self._wanted.get(node.outputs[0])
        use = Use(self._writer, node, inputs, self._graph.opset, self._batches, wanted)
        try:
            if node.op not in OPERATORS and node.op not in FOLDABLE:
                raise UnsupportedError(_UNSUPPORTED)
            onnx.checker.check_node(node.proto, self._context)
            self._write(use, is_blind)
        except UnsupportedError as error:
            self._faults[node] = str(error)
            if not is_blind:
                with suppress(UnsupportedError, *_MALFORMED):
                    self._make_up(node, inputs)
        except _MALFORMED as error:
            reason = " ".join(str(error).split())[:_LONGEST_REASON]
            self._faults[node] = f"it is malformed ({reason})"

    def _write(self, use: Use, is_blind: bool) -> None:
        node, start = use.node, len(self._writer.ops)
        if match := self._patterns.ending_at(node):
            self._reads[node] = (match.source,)
            if isinstance(source := self._known.get(match.source), Given | Tensor):
                self._known[node.outputs[0]] = match.write(use, source)
        elif node.op not in OPERATORS and node.outputs[0] in self._from_inputs:
            raise UnsupportedError(_UNSUPPORTED)
        elif is_blind:
            return
        elif (results := self._folder.fold(use)) is not None:
            self._known.update(zip(node.outputs, results, strict=True))
            self._folded.append(node)
            return
        else:
            self._known[node.outputs[0]] = OPERATORS[node.op](use)
        for op in self._writer.ops[start:]:
            if not isinstance(op, Feed):
                self._credits[op.out] += [node, *(match.inner if match else ())]
        if any(name in self._read for name in node.outputs[1:]):
            raise UnsupportedError("only its first output can be used")

    def _make_up(self, node: Node, inputs: Sequence[Known | None]) -> None:
        if any(each.HasField("g") for each in node.proto.attribute):
            return
        batch = self._batches[-1]
        for name, (_, shape) in self._folder.infer(node, inputs, -1, batch).items():
            if name and shape and shape[0] % batch == 0:
                self._known.setdefault(name, Given(ramp(shape[0] // batch, *shape[1:]), name))

    def _account(self, fused: Mapping[Op, list[Value]]) -> Account:
        turns = {node: turn for turn, node in enumerate(self._graph.nodes)}

        def names(nodes: Iterable[Node]) -> list[str]:
            return [f"{node.name} ({node.op})" for node in sorted(nodes, key=turns.__getitem__)]

        made = {
            op: {n for part in parts for n in self._credits[part]} for op, parts in fused.items()
        }
        ops = [Fused(describe(op), (*op.out.grid, op.out.width), names(made[op])) for op in made]
        views = set(self._nodes).difference(self._folded, *made.values())
        return Account(ops, names(self._folded), names(views), names(turns.keys() - self._nodes))


def _needed(
    reads: Mapping[Node, Sequence[str]], outputs: Iterable[str]
) -> tuple[list[Node], set[str]]:
    """The nodes that lead to the outputs, in order, and all the names that are read."""
    nodes, read = [], set(outputs)
    for node in reversed(list(reads)):
        if read.intersection(node.outputs):
            nodes.append(node)
            read.update(filter(None, reads[node]))
    return nodes[::-1], read


def _from_inputs(graph: Graph) -> set[str]:
    """The names that depend on an input's numbers, and not only on its shape or type."""
    names = set(graph.inputs)
    for node in graph.nodes:
        read = {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op)
        if names.intersection(node.inputs[:read]):
            names.update(filter(None, node.outputs))
    return names


def _samples(graph: Graph) -> tuple[dict[str, tuple[int, ...]], tuple[int, ...]]:
    """The shape of one sample of each input, and the sizes of batch to try."""
    samples, batches, faults = {}, set(), []
    for name, declared in graph.inputs.items():
        shape = declared.shape or ()
        sample = tuple(size for size in shape[1:] if isinstance(size, int))
        if declared.dtype != "float32":
            faults.append(f"{name!r} is {declared.dtype}, so export it as float32")
        elif not shape:
            faults.append(f"{name!r} has no batch axis, so export it with one")
        elif len(sample) < len(shape) - 1:
            faults.append(
                f"{name!r} has the shape {list(shape)}, so export it with only its first dimension "
                "dynamic, once for each size that you need"
            )
        elif 0 in sample or len(shape) > 32 or np.prod(sample, dtype=float) > MOST_NUMBERS:
            faults.append(
                f"{name!r} has the shape {list(shape)}, so export it with samples of 1 to "
                f"{MOST_NUMBERS:,} numbers"
            )
        else:
            samples[name] = sample
            batches.add(shape[0] if isinstance(shape[0], int) else 0)
    if len(batches) > 1:
        faults.append("their first dimensions differ, so export them all with the batch first")
    if faults or not samples:
        listed = "; ".join(faults) or "there are none, so export it with one"
        raise CheckpointError(f"{graph.name} has inputs that are not supported: {listed}")
    batch = batches.pop()
    return samples, (batch,) if batch else _TRIED_BATCHES


def _refusal(graph: Graph, faults: Mapping[Node, str]) -> CheckpointError:
    groups = defaultdict(list)
    for node, reason in faults.items():
        groups[node.op, reason].append(node.name)
    listed = "; ".join(f"{op} at {', '.join(at)}: {why}" for (op, why), at in groups.items())
    count = "1 node" if len(faults) == 1 else f"{len(faults):,} nodes"
    return CheckpointError(
        f"{graph.name} has {count} that cannot be imported. {listed}. Export it without them, or "
        "run it with ONNX Runtime; docs/onnx.md lists what is supported"
    )
