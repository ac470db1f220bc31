"""What `auto` means for a model on a GPU. The GPU is only described, and never used."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

pytest.importorskip("triton")

import crosslane
from crosslane import backends
from crosslane.backends import Device, backends_for, open_backends
from crosslane.backends.cuda import untried
from crosslane.backends.cuda.backend import CudaBackend
from crosslane.backends.cuda.discovery import Build
from crosslane.program import Builder
from tests.backends import op_table
from tests.tiny_decoders import save_decoder

GPU = Device("cuda:0", "Test GPU", "Tensor Cores (sm_90)", ("fp16", "bf16", "fp32", "fp8"))
ONES = np.ones((192, 192), np.float32)


@pytest.fixture(autouse=True)
def _with_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "find_gpus", lambda: [GPU])
    monkeypatch.setattr(untried, "torch_build", lambda: Build(cuda=13))


def attending(**reach):
    builder = Builder(16)
    builder.attention(builder.embed(ONES, ONES), 2, 1.0, **reach)
    return builder.build()


def chosen(program, device="auto", precision="auto"):
    found = backends_for(program, open_backends(device, precision), device, precision)
    return {backend.device: backend.precision for backend in found}


def test_an_encoder_keeps_the_gpu_and_fp16(caplog):
    (encoder,) = (case for case in op_table.CASES if case.name == "encoder-64")
    assert chosen(encoder.program())["cuda:0"] == "fp16"
    assert not caplog.text


def test_an_amd_gpu_gets_a_model_only_if_it_is_named(caplog, monkeypatch):
    monkeypatch.setattr(untried, "torch_build", lambda: Build(hip=7))
    (encoder,) = (case for case in op_table.CASES if case.name == "encoder-64")
    assert list(chosen(encoder.program(), "cuda")) == ["cuda:0"]
    assert list(chosen(encoder.program())) == ["cpu"]
    assert "cuda:0 is left out" in caplog.text


def test_a_decoder_gets_bf16_unless_a_precision_is_named():
    opened = open_backends("cuda")
    (backend,) = backends_for(attending(ahead=0), opened, "cuda", "auto")
    assert (backend.precision, opened[0].precision) == ("bf16", "fp16")
    assert chosen(attending(ahead=0), "cuda", "fp16") == {"cuda:0": "fp16"}
    assert chosen(attending(behind=3), "cuda") == {"cuda:0": "fp16"}


def test_fp8_is_for_a_model_with_a_large_multiply_after_a_norm(caplog):
    wide = op_table.Case("wide", partial(op_table.encoder_case, 384, 12)).program()
    assert chosen(wide, precision="fp8") == {"cuda:0": "fp8", "cpu": chosen(wide)["cpu"]}
    assert not caplog.text
    assert chosen(attending(), "cuda", "fp8") == {"cuda:0": "fp16"}
    assert chosen(attending(ahead=0), "cuda", "fp8") == {"cuda:0": "bf16"}
    assert "runs in fp16: fp8 is for" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"precisions": ("fp16",)}, "Test GPU has none"), ({"problem": "no driver"}, "no driver")],
)
def test_without_a_gpu_for_it_fp8_says_why(change, cause, monkeypatch):
    monkeypatch.setattr(backends, "find_gpus", lambda: [replace(GPU, **change)])
    with pytest.raises(crosslane.CrosslaneError, match=f"fp8 needs .*cuda:0: {cause}"):
        open_backends(precision="fp8")


@pytest.mark.parametrize("head", ["LlamaForCausalLM", "LlamaForSequenceClassification"])
def test_a_loaded_decoder_goes_to_the_gpu_in_bf16(head, tmp_path, monkeypatch):
    def reached(backend, *_):
        raise NotImplementedError(backend.precision)

    for first_use in ("compile", "spare_bytes"):
        monkeypatch.setattr(CudaBackend, first_use, reached)
    folder = save_decoder(tmp_path, architectures=[head], id2label={"0": "a"})
    with pytest.raises(NotImplementedError, match="bf16"):
        crosslane.load(folder)
