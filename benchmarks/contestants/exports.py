"""Converts a checkpoint for a peer, in a process of its own, which alone imports PyTorch."""

import subprocess
import sys
from collections import Counter
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.contestants.batching import INPUTS, pad
from benchmarks.models import Checkpoint, cached


def export(checkpoint: Checkpoint, runtime: str, module: str = __name__) -> Path:
    """The folder of the checkpoint's files for "onnxruntime" or "openvino"."""
    fill = partial(convert, module, runtime, checkpoint.folder)
    return cached(checkpoint.exports / f"{runtime}-{version(runtime)}", fill)


def convert(module: str, *arguments: str | Path) -> None:
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    sys.stderr.write(done.stderr)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise BenchmarkError(f"the export ended with status {done.returncode}: {cause}")


def _to_onnx(source: Path, folder: Path) -> None:
    """Write fp32.onnx, the fused transformer graph, and int8.onnx, its dynamic quantization."""
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    from benchmarks.contestants.encoder import Encoder, TextbookAttention

    encoder = Encoder(source, torch.float32)
    for layer in encoder.bert.encoder.layer:
        layer.attention.self = TextbookAttention(layer.attention.self)
    config = encoder.bert.config
    plain, fused = folder / "plain.onnx", folder / "fp32.onnx"
    torch.onnx.export(
        encoder,
        tuple(map(torch.from_numpy, _EXAMPLE.values())),
        plain,
        input_names=list(INPUTS),
        output_names=["vectors"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUTS}
        | {"vectors": {0: "batch"}},
        opset_version=17,
        dynamo=False,  # the optimizer's patterns are those of the tracing exporter
    )
    graph = optimize_model(
        str(plain), "bert", config.num_attention_heads, config.hidden_size, opt_level=0
    )
    plain.unlink()
    layers = config.num_hidden_layers
    rest = {"EmbedLayerNormalization": 1, "SkipLayerNormalization": 2 * layers, "BiasGelu": layers}
    require_ops([node.op_type for node in graph.nodes()], rest | {"Attention": layers})
    graph.save_model_to_file(str(fused))

    # Without VNNI, full-range weights overflow the 16-bit sums. Seven bits run just as fast.
    quantize_dynamic(
        fused,
        folder / "int8.onnx",
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        reduce_range=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    ops = [node.op_type for node in onnx.load(folder / "int8.onnx").graph.node]
    require_ops(ops, rest | {"QAttention": layers, "MatMulInteger": 3 * layers})


def _to_openvino(source: Path, folder: Path) -> None:
    import torch

    from benchmarks.contestants.encoder import Encoder
    from benchmarks.contestants.open_vino import ov

    encoder = Encoder(source, torch.float32)
    model = ov.convert_model(
        encoder,
        example_input={name: torch.from_numpy(array) for name, array in _EXAMPLE.items()},
        input=[(name, [-1, -1], ov.Type.i32) for name in INPUTS],
    )
    ops = [op.get_type_name() for op in model.get_ops()]
    require_ops(ops, {"ScaledDotProductAttention": encoder.bert.config.num_hidden_layers})
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)


def require_ops(ops: list[str], wanted: dict[str, int]) -> None:
    """A graph that failed to fuse would be a weakened peer."""
    found = Counter(ops)
    if short := [
        f"{found[op]} of {count} {op}" for op, count in wanted.items() if found[op] < count
    ]:
        raise BenchmarkError(f"the graph is not fully fused: it has {', '.join(short)}")


_EXAMPLE = pad([[1, 2, 3, 4, 5], [1, 2, 3]])

if __name__ == "__main__":
    write = {"onnxruntime": _to_onnx, "openvino": _to_openvino}[sys.argv[1]]
    write(Path(sys.argv[2]), Path(sys.argv[3]))
