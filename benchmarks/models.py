"""The checkpoints: "small" and "base" as sentence-transformers folders, and the rerankers."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from benchmarks import BenchmarkError, explain
from benchmarks.workloads import MAX_LENGTH

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SHAPES = {"small": (384, 6, 12), "base": (768, 12, 12)}  # width, layers, heads
RERANKER_SHAPES = SHAPES | {"large": (1024, 24, 16)}
_TOY_SHAPE = (32, 1, 2)
_POSITIONS = 512
_OUTLIER_GAIN = 8

_Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    origin: str  # for the report
    exports: Path  # where files derived from it are kept

    @property
    def is_real(self) -> bool:
        return self.origin.startswith("real")

    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_LENGTH)
        return tokenizer


def find_checkpoints(
    names: list[str], cache: Path, minilm: Path | None, tokenizer: Path | None
) -> dict[str, Checkpoint]:
    """Given either folder, this makes no use of the network."""
    minilm = minilm or _find(MINILM, tokenizer is None, "--minilm or --tokenizer")
    source = tokenizer or minilm
    if source is None or not (source / "tokenizer.json").is_file():
        raise BenchmarkError(f"{source} has no tokenizer.json; copy the one of {MINILM} there")
    vocabulary = source / "tokenizer.json"

    checkpoints = {}
    for name in names:
        if name == "small" and minilm is not None:
            home = cache / f"minilm-{_digest(str(minilm.resolve()).encode())}"
            checkpoints[name] = Checkpoint(minilm, f"real {MINILM}", home)
        else:
            checkpoints[name] = _random(name, SHAPES[name], vocabulary, cache, _write_embedder)
    return checkpoints


def random_reranker(name: str, cache: Path, like: Checkpoint) -> Checkpoint:
    """A cross-encoder with one label, and the vocabulary of `like`."""
    vocabulary = like.folder / "tokenizer.json"
    return _random(f"{name}-reranker", RERANKER_SHAPES[name], vocabulary, cache, _write_reranker)


def toy(cache: Path, like: Checkpoint) -> Checkpoint:
    """An embedder so small that NumPy keeps up with a GPU's load, for a dry run."""
    return _random("toy", _TOY_SHAPE, like.folder / "tokenizer.json", cache, _write_embedder)


def find_cross_encoder(download: bool) -> Path:
    if (folder := _find(CROSS_ENCODER, download, "--cross-encoder")) is None:
        raise BenchmarkError(f"{CROSS_ENCODER} is not in the cache; pass --cross-encoder")
    return folder


def cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Have `fill` write the folder unless it exists. Of many processes, only one does."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = Path(f"{folder}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            fill(draft)
            draft.rename(folder)
    return folder


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _find(name: str, download: bool, way_out: str) -> Path | None:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        return Path(weights).parent
    if not download:
        return None
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        raise BenchmarkError(
            f"cannot download {name} ({explain(error)}); pass {way_out}"
        ) from error


def _random(
    name: str, shape: _Shape, vocabulary: Path, cache: Path, write: Callable[..., None]
) -> Checkpoint:
    home = cache / f"{name}-{_digest(vocabulary.read_bytes())}"
    folder = cached(home / "checkpoint", partial(write, shape, vocabulary))
    return Checkpoint(folder, f"random weights, {shape[0]} wide, {shape[1]} layers", home)


def _write_embedder(shape: _Shape, vocabulary: Path, folder: Path) -> None:
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "sentence_bert_config.json": {"max_seq_length": MAX_LENGTH, "do_lower_case": False},
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": shape[0],
            "pooling_mode_mean_tokens": True,
        },
    }
    for path in modules:
        (folder / path).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    words = _describe_bert(shape, vocabulary, folder, architectures=["BertModel"])
    weights = _random_weights(*shape[:2], words)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _write_reranker(shape: _Shape, vocabulary: Path, folder: Path) -> None:
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    words = _describe_bert(shape, vocabulary, folder, **head)
    weights = {f"bert.{name}": array for name, array in _random_weights(*shape[:2], words).items()}
    row = np.random.default_rng(1).standard_normal((1, shape[0]), np.float32)
    weights |= {"classifier.weight": 0.1 * row, "classifier.bias": np.zeros(1, np.float32)}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _describe_bert(shape: _Shape, vocabulary: Path, folder: Path, **head: object) -> int:
    """Write the config and the tokenizer. Return the size of the vocabulary."""
    width, layers, heads = shape
    words = Tokenizer.from_file(str(vocabulary)).get_vocab_size()
    files = {
        "config.json": {
            **head,
            "model_type": "bert",
            "vocab_size": words,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "max_position_embeddings": _POSITIONS,
            "type_vocab_size": 2,
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-12,
            "pad_token_id": 0,
        },
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "do_lower_case": True},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    shutil.copyfile(vocabulary, folder / "tokenizer.json")
    return words


def _random_weights(width: int, layers: int, words: int) -> dict[str, NDArray[np.float32]]:
    generator = np.random.default_rng(0)
    weights = {}
    # One norm of each layer amplifies a few channels. The next shrinks them again, or they would
    # grow with depth until every text had the same vector.
    outliers = np.ones(width, np.float32)
    outliers[generator.choice(width, width // 192, replace=False)] = _OUTLIER_GAIN

    def noise(*shape: int) -> NDArray[np.float32]:
        return generator.standard_normal(shape, np.float32) * 0.02

    def linear(name: str, outputs: int, inputs: int) -> None:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = noise(outputs, inputs), noise(outputs)

    def norm(name: str, gain: NDArray[np.float32] | float) -> None:
        weights[f"{name}.LayerNorm.weight"] = (1 + noise(width)) * gain
        weights[f"{name}.LayerNorm.bias"] = noise(width)

    for table, rows in (("word", words), ("position", _POSITIONS), ("token_type", 2)):
        weights[f"embeddings.{table}_embeddings.weight"] = noise(rows, width)
    weights["embeddings.word_embeddings.weight"] *= 4
    norm("embeddings", 1.0)
    for layer in (f"encoder.layer.{index}" for index in range(layers)):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            linear(f"{layer}.attention.{part}", width, width)
        norm(f"{layer}.attention.output", outliers)
        linear(f"{layer}.intermediate.dense", 4 * width, width)
        linear(f"{layer}.output.dense", width, 4 * width)
        norm(f"{layer}.output", 1 / outliers)
    linear("pooler.dense", width, width)
    return weights
