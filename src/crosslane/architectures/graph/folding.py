"""Working out, as the graph is loaded, the nodes that depend on no input's numbers."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from crosslane.architectures.graph.tensors import Given, Tensor, UnsupportedError
from crosslane.architectures.graph.uses import BY_BATCH, Known, Use, Varying, at_batch, at_trial
from crosslane.checkpoints.graph import Array, Graph, Node

# Each has a result whose size is known beforehand, and needs little memory beside it.
FOLDABLE = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Cos DequantizeLinear Div
    Equal Erf Exp Expand Flatten Floor Gather Gemm Greater GreaterOrEqual Identity Less LessOrEqual
    Log MatMul Max Min Mod Mul Neg Not Or Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum Relu Reshape Round Shape Sigmoid Sin Size Slice Softmax Softplus
    Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)

_SPARE_BYTES = 2**28  # that folding may allocate, beside so many times the weights' size
_TIMES_WEIGHTS = 4
_MOST_SETTINGS = 1024  # numbers in a constant that may decide a shape, or depend on the batch
_FLOAT = np.zeros((), np.float32)

_Type = tuple[np.dtype[np.generic], tuple[int, ...]]


class Folder:
    def __init__(self, graph: Graph) -> None:
        self._opset = graph.opset
        held = [*graph.constants.values(), *(n.attributes.get("value") for n in graph.nodes)]
        weights = sum(array.nbytes for array in held if isinstance(array, np.ndarray))
        self._budget = self._left = _SPARE_BYTES + _TIMES_WEIGHTS * weights

    def fold(self, use: Use) -> Sequence[Varying | Array] | None:
        """The node's results, or None if they depend on an input's numbers."""
        node, inputs = use.node, list(use.inputs)
        if node.op in ("Shape", "Size") and use.is_data(0):
            shapes = [at_batch(use.data(), batch) for batch in use.batches]
            part = slice(use.get("start"), use.get("end"))
            found = [shape[part] if node.op == "Shape" else math.prod(shape) for shape in shapes]
            return [_merged([np.array(each, np.int64) for each in found])]
        if node.op == "CastLike" and use.is_data(1):
            inputs[1] = _FLOAT
        constants = [each for each in inputs if not isinstance(each, Given | Tensor)]
        if len(constants) < len(inputs):
            return None
        if node.op not in FOLDABLE:
            raise UnsupportedError("it is not supported on constants")
        if node.op == "Identity" and constants[0] is not None:
            return [constants[0]]
        if node.op == "Constant" and isinstance(value := use.get("value"), np.ndarray):
            return [value]
        if "sparse_value" in node.attributes:
            raise UnsupportedError("it is sparse")
        varies = any(isinstance(each, Varying) for each in constants)
        trials = [
            self._run(node, [c if c is None else at_trial(c, trial) for c in constants], varies)
            for trial in range(len(use.batches) if varies else 1)
        ]
        return [_merged(arrays) for arrays in zip(*trials, strict=True)]

    def infer(
        self, node: Node, inputs: Sequence[Known | None], trial: int = 0, batch: int = 1
    ) -> dict[str, _Type]:
        """The results whose types and shapes onnx can tell."""
        types, data = {}, {}
        for name, known in zip(node.inputs, inputs, strict=True):
            if isinstance(known, Given | Tensor):
                dtype, shape = _FLOAT.dtype, at_batch(known, batch)
            elif known is None:
                continue
            else:
                array = at_trial(known, trial)
                dtype, shape = array.dtype, array.shape
                if array.size <= _MOST_SETTINGS:
                    data[name] = numpy_helper.from_array(array, name)
            types[name] = helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(dtype), shape
            )
        schema = onnx.defs.get_schema(node.op, self._opset)
        opsets = [helper.make_opsetid("", self._opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema, node.proto, types, data, None, opsets
        )
        tensors = {name: each.tensor_type for name, each in found.items()}
        return {
            name: (
                helper.tensor_dtype_to_np_dtype(tensor.elem_type),
                tuple(dim.dim_value for dim in tensor.shape.dim),
            )
            for name, tensor in tensors.items()
            if tensor.HasField("shape")
            and all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim)
        }

    def _run(self, node: Node, arrays: list[Array | None], varies: bool) -> list[Array]:
        from onnx.reference import ReferenceEvaluator  # slow, and most graphs need no folding

        types = self.infer(node, arrays)
        if not all(name in types for name in node.outputs):
            raise UnsupportedError("the size of its result is not known beforehand")
        if varies and any(math.prod(shape) > _MOST_SETTINGS for _, shape in types.values()):
            raise UnsupportedError(BY_BATCH)
        size = sum(math.prod(shape) * dtype.itemsize for dtype, shape in types.values())
        if size > self._left:
            raise UnsupportedError(f"folding it would take over {self._budget >> 20:,} MiB in all")
        self._left -= size
        feeds = {name: array for name, array in zip(node.inputs, arrays, strict=True) if name}
        ins, outs = (map(helper.make_empty_tensor_value_info, each) for each in (feeds, types))
        graph = helper.make_graph([node.proto], "folded", list(ins), list(outs))
        try:
            with warnings.catch_warnings(action="ignore"):
                evaluator = ReferenceEvaluator(graph, {"": self._opset})
                return [np.asarray(each) for each in evaluator.run(list(node.outputs), feeds)]
        except Exception as error:  # it has no errors of its own
            raise ValueError(str(error.__cause__ or error)) from None


def _merged(arrays: Sequence[Array]) -> Varying | Array:
    is_constant = all(np.array_equal(array, arrays[0]) for array in arrays[1:])
    return arrays[0] if is_constant else Varying(list(arrays))
