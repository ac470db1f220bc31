"""Writing small ONNX graphs by hand. ONNX Runtime is the oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import crosslane


class Sketch:
    """`g.Relu(x)` adds a node and gives its output's name. Arrays and numbers become weights."""

    def __init__(self, opset=18, batch="batch", seed=0):
        self.opset, self.batch, self.random = opset, batch, np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs = [], [], []

    def input(self, *shape, name=None, dtype=TensorProto.FLOAT):
        name = name or f"x{len(self.inputs) or ''}"
        self.inputs.append(helper.make_tensor_value_info(name, dtype, [self.batch, *shape]))
        return name

    def weight(self, *shape):
        spread = np.prod(shape[1:]) ** -0.5 if shape[1:] else 1
        return self.random.normal(0, spread, shape).astype(np.float32)

    def constant(self, array):
        if isinstance(array, str):
            return array
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"w{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            name = f"{op.lower()}{len(self.nodes)}"
            names = [name, *(f"{name}.{index}" for index in range(1, outputs))]
            inputs = [self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op, inputs, names, name, **attributes))
            return names if outputs > 1 else name

        return add

    def conv(self, x, channels, out, size=3, groups=1, **attributes):
        weight = self.weight(out, channels // groups, size, size)
        attributes = {"pads": [size // 2] * 4, "group": groups} | attributes
        return self.Conv(x, weight, self.weight(out), **attributes)

    def linear(self, x, features, out):
        return self.Add(self.MatMul(x, self.weight(out, features).T), self.weight(out))

    def batch_norm(self, x, channels):
        weight, bias, mean, root = (self.weight(channels) for _ in range(4))
        return self.BatchNormalization(x, weight, bias, mean, root**2 + 0.5)

    def model(self, *outputs):
        ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, ends, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def save(self, folder, *outputs, **options):
        onnx.save(self.model(*outputs), path := folder / "model.onnx", **options)
        return path


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def expected(path, count=3):
    """Random inputs, and their outputs. A graph with a fixed batch is run a batch at a time."""
    oracle, random = session(path), np.random.default_rng(1)
    batch = oracle.get_inputs()[0].shape[0]
    step, count = (batch, count * batch) if isinstance(batch, int) else (count, count)
    inputs = {
        each.name: random.normal(0, 2, (count, *each.shape[1:])).astype(np.float32)
        for each in oracle.get_inputs()
    }
    starts = range(0, count, step)
    runs = [oracle.run(None, {k: v[at : at + step] for k, v in inputs.items()}) for at in starts]
    names = [each.name for each in oracle.get_outputs()]
    return inputs, dict(zip(names, map(np.concatenate, zip(*runs, strict=True)), strict=True))


def assert_matches(path, device="reference", precision="fp32"):
    """Returns the ops that it ran as."""
    inputs, wanted = expected(path)
    with crosslane.load(path, device, precision, threads=1) as model:
        outputs = model.run(inputs)
    assert list(outputs) == list(wanted)
    share = {"fp32": 2e-5, "fp16": 0.01, "bf16": 0.06, "int8": 0.15}[precision]
    for name, array in wanted.items():
        bound = share * max(np.abs(array).max(), 1)
        np.testing.assert_allclose(outputs[name], array, rtol=0, atol=bound, strict=True)
    return [op.op for op in model._account.ops]
