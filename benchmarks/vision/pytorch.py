"""PyTorch: eager, compiled into a CUDA graph, as the fp32 reference, and exporting for the rest."""

import io
import json
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch import Tensor

from benchmarks.contestants import Call, Setting
from benchmarks.contestants.batching import CPUS, Vectors, describe, threads_and_batches
from benchmarks.contestants.pytorch import DTYPES, capture, keep_freed_memory
from benchmarks.models import Checkpoint
from benchmarks.vision.pixels import Decoder, Pixels
from benchmarks.workloads import Kind


def stock_inputs(folder: Path, images: list[bytes]) -> Tensor:
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    processor = getattr(transformers, settings["image_processor_type"] + "Pil").from_dict(settings)
    opened = [Image.open(io.BytesIO(image)) for image in images]
    return processor(opened, return_tensors="pt")["pixel_values"]


def _unit_vectors(model: torch.nn.Module, inputs: Tensor) -> Tensor:
    out = model(inputs)
    vectors = out.last_hidden_state[:, 0] if model.config.model_type == "vit" else out.pooler_output
    return torch.nn.functional.normalize(vectors.flatten(1).float())


class Network(torch.nn.Module):
    """From bytes of pixels, so that normalizing can be fused. Convolutions are channels-last."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(folder, dtype=dtype)
        if self.model.config.model_type == "vit":
            self.model.pooler = None
        self.eval().requires_grad_(False)
        for module in list(self.modules()):
            if hasattr(module, "normalization"):
                fused = torch.nn.utils.fuse_conv_bn_eval(module.convolution, module.normalization)
                module.convolution, module.normalization = fused, torch.nn.Identity()
        steps = Decoder(folder).steps
        self.register_buffer("scale", torch.tensor(steps.scale))
        self.register_buffer("shift", torch.tensor(steps.shift))
        self.to(memory_format=torch.channels_last)
        self._dtype = dtype

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = (pixels.float() * self.scale + self.shift).to(self._dtype)
        return _unit_vectors(self.model, inputs.permute(0, 3, 1, 2))


class OnCpu:
    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        keep_freed_memory()
        self._network = Network(checkpoint.folder, DTYPES[precision])
        self._decoder = Decoder(checkpoint.folder)

    def settings(self, kind: Kind) -> list[Setting]:
        return [
            self._decoder.setting(
                describe(kind, threads, batch), partial(self._infer, threads), batch
            )
            for threads, batch in threads_and_batches(kind)
        ]

    @torch.inference_mode()
    def _infer(self, threads: int, batches: list[Pixels]) -> list[Vectors]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return [self._network(torch.from_numpy(batch)).numpy() for batch in batches]


class Eager:
    """From ordinary host memory, by way of a pinned buffer, to host vectors."""

    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        torch.backends.cudnn.benchmark = True
        self._network = Network(checkpoint.folder, DTYPES[precision]).to(device)
        self._decoder, self._device = Decoder(checkpoint.folder), device
        self._for_batch = cache(self._prepare)

    def settings(self, kind: Kind) -> list[Setting]:
        """The threads do only the first copy. All of them can stall for two scheduler ticks."""
        counts = dict.fromkeys(max(CPUS // share, 1) for share in (1, 2, 4, CPUS))
        return [Setting(f"{n} threads", partial(self._bind, n), streams=True) for n in counts]

    def _bind(self, threads: int, images: list[bytes]) -> Call:
        return self._decoder.bind(partial(self._for_batch(len(images)), threads), images)

    def _prepare(self, count: int) -> Callable[[int, Pixels], Vectors]:
        pinned = torch.zeros(count, *self._decoder.shape, dtype=torch.uint8).pin_memory()
        inputs = pinned.to(self._device)
        forward = self._forward(inputs)

        @torch.no_grad()
        def run(threads: int, pixels: Pixels) -> Vectors:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            inputs.copy_(pinned.copy_(torch.from_numpy(pixels)), non_blocking=True)
            return forward().cpu().numpy()

        return run

    def _forward(self, inputs: Tensor) -> Callable[[], Tensor]:
        return partial(self._network, inputs)


class Compiled(Eager):
    def _forward(self, inputs: Tensor) -> Callable[[], Tensor]:
        return capture(torch.compile(self._network, dynamic=False), inputs)


class Reference:
    """The vectors that all are checked against: the stock processor and model."""

    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        self._model = transformers.AutoModel.from_pretrained(checkpoint.folder)
        self._folder = checkpoint.folder

    def settings(self, kind: Kind) -> list[Setting]:
        return [Setting.from_text("stock", self._embed)]

    @torch.inference_mode()
    def _embed(self, images: list[bytes]) -> Tensor:
        return _unit_vectors(self._model, stock_inputs(self._folder, images))


def _export(runtime: str, source: Path, folder: Path) -> None:
    network, shape = Network(source, torch.float32), Decoder(source).shape
    example = torch.zeros(2, *shape, dtype=torch.uint8)
    if runtime == "openvino":
        from benchmarks.contestants.open_vino import ov

        model = ov.convert_model(network, example_input=example, input=[([-1, *shape], ov.Type.u8)])
        ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    else:
        options = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
        path = folder / "fp32.onnx"
        torch.onnx.export(network, (example,), path, opset_version=17, dynamo=False, **options)


if __name__ == "__main__":
    _export(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
