"""Reading an ONNX file, and the data files beside it. It needs the onnx extra."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from crosslane.errors import CheckpointError

Array = NDArray[Any]

OLDEST_OPSET = 9
_LARGEST_FILE = 2**31  # protobuf's limit
_STANDARD = ("", "ai.onnx")
_AGAIN = "export or copy it again"


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # its own or, if it has none, its first output's
    op: str  # with its domain in front, unless that is the standard one
    inputs: tuple[str, ...]  # "" is one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    proto: onnx.NodeProto


@dataclass(frozen=True)
class Declared:
    """An input, as the file describes it."""

    dtype: str
    shape: tuple[int | str, ...] | None  # a dynamic dimension is its name


@dataclass(frozen=True)
class Graph:
    """Each name is given once, before it is read."""

    name: str
    opset: int
    inputs: dict[str, Declared]
    constants: dict[str, Array]
    nodes: list[Node]
    outputs: tuple[str, ...]


def read_graph(path: Path) -> Graph:
    model = onnx.ModelProto()
    try:
        if not path.is_file():
            raise CheckpointError(
                f"{path} is not a file; give the path of an ONNX model on this machine"
            )
        if path.stat().st_size >= _LARGEST_FILE:
            raise CheckpointError(
                f"{path} is over ONNX's limit of 2 GiB; export it with external data"
            )
        model.ParseFromString(path.read_bytes())
        return _graph(path, model)
    except OSError as error:
        raise CheckpointError(
            f"cannot read {error.filename or path}: {error.strerror}; check the file"
        ) from None
    except DecodeError:
        raise CheckpointError(f"{path} is cut off, or is not an ONNX model; {_AGAIN}") from None
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{path} is damaged: {error}; {_AGAIN}") from None


def _graph(path: Path, model: onnx.ModelProto) -> Graph:
    graph, tensors = model.graph, _Tensors(path)
    opsets = [each.version for each in model.opset_import if each.domain in _STANDARD]
    if not (opsets and graph.output):
        raise DecodeError
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets[0] <= newest:
        raise CheckpointError(
            f"{path} has opset {opsets[0]}; export it with one from {OLDEST_OPSET} to {newest}, "
            "or upgrade the onnx package for a newer one"
        )
    if graph.sparse_initializer:
        raise CheckpointError(f"{path} has sparse weights; export it with dense ones")
    constants = {tensor.name: tensors.read(tensor) for tensor in graph.initializer}
    inputs = {each.name: _declared(each) for each in graph.input if each.name not in constants}
    nodes = [_node(proto, tensors) for proto in graph.node]
    outputs = tuple(dict.fromkeys(each.name for each in graph.output))
    given = {*inputs, *constants}
    for node in nodes:
        if missing := [name for name in node.inputs if name and name not in given]:
            raise ValueError(f"node {node.name} reads {missing[0]!r}, which nothing before gives")
        for name in filter(None, node.outputs):
            if name in given:
                raise ValueError(f"{name!r} is given twice")
            given.add(name)
    if missing := [name for name in outputs if name not in given]:
        raise ValueError(f"nothing gives the output {missing[0]!r}")
    if not all(isinstance(name, str) for name in given) or "" in given:
        raise ValueError("a name is empty, or is not UTF-8")
    return Graph(str(path), opsets[0], inputs, constants, nodes, outputs)


def _declared(info: onnx.ValueInfoProto) -> Declared:
    if not info.type.HasField("tensor_type"):
        return Declared("not a tensor", None)
    tensor = info.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    dtype = str(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return Declared(dtype, shape if tensor.HasField("shape") else None)


def _node(proto: onnx.NodeProto, tensors: "_Tensors") -> Node:
    attributes: dict[str, Any] = {}
    for attribute in proto.attribute:
        if attribute.type == AttributeProto.TENSOR:
            value = tensors.read(attribute.t)
            if attribute.t.data_location == TensorProto.EXTERNAL:  # lest onnx look for it
                attribute.t.CopyFrom(numpy_helper.from_array(value))
        else:
            value = helper.get_attribute_value(attribute)
        attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
    if proto.domain in _STANDARD:
        proto.domain = ""
    op = f"{proto.domain}.{proto.op_type}" if proto.domain else str(proto.op_type)
    name = str(proto.name or next(iter(proto.output), ""))
    return Node(name, op, tuple(proto.input), tuple(proto.output), attributes, proto)


class _Tensors:
    """Nothing is allocated on a tensor's word alone: its bytes must be there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # In the hub's cache, a model and its data are both links into one other folder.
        self._folders = path.parent.resolve(), path.resolve().parent
        self._spans: dict[tuple[Path, int, int], bytes] = {}
        self._taken: dict[Path, int] = {}

    def read(self, tensor: TensorProto) -> Array:
        shape = tuple(tensor.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a dimension is negative")
            if tensor.data_location != TensorProto.EXTERNAL:
                if tensor.data_type != TensorProto.STRING and (
                    math.prod(shape) > 8 * tensor.ByteSize()
                ):
                    raise ValueError("it has too little data")
                return numpy_helper.to_array(tensor)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            data = self._external(tensor, math.prod(shape) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(shape)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"cannot read {tensor.name!r} of shape {list(shape)} ({error})"
            ) from None

    def _external(self, tensor: TensorProto, size: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        if offset < 0 or int(entries.get("length", size)) != size:
            raise ValueError("its offset or its length is wrong")
        try:
            file = (self._path.parent / location).resolve()
        except RuntimeError:
            raise ValueError(f"{location!r} is a loop of links") from None
        inside = file.is_relative_to(self._folders[0]) or file.parent == self._folders[1]
        if not inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise CheckpointError(
                f"{self._path} keeps weights in {location!r}, which is outside its folder; "
                "export it with its data beside it"
            )
        if not file.is_file():
            raise CheckpointError(
                f"{self._path} keeps weights in {location!r}, which is missing; copy that file "
                "into the same folder"
            )
        if (file, offset, size) not in self._spans:
            self._taken[file] = self._taken.get(file, 0) + size
            if max(offset + size, self._taken[file]) > file.stat().st_size:
                raise CheckpointError(
                    f"{file} is cut off: it is too short for the weights of {self._path}; {_AGAIN}"
                )
            with file.open("rb") as data:
                data.seek(offset)
                self._spans[file, offset, size] = data.read(size)
        return self._spans[file, offset, size]
