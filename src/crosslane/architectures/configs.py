"""What config.json says in the same words for every kind of model."""

from crosslane.checkpoints import Settings
from crosslane.program import Activation

ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}

_SLIDES = {"full_attention": False, "sliding_attention": True}


def has_head(config: Settings, ending: str) -> bool:
    return any(str(name).endswith(ending) for name in config.get("architectures", list[object]()))


def refuse_own_code(config: Settings, *classes: str) -> None:
    if any(name in config.section("auto_map").values for name in classes):
        raise config.error(
            "auto_map says that the model is defined by its own code, which is never run; "
            f"use a plain model of type {config.require('model_type', str)}"
        )


def refuse_quantized(config: Settings) -> None:
    if method := config.section("quantization_config").values:
        raise config.error(
            f"quantization_config says that the weights are quantized by "
            f"{method.get('quant_method', 'another library')}, which is not supported; "
            "use a GGUF file, or load the original model with quantize"
        )


def slides(config: Settings, layer: int, default: bool) -> bool:
    """Whether a layer's attention has a window. `default` applies if layer_types is absent."""
    kinds = config.get("layer_types", list[object]())
    if not kinds:
        return default
    if len(kinds) != config.count("num_hidden_layers"):
        raise config.error("layer_types must have an entry for each layer; correct it")
    return Settings(config.path, {"layer_types": kinds[layer]}).choice("layer_types", _SLIDES)


def norm_epsilon(config: Settings, key: str, default: float) -> float:
    value = config.get(key, default)
    if not 0 <= value < 1:
        raise config.error(f"{key} is {value}; set it to a small number, such as {default}")
    return value


def read_labels(config: Settings, may_repeat: bool = False) -> tuple[str, ...]:
    """ImageNet has two kinds of crane. A name that `may_repeat` gets its id when it does."""
    names = config.section("id2label")
    if not names.values:
        return tuple(f"LABEL_{index}" for index in range(config.count("num_labels", 2)))
    labels = tuple(str(names.values.get(str(index), "")) for index in range(len(names.values)))
    if may_repeat and "" not in labels:
        firsts = {label: at for at, label in reversed(list(enumerate(labels)))}
        labels = tuple(
            label if firsts[label] == at else f"{label} ({at})" for at, label in enumerate(labels)
        )
    if "" in labels or len(set(labels)) < len(labels):
        raise config.error("id2label must give each id from 0 up a name of its own; correct it")
    return labels
