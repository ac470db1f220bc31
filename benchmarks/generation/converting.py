"""Writes a Transformers checkpoint as GGUF, and has llama.cpp quantize it. The tests use it too.

llama.cpp's own converter is not in any package. The tensors' names come from the `gguf` package,
and not from crosslane's table of them, so that the one checks the other.
"""

import ctypes
import json
import logging
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (gives NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

from benchmarks import BenchmarkError

_ARCHITECTURES = {"mistral": "llama"}
_BERT_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_TYPES = {str: "string", bool: "bool", int: "uint32", float: "float32", list: "array"}


def convert(folder: Path, path: Path, pre: str, kind: str = "F16") -> Path:
    """`pre` names the pre-tokenizer. `kind` is the matrices' type."""
    keys, tensors = read_checkpoint(folder, pre, kind)
    return write(path, keys, tensors)


def quantize(source: Path, path: Path, kind: str) -> Path:
    """`kind` is one of llama.cpp's mixes, such as Q4_K_M."""
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise BenchmarkError(f"llama.cpp cannot quantize {source} to {kind}")
    return path


def write(path: Path, keys: dict[str, Any], tensors: dict[str, tuple[NDArray[Any], str]]) -> Path:
    """Each tensor comes as its values or blocks, with its type's name."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            getattr(writer, f"add_{_TYPES[type(value)]}")(key, value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_checkpoint(
    folder: Path, pre: str, kind: str
) -> tuple[dict[str, Any], dict[str, tuple[NDArray[Any], str]]]:
    config = _json(folder / "config.json")
    family = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    heads = config["num_attention_heads"]
    head = config.get("head_dim") or config["hidden_size"] // heads
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
    }
    tensors = _tensors(folder, family, config["num_hidden_layers"], head, kind)
    if family == "bert":
        own["attention.layer_norm_epsilon"] = config["layer_norm_eps"]
        own["attention.causal"] = False
        if "cls.output.weight" not in tensors:
            tensors = {name: each for name, each in tensors.items() if not name.startswith("cls.")}
    else:
        rope = config.get("rope_scaling") or {}
        own |= {
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": head,
            "attention.value_length": head,
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.dimension_count": head,
            "rope.freq_base": float(config.get("rope_theta", 10000)),
        }
        if rope.get("rope_type") == "llama3":
            tensors["rope_freqs.weight"] = _divisors(rope, own["rope.freq_base"], head), "F32"
        elif rope:
            own["rope.scaling.type"] = rope["rope_type"]
            own["rope.scaling.factor"] = float(rope["factor"])
            trained = rope.get("original_max_position_embeddings")
            own["rope.scaling.original_context_length"] = trained
    keys = {"general.architecture": family} | {f"{family}.{key}": own[key] for key in own}
    return keys | _tokenizer(folder, pre, config["vocab_size"]), tensors


def _tensors(
    folder: Path, family: str, layers: int, head: int, kind: str
) -> dict[str, tuple[NDArray[Any], str]]:
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers), {}
    with safe_open(folder / "model.safetensors", "numpy") as file:
        for stored in file.keys():  # noqa: SIM118 (not a dict)
            module, _, part = stored.removeprefix("bert.").rpartition(".")
            if part == "position_ids":
                continue
            name = _BERT_HEAD.get(module) or names[module]
            data = np.asarray(file.get_tensor(stored), np.float32)
            if family == "llama" and name.endswith(("attn_q", "attn_k")):
                halves = data.reshape(-1, 2, head // 2, *data.shape[1:])
                data = halves.swapaxes(1, 2).reshape(data.shape)
            small = data.ndim == 1 or name in ("position_embd", "token_types")
            type_ = gguf.GGMLQuantizationType["F32" if small else kind]
            tensors[f"{name}.{part}"] = gguf.quantize(data, type_), type_.name
    return tensors


def _divisors(rope: dict[str, Any], base: float, head: int) -> NDArray[np.float32]:
    turns = rope["original_max_position_embeddings"] / (2 * np.pi * base ** np.r_[0 : 1 : 2 / head])
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _tokenizer(folder: Path, pre: str, rows: int) -> dict[str, Any]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    model, settings = (
        json.loads(tokenizer.to_str())["model"],
        _json(folder / "tokenizer_config.json"),
    )
    added, words = tokenizer.get_added_tokens_decoder(), model["type"] == "WordPiece"
    tokens, types = [], []
    for id_ in range(rows):
        token, type_ = tokenizer.id_to_token(id_), gguf.TokenType.NORMAL
        if token is None:
            token, type_ = f"[PAD{id_}]", gguf.TokenType.UNUSED
        elif id_ in added:
            type_ = gguf.TokenType.CONTROL if added[id_].special else gguf.TokenType.USER_DEFINED
        elif words:
            token = token[2:] if token.startswith("##") else "\u2581" + token
        tokens.append(token)
        types.append(int(type_))
    own = {"model": "bert" if words else "gpt2", "pre": pre, "tokens": tokens, "token_type": types}
    if words:
        roles = {"bos": "[CLS]", "seperator": "[SEP]", "unknown": "[UNK]", "padding": "[PAD]"}
        own["token_type_count"] = 2
    else:
        roles = {role: settings.get(f"{role}_token") for role in ("bos", "eos")}
        own["merges"] = [" ".join(pair) for pair in model["merges"]]
        own["add_bos_token"] = bool(tokenizer.encode("").ids)
    own |= {f"{role}_token_id": tokenizer.token_to_id(roles[role]) for role in roles if roles[role]}
    chat = folder / "chat_template.jinja"
    template = chat.read_text() if chat.exists() else settings.get("chat_template")
    return {f"tokenizer.ggml.{key}": own[key] for key in own} | {
        "tokenizer.chat_template": template
    }


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())
