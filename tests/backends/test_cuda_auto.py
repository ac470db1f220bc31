"""What `auto` means for a model on a GPU. The GPU is only described, and never used."""

import numpy as np
import pytest

pytest.importorskip("triton")

import crosslane
from crosslane import backends
from crosslane.backends import Device, backends_for, open_backends
from crosslane.backends.cuda import untried
from crosslane.backends.cuda.backend import CudaBackend
from crosslane.backends.cuda.discovery import Build
from crosslane.program import Builder, Stored
from tests.backends import op_table
from tests.tiny_decoders import save_decoder

GPU = Device("cuda:0", "Test GPU", "Tensor Cores (sm_90)", ("fp16", "bf16", "fp32"))
ONES = np.ones((192, 192), np.float32)
NEW_OPS = {
    "rms": lambda b, x: b.rms_norm(x, ONES[0], 1e-5),
    "stored": lambda b, x: b.linear(x, Stored.of(ONES)),
    "gate": lambda b, x: b.linear(x, ONES, gate=x),
    "residual": lambda b, x: b.linear(x, ONES, residual=x),
    "rope": lambda b, x: b.rope(x, 2, 2, ONES[0, :16]),
    "grouped": lambda b, x: b.attention(x, 4, 1.0, kv_heads=1),
    "window": lambda b, x: b.attention(x, 2, 1.0, behind=3),
    "causal": lambda b, x: b.attention(x, 2, 1.0, ahead=0),
}


@pytest.fixture(autouse=True)
def _with_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "find_gpus", lambda: [GPU])
    monkeypatch.setattr(untried, "torch_build", lambda: Build(cuda=13))


def program_with(op):
    builder = Builder(16)
    NEW_OPS[op](builder, builder.embed(ONES, ONES))
    return builder.build()


def chosen(program, device="auto", precision="auto"):
    found = backends_for(program, open_backends(device, precision), device, precision)
    return {backend.device: backend.precision for backend in found}


@pytest.mark.parametrize("op", NEW_OPS)
def test_an_untried_op_goes_to_a_gpu_only_if_that_is_named(op, caplog):
    assert list(chosen(program_with(op), "cuda,cpu")) == ["cuda:0", "cpu"]
    assert not caplog.text
    assert list(chosen(program_with(op))) == ["cpu"]
    assert "cuda:0 is left out" in caplog.text
    assert 'device="cuda"' in caplog.text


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
    (backend,) = backends_for(program_with("causal"), opened, "cuda", "auto")
    assert (backend.precision, opened[0].precision) == ("bf16", "fp16")
    assert chosen(program_with("causal"), "cuda", "fp16") == {"cuda:0": "fp16"}
    assert chosen(program_with("window"), "cuda") == {"cuda:0": "fp16"}


@pytest.mark.parametrize("head", ["LlamaForCausalLM", "LlamaForSequenceClassification"])
def test_loading_a_decoder_heeds_both(head, tmp_path, monkeypatch, caplog):
    def reached(backend, *_):
        raise NotImplementedError(backend.precision)

    for first_use in ("compile", "spare_bytes"):
        monkeypatch.setattr(CudaBackend, first_use, reached)
    folder = save_decoder(tmp_path, architectures=[head], id2label={"0": "a"})
    crosslane.load(folder).close()
    assert "cuda:0 is left out" in caplog.text
    with pytest.raises(NotImplementedError, match="bf16"):
        crosslane.load(folder, "cuda")
