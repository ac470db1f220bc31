"""What each architecture's keys and tensors are called in Transformers."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, PoolingType

from crosslane.checkpoints.gguf.file import File
from crosslane.checkpoints.gguf.header import Tensor
from crosslane.checkpoints.modules import Modules
from crosslane.checkpoints.settings import Settings
from crosslane.program import Pooling

MAX_CONTEXT = 2**24

_DECODER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_DECODER_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_QKV, _MLP = ("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up", "ffn_down")
_MAY_HAVE_BIAS = {
    "llama": (*_QKV, "attn_output", *_MLP),
    "qwen2": _QKV,
    "qwen3": (*_QKV, "attn_output"),
}

_BERT_TABLES = {
    "token_embd": "bert.embeddings.word_embeddings",
    "position_embd": "bert.embeddings.position_embeddings",
    "token_types": "bert.embeddings.token_type_embeddings",
}
_BERT = {"token_embd_norm": "bert.embeddings.LayerNorm"}
_BERT_HEAD = {"cls": "bert.pooler.dense", "cls.output": "classifier"}
_BERT_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}

_POOLINGS: dict[int, tuple[Pooling, ...]] = {
    PoolingType.NONE: (),
    PoolingType.MEAN: (Pooling.MEAN,),
    PoolingType.CLS: (Pooling.FIRST,),
    PoolingType.LAST: (Pooling.LAST,),
    PoolingType.RANK: (),
}


@dataclass(frozen=True)
class Layout:
    config: Settings
    modules: Modules
    names: dict[str, str]  # the file's name for each of Transformers'
    # The tensors whose heads have each rotated pair side by side, and the width of such a head.
    interleaved: dict[str, int] = field(default_factory=dict)


def read_layout(file: File) -> Layout:
    architecture = file.require("general.architecture", str)
    if (kind := file.get("general.type", "model")) != "model":
        raise file.unsupported(f"a file of type {reprlib.repr(kind)}", "a whole model")
    if architecture not in ("bert", *_MAY_HAVE_BIAS):
        raise file.unsupported(
            f"the architecture {reprlib.repr(architecture)}",
            "a llama (Llama and Mistral), qwen2, qwen3 or bert model",
        )
    keys = _Keys(file, architecture)
    layout = _bert(file, keys) if architecture == "bert" else _decoder(file, keys)
    # To leave a tensor out would be to run another model.
    if extra := file.tensors.keys() - layout.names.values() - {"rope_freqs.weight"}:
        raise file.unsupported(
            f"the tensor {min(extra)[:100]!r} in a model of {keys.layers} layers",
            f"a plain {architecture} model",
        )
    return layout


class _Keys:
    """An architecture's own keys, and the settings that every architecture has."""

    def __init__(self, file: File, architecture: str) -> None:
        self._file, self.architecture = file, architecture
        self.expect("expert_count", 0)
        self.expect("attention.causal", architecture != "bert")
        self.expect("attention.scale", 0.0)
        self.layers = self.count("block_count")
        file.tensor(f"blk.{self.layers - 1}.attn_q.weight")
        if self.layers > len(file.tensors):
            raise file.damaged(f"it has too few tensors for {self.layers} layers")
        if (context := self.count("context_length")) > MAX_CONTEXT:
            raise file.unsupported(f"a context of {context:,} tokens", f"{MAX_CONTEXT:,} at most")
        self.width, self.heads = self.count("embedding_length"), self.count("attention.head_count")
        self.head_width = self.count("attention.key_length", max(self.width // self.heads, 1))
        self.expect("attention.value_length", self.head_width)
        inner = self.count("feed_forward_length")
        # These bound the sizes by the file's own, before anything is allocated by them.
        vocabulary = file.tensor("token_embd.weight").rows
        check_shape(file, "token_embd.weight", vocabulary, self.width)
        check_shape(file, "blk.0.attn_q.weight", self.heads * self.head_width, self.width)
        check_shape(file, "blk.0.ffn_up.weight", inner, self.width)
        self.config: dict[str, Any] = {
            "model_type": architecture,
            "vocab_size": vocabulary,
            "hidden_size": self.width,
            "intermediate_size": inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": context,
        }
        self.pooling = file.get(self.name("pooling_type"), 0)
        if self.pooling not in _POOLINGS:
            raise file.unsupported(f"pooling_type {self.pooling}", "mean, cls, last or rank")

    def name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def count(self, key: str, default: int | None = None) -> int:
        return self._file.positive(self.name(key), int, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._file.positive(self.name(key), float, default)

    def has(self, key: str) -> bool:
        return self.name(key) in self._file.values

    def expect(self, key: str, only: object) -> None:
        if (value := self._file.values.get(self.name(key), only)) != only:
            raise self._file.unsupported(
                f"{self.name(key)} {reprlib.repr(value)}", f"a model in which it is {only}"
            )

    def modules(self) -> Modules:
        """A file does not say whether to normalize, and llama.cpp does unless told not to."""
        pooling = _POOLINGS[self.pooling]
        return Modules(Settings.read(None), {}, pooling=pooling, normalize=bool(pooling))

    def labels(self, tensor: Tensor) -> dict[str, Any]:
        key, count = self.name("classifier.output_labels"), tensor.rows
        if key not in self._file.values:
            return {"num_labels": count}
        return {"id2label": {str(at): name for at, name in enumerate(self._file.strings(key))}}


def check_shape(file: File, name: str, *shape: int) -> Tensor:
    """llama.cpp's quantizer writes a matrix of one row as a vector."""
    tensor = file.tensor(name)
    if tensor.shape != shape and (1, *tensor.shape) != shape:
        raise file.damaged(
            f"{name} has shape {list(tensor.shape)}, but the file's keys imply {list(shape)}"
        )
    return tensor


def _named(names: dict[str, str], *parts: str, layer: tuple[str, str] = ("", "")) -> dict[str, str]:
    theirs, ours = layer
    return {
        f"{ours}{module}.{part}": f"{theirs}{stored}.{part}"
        for stored, module in names.items()
        for part in parts
    }


def _layers(keys: _Keys, prefix: str) -> Iterator[tuple[str, str]]:
    return ((f"blk.{index}.", f"{prefix}.{index}.") for index in range(keys.layers))


def _bert(file: File, keys: _Keys) -> Layout:
    if (tokenizer := file.require("tokenizer.ggml.model", str)) != "bert":
        raise file.unsupported(
            f"a bert model with the tokenizer {reprlib.repr(tokenizer)}", "its safetensors weights"
        )
    names = _named(_BERT_TABLES, "weight") | _named(_BERT, "weight", "bias")
    for layer in _layers(keys, "bert.encoder.layer"):
        names |= _named(_BERT_LAYER, "weight", "bias", layer=layer)
    config = keys.config | {
        "architectures": ["BertModel"],
        "type_vocab_size": file.tensor("token_types.weight").rows,
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }
    modules = keys.modules()
    if heads := {"cls.weight", "cls.output.weight"} & file.tensors.keys():
        if len(heads) == 1:
            raise file.unsupported(
                "a classifier whose pooler was left out by the converter", "its safetensors weights"
            )
        names |= _named(_BERT_HEAD, "weight", "bias")
        config["architectures"] = ["BertForSequenceClassification"]
        config |= keys.labels(file.tensor("cls.output.weight"))
        modules.pooling, modules.normalize = (), False
    elif keys.pooling == PoolingType.RANK:
        raise file.damaged("the tensor cls.output.weight is missing")
    return Layout(Settings(file.path, config), modules, names)


def _decoder(file: File, keys: _Keys) -> Layout:
    family = keys.architecture
    if keys.pooling == PoolingType.RANK:
        raise file.unsupported(f"a {family} reranker", "its safetensors weights")
    in_layer = _DECODER_LAYER | (_HEAD_NORMS if family == "qwen3" else {})
    biased = {stored: in_layer[stored] for stored in _MAY_HAVE_BIAS[family]}
    names = _named(_DECODER, "weight")
    interleaved: dict[str, int] = {}
    for layer in _layers(keys, "model.layers"):
        names |= _named(in_layer, "weight", layer=layer) | _named(biased, "bias", layer=layer)
        if family == "llama":
            turned = _named({"attn_q": "q", "attn_k": "k"}, "weight", "bias", layer=layer)
            interleaved |= dict.fromkeys(turned.values(), keys.head_width)
    if keys.head_width % 2:
        raise file.damaged(f"a head is {keys.head_width} wide, which is odd")
    keys.expect("rope.dimension_count", keys.head_width)

    biases = [name for name in file.tensors if name.endswith(".bias")]
    modules = keys.modules()
    config = keys.config | {
        "architectures": [family.capitalize() + ("Model" if modules.pooling else "ForCausalLM")],
        "num_key_value_heads": keys.count("attention.head_count_kv", keys.heads),
        "head_dim": keys.head_width,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": any(".attn_" in name for name in biases),
        "mlp_bias": any(".ffn_" in name for name in biases),
        "rope_theta": keys.number("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(file, keys),
        "rope_divisors": _rope_divisors(file, keys),
    }
    return Layout(Settings(file.path, config), modules, names, interleaved)


def _rope_scaling(file: File, keys: _Keys) -> dict[str, Any] | None:
    kind = file.get(keys.name("rope.scaling.type"), "linear")
    if kind not in ("none", "linear", "yarn"):
        raise file.unsupported(f"the RoPE scaling {reprlib.repr(kind)}", "none, linear or yarn")
    keys.expect("rope.scaling.attn_factor", 1.0)
    keys.expect("rope.scaling.yarn_log_multiplier", 0.0)
    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    key = "rope.scaling.factor" if keys.has("rope.scaling.factor") else "rope.scale_linear"
    if kind == "none" or not file.get(keys.name(key), 0.0):
        return None
    scaling = {"rope_type": kind, "factor": keys.number(key)}
    if kind == "yarn":
        trained = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
        scaling["original_max_position_embeddings"] = trained
        scaling["truncate"] = file.get(keys.name("rope.scaling.yarn_truncate"), True)
        for ours, theirs in (
            ("attention_factor", "rope.scaling.yarn_attn_factor"),
            ("beta_fast", "rope.scaling.yarn_beta_fast"),
            ("beta_slow", "rope.scaling.yarn_beta_slow"),
        ):
            if keys.has(theirs):
                scaling[ours] = keys.number(theirs)
    return scaling


def _rope_divisors(file: File, keys: _Keys) -> list[float] | None:
    """Llama 3's scaling, which the converter has already worked out for each frequency."""
    if "rope_freqs.weight" not in file.tensors:
        return None
    tensor = check_shape(file, "rope_freqs.weight", keys.head_width // 2)
    if tensor.type == GGMLQuantizationType.F32:
        divisors = file.rows(tensor, 0, 1).view(np.float32)[0]
        if np.isfinite(divisors).all() and (divisors > 0).all():
            return [float(divisor) for divisor in divisors]
    raise file.damaged("rope_freqs.weight must hold positive numbers in F32")
