"""The onnx package's own cases, for each operator that we claim.

A case's first input is taken for a batch, and the others become weights.
"""

import importlib
import pkgutil
import re
import sys
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference.ops import op_pool_common

import crosslane
from crosslane.architectures.graph.folding import FOLDABLE
from crosslane.architectures.graph.operators import OPERATORS
from crosslane.errors import CheckpointError

DOCS = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
MODULES = {"BatchNormalization": "batchnorm"}

# Why a case of any operator may be refused, and then why those of some may be.
INPUTS = ("so export it as float32", "has no batch axis", "with samples of 1 to")
ANY = (*INPUTS, "it mixes the samples of a batch")
BROADCASTS = ("its constant differs for each sample of a batch",)
WINDOWS = ("only 1-D and 2-D are supported", "only its first output can be used")
REASONS = {
    "AveragePool": (*WINDOWS, "a window covers nothing but padding"),
    "BatchNormalization": ("it is in training mode",),
    "Cast": ("only float32 is computed",),
    "Dropout": ("it is in training mode", "only its first output can be used"),
    "Gemm": BROADCASTS,
    "LpNormalization": ("only p=2 is supported",),
    "MatMul": ("its weight must be a matrix",),
    "MaxPool": WINDOWS,
    "Pad": ("it may only add a finite constant, around the pixels",),
    "Reshape": ("does not fit a batch of",),
    "Transpose": ("it moves the batch from the first axis",),
}


@cache
def cases_of(op):
    """Importing an operator's module makes its cases. All of them together take a minute."""
    from onnx.backend.test.case import node as package

    names = {
        each.name.replace("_", ""): each.name for each in pkgutil.iter_modules(package.__path__)
    }
    cases = []

    def keep(node, inputs, outputs, name, **options):
        if node.op_type == op:
            cases.append((name, node, inputs, outputs, options.get("opset_imports")))

    def pool_unless_3d(padded, *arguments, pool=op_pool_common.pool, **options):
        """Those are refused, and their results take seconds."""
        return pool(padded, *arguments, **options) if padded.ndim < 5 else padded

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(package, "expect", keep)
        patch.setattr(op_pool_common, "pool", pool_unless_3d)
        name = f"{package.__name__}.{names.get(op.lower()) or names[MODULES[op]]}"
        patch.delitem(sys.modules, name, raising=False)
        importlib.import_module(name)
    return cases


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def as_model(node, inputs, opsets, fed, lifted):
    """The first `fed` inputs are the graph's. If `lifted`, they get a batch axis in front."""
    arrays = dict(zip(filter(None, node.input), inputs, strict=True))
    feeds = {name: arrays.pop(name) for name in list(arrays)[:fed]}
    feeds = {name: array[None] if lifted else array for name, array in feeds.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    ends = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    nodes = [node]
    if not fed:  # it is folded, and its result is added to zeros
        feeds = {"zeros": np.zeros((1, *inputs[0].shape), np.float32)}
        declared = [helper.make_tensor_value_info("zeros", 1, feeds["zeros"].shape)]
        nodes.append(helper.make_node("Add", ["zeros", *node.output], ["sum"]))
        ends = [helper.make_empty_tensor_value_info("sum")]
    weights = [numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()]
    graph = helper.make_graph(nodes, "case", declared, ends, weights)
    return helper.make_model(graph, opset_imports=opsets), feeds


def variants(op, node, inputs, outputs):
    """Yields how many inputs are fed, whether they are lifted, the node, and its outputs."""
    if op in ("Add", "Sub", "Mul", "Div", "PRelu"):  # the other input has no batch axis
        yield 1, True, node, [outputs[0][None]]
        if op in ("Add", "Sub", "Mul") and inputs[0].shape == inputs[1].shape:
            yield 2, False, node, outputs
    elif op == "Cast" and outputs[0].dtype == np.float32:  # of a weight
        if np.isfinite(outputs[0]).all():
            yield 0, False, node, [outputs[0][None]]
    elif op == "LayerNormalization":  # every case also asks for the statistics
        alone = helper.make_node(op, node.input, node.output[:1])
        alone.attribute.extend(node.attribute)
        yield 1, False, alone, outputs[:1]
    else:
        yield len(inputs) if op == "Concat" else 1, False, node, outputs


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("op", sorted(OPERATORS))
def test_each_case_matches_or_is_refused_as_documented(op, device, tmp_path):
    outcomes, path = Counter(), tmp_path / "case.onnx"
    for name, original, inputs, outputs, opsets in cases_of(op):
        inputs, outputs = list(map(as_array, inputs)), list(map(as_array, outputs))
        if not isinstance(inputs[0], np.ndarray | np.generic):
            continue  # a sequence or an optional, which is no tensor
        for fed, lifted, node, wanted in variants(op, original, inputs, outputs):
            proto, feeds = as_model(node, inputs, opsets, fed, lifted)
            onnx.save(proto, path)
            try:
                model = crosslane.load(path, device, "fp32", threads=1)
            except CheckpointError as error:
                reasons = [each for each in (*ANY, *REASONS.get(op, ())) if each in str(error)]
                if not reasons:
                    pytest.fail(f"{name}: {error}")
                outcomes[reasons[0]] += 1
                continue
            with model:
                results = model.run(feeds).values()
            for result, array in zip(results, wanted, strict=True):
                np.testing.assert_allclose(result, array, 1e-3, 1e-5, err_msg=name, strict=True)
            outcomes["matched"] += 1
    assert outcomes["matched"], outcomes


def test_the_docs_give_every_operator_and_reason():
    table = DOCS.partition("## Operators")[2].partition("\n## ")[0]
    firsts = " ".join(line.split("|")[1] for line in table.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", firsts)) == set(OPERATORS)
    folded = DOCS.partition("These operators fold:")[2].partition("\n\n")[0]
    assert set(re.findall(r"\w+", folded)) - {"and"} == FOLDABLE
    for reason in {*ANY, *(reason for each in REASONS.values() for reason in each)}:
        assert reason in DOCS
