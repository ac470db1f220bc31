"""The families of encoder. They share one definition, and differ mostly in names."""

from dataclasses import dataclass, replace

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
