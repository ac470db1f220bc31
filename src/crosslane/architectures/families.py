"""The families of BERT and of Llama. Those of each kind share one definition."""

from dataclasses import dataclass, replace
from typing import Literal

from crosslane.program import Activation


@dataclass(frozen=True)
class Family:
    """The defaults are BERT's."""

    # Keys of config.json
    width: str = "hidden_size"
    inner_width: str = "intermediate_size"
    heads: str = "num_attention_heads"
    layers: str = "num_hidden_layers"
    activation: str = "hidden_act"

    # Tensors of the body. A checkpoint with a head puts `prefix` before each.
    prefix: str = "bert."
    token_types: str | None = "embeddings.token_type_embeddings"
    distance_buckets: str | None = None
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"

    # The classification head: two layers on the first token
    head_hidden: str = "bert.pooler.dense"
    head_activation: Activation = Activation.TANH
    head_out: str = "classifier"

    positions_follow_pad: bool = False  # they count from the pad token's id + 1, not from 0


_ROBERTA = Family(
    prefix="roberta.",
    head_hidden="classifier.dense",
    head_out="classifier.out_proj",
    positions_follow_pad=True,
)

# By config.json's model_type
FAMILIES = {
    "bert": Family(),
    "camembert": _ROBERTA,
    "distilbert": Family(
        width="dim",
        inner_width="hidden_dim",
        heads="n_heads",
        layers="n_layers",
        activation="activation",
        prefix="distilbert.",
        token_types=None,
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
        head_hidden="pre_classifier",
        head_activation=Activation.RELU,
    ),
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet.",
        token_types=None,
        distance_buckets="encoder.relative_attention_bias",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


@dataclass(frozen=True)
class DecoderFamily:
    context: int  # if config.json gives none
    head_width: int | None = None  # likewise. None is an equal share of the model's width.
    biased: tuple[str, ...] = ()  # the projections that always have a bias
    biased_by: tuple[tuple[str, tuple[str, ...]], ...] = ()  # and those that a setting gives one
    norms_heads: bool = False  # each query and key goes through an RMS norm
    # Which layers have a sliding window. "late" is from max_window_layers on, if it is switched on.
    windows: Literal["never", "always", "late"] = "never"


_QKV = ("q_proj", "k_proj", "v_proj")
_ATTENTION_BIAS = "attention_bias", (*_QKV, "o_proj")
_MLP_BIAS = "mlp_bias", ("gate_proj", "up_proj", "down_proj")

DECODERS = {
    "llama": DecoderFamily(2048, biased_by=(_ATTENTION_BIAS, _MLP_BIAS)),
    "mistral": DecoderFamily(131_072, windows="always"),
    "qwen2": DecoderFamily(32_768, biased=_QKV, windows="late"),
    "qwen3": DecoderFamily(
        32_768, head_width=128, biased_by=(_ATTENTION_BIAS,), norms_heads=True, windows="late"
    ),
}

# The models that take images, each with the processor that it has if its checkpoint names none.
IMAGE_PROCESSORS = {
    "dinov2": "Bit",
    "dinov2_with_registers": "Bit",
    "resnet": "ConvNext",
    "vit": "ViT",
}
