"""The models that generate: SmolLM2, a random one of Llama-3.2-1B's shape, or any GGUF file."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import BenchmarkError, explain
from benchmarks.models import cached

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
}
_FILE = "model.gguf"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Decoder:
    gguf: Path
    folder: Path | None  # if the weights are bf16: what crosslane and PyTorch load in its place
    vocabulary: int
    cached_width: int  # the keys and values of one token

    @property
    def size(self) -> int:
        return self.gguf.stat().st_size


def find_decoder(name: str, cache: Path) -> Decoder:
    """`name` is one of suites.DECODERS, or a file."""
    from crosslane.checkpoints import open_checkpoint

    try:
        path, folder = (Path(name).resolve(), None) if Path(name).is_file() else _make(name, cache)
        count = open_checkpoint(path, None).config.count
        width = 2 * count("num_hidden_layers") * count("num_key_value_heads") * count("head_dim")
        return Decoder(path, folder, count("vocab_size"), width)
    except Exception as error:
        raise BenchmarkError(f"cannot prepare {name}: {explain(error)}") from error


def _make(name: str, cache: Path) -> tuple[Path, Path | None]:
    from benchmarks.generation.converting import convert, quantize

    model, _, mix = name.partition("-")
    home = cache / f"decoder-{model}"
    if model == "1b":
        folder = cached(home / "checkpoint", lambda to: _write_random(to, LLAMA_1B))
        # Only its speed matters, so it does without llama.cpp's quantizer.
        file = cached(home / mix, lambda to: convert(folder, to / _FILE, "smollm", mix.upper()))
        return file / _FILE, folder if mix == "bf16" else None
    folder = _download("config.json", "model.safetensors", *_TOKENIZER_FILES)
    whole = cached(home / "bf16", lambda to: convert(folder, to / _FILE, "smollm", "BF16"))
    small = cached(home / mix, lambda to: quantize(whole / _FILE, to / _FILE, mix.upper()))
    return small / _FILE, None


def _download(*files: str) -> Path:
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(SMOLLM2, file)) for file in files][0].parent  # noqa: RUF015


def _write_random(folder: Path, shape: dict) -> None:
    """With SmolLM2's tokenizer, which spells only some of its ids."""
    from ml_dtypes import bfloat16
    from safetensors.numpy import save_file

    source = _download(*_TOKENIZER_FILES)
    for file in _TOKENIZER_FILES:
        shutil.copyfile(source / file, folder / file)
    config = shape | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    width, inner, head = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
    queries, keys = head * shape["num_attention_heads"], head * shape["num_key_value_heads"]
    in_layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    sizes = {"embed_tokens": (shape["vocab_size"], width), "norm": (width,)}
    for layer in range(shape["num_hidden_layers"]):
        sizes |= {f"layers.{layer}.{name}": size for name, size in in_layer.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": (
            random.standard_normal(size, np.float32) * 0.02 + (len(size) == 1)
        ).astype(bfloat16)
        for name, size in sizes.items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
