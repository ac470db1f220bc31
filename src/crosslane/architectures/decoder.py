"""The pre-norm decoder of Llama and its kin."""

import numpy as np

from crosslane.architectures.configs import (
    ACTIVATIONS,
    has_head,
    norm_epsilon,
    refuse_own_code,
    refuse_quantized,
    slides,
)
from crosslane.architectures.families import DECODERS
from crosslane.architectures.judges import is_judge
from crosslane.architectures.matrices import Padding, rows_of
from crosslane.architectures.quantizing import quantized
from crosslane.architectures.rope import read_rotation
from crosslane.checkpoints import Checkpoint
from crosslane.program import Builder, Floats, Format, Pooling, Program, Stored, Value

_MAX_CONTEXT = 2**24  # fp32 holds every position up to here


def generates(checkpoint: Checkpoint) -> bool:
    """Whether it loads as a text generator, and not as an embedder, a reranker or a classifier."""
    config = checkpoint.config
    return (
        config.get("model_type", "") in DECODERS
        and (has_head(config, "ForCausalLM") or not config.values.get("architectures"))
        and not checkpoint.modules.pooling
        and not is_judge(checkpoint)
    )


def build_decoder(checkpoint: Checkpoint, quantize: Format | None = None) -> Program:
    """A paged Program, which gives the logits that follow each token that a Step picks."""
    builder = Builder(context_length(checkpoint), paged=True)
    decoder = Decoder(checkpoint, builder)
    x = decoder.final_norm(builder.pick(decoder.layers()))
    builder.linear(x, decoder.output_matrix())
    return quantized(builder.build(), quantize, checkpoint.folder.name)


def weight_checksums(checkpoint: Checkpoint) -> bytes:
    """Of every tensor that `build_decoder` uses. It reads them all."""
    decoder = Decoder(checkpoint, Builder(context_length(checkpoint), paged=True))
    decoder.final_norm(decoder.layers())
    decoder.output_matrix()
    return decoder.weights.checksums()


def context_length(checkpoint: Checkpoint) -> int:
    config = checkpoint.config
    default = config.choice("model_type", DECODERS).context
    return min(config.count("max_position_embeddings", default), _MAX_CONTEXT)


class Decoder:
    def __init__(self, checkpoint: Checkpoint, builder: Builder) -> None:
        self._builder = builder
        self._config = config = checkpoint.config
        self._family = family = config.choice("model_type", DECODERS)
        refuse_own_code(config, "AutoModel", "AutoModelForCausalLM")
        refuse_quantized(config)
        config.expect("is_causal", True)
        config.expect("use_bidirectional_attention", False)
        config.expect("per_layer_config", {})

        self._width = config.count("hidden_size")
        self._inner_width = config.count("intermediate_size")
        self._heads = config.count("num_attention_heads")
        self._kv_heads = config.count("num_key_value_heads", self._heads)
        if self._heads % self._kv_heads:
            raise config.error(
                "num_attention_heads must be a multiple of num_key_value_heads; correct it"
            )
        self._head_width = config.count("head_dim", family.head_width or self._width // self._heads)
        self._activation = config.choice("hidden_act", ACTIVATIONS, "silu")
        self._epsilon = norm_epsilon(config, "rms_norm_eps", 1e-6)
        self._biased = {
            *family.biased,
            *(name for key, names in family.biased_by if config.get(key, False) for name in names),
        }
        if self._head_width > 1024:
            raise config.unsupported("head_dim", self._head_width, "at most 1024")
        rope = config.section(
            "rope_scaling" if config.get("rope_scaling", {}) else "rope_parameters"
        )
        theta = config.get("rope_theta", 10_000.0)
        self._rotation = read_rotation(config, rope, theta, self._head_width)
        self._padding = Padding(self._head_width, parts=2)

        self.weights = weights = checkpoint.read_weights()
        self._root = "" if "norm.weight" in weights else "model."
        self._tied = config.get("tie_word_embeddings", False)
        words = f"{self._root}embed_tokens.weight"
        if self._tied and words not in weights and "lm_head.weight" in weights:
            words = "lm_head.weight"  # either name of a tied pair may be the one that was saved
        self._words = weights.matrix(words, config.count("vocab_size"), self._width)

    def layers(self) -> Value:
        x = self._builder.lookup(self._words)
        for index in range(self._config.count("num_hidden_layers")):
            layer = f"{self._root}layers.{index}."
            x = self._attention(x, layer, self._behind(index))
            x = self._feed_forward(x, layer)
        return x

    def final_norm(self, x: Value) -> Value:
        return self._norm(x, f"{self._root}norm")

    def tokens(self) -> Value:
        return self.final_norm(self.layers())

    def classifier(self, x: Value, labels: int) -> Value:
        weight = self.weights.read("score.weight", labels, self._width)
        return self._builder.linear(self._builder.pool(x, Pooling.LAST), weight)

    def judge(self, x: Value, yes: int, no: int | None) -> Value:
        """How far the logit of one next token is above another's: its sigmoid is their softmax."""
        matrix = self.output_matrix()
        weight = rows_of(matrix, yes, 1).floats()
        if no is not None:
            weight = weight - rows_of(matrix, no, 1).floats()
        return self._builder.linear(self._builder.pool(x, Pooling.LAST), weight)

    def output_matrix(self) -> Stored:
        if self._tied:
            return self._words
        return self.weights.matrix("lm_head.weight", *self._words.shape)

    def _attention(self, x: Value, layer: str, behind: int | None) -> Value:
        builder, padding, width = self._builder, self._padding, self._head_width
        heads, kv_heads, own = self._heads, self._kv_heads, f"{layer}self_attn."
        parts = [
            self._affine(own, name, count * width, self._width)
            for name, count in (("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads))
        ]
        qkv = builder.linear(
            self._norm(x, f"{layer}input_layernorm"),
            Stored.stacked(*(padding.rows(matrix) for matrix, _ in parts)),
            padding.last_axis(np.concatenate([bias for _, bias in parts])),
        )

        # Zeros lower a head's mean square by this much, and the norm must not see that.
        filled, norms = width / padding.head_width, None
        if self._family.norms_heads:
            norms = np.stack([self.weights.read(f"{own}{it}_norm.weight", width) for it in "qk"])
            norms = padding.last_axis(norms * filled**0.5)
        frequencies, magnitude = self._rotation
        turns = padding.last_axis(frequencies)
        qkv = builder.rope(qkv, heads, kv_heads, turns, magnitude, norms, self._epsilon * filled)

        y = builder.attention(qkv, heads, width**-0.5, kv_heads=kv_heads, behind=behind, ahead=0)
        matrix, bias = self._affine(own, "o_proj", self._width, heads * width)
        return builder.linear(y, padding.columns(matrix), bias, residual=x)

    def _feed_forward(self, x: Value, layer: str) -> Value:
        linear, own = self._builder.linear, f"{layer}mlp."
        outer, inner = self._width, self._inner_width
        y = self._norm(x, f"{layer}post_attention_layernorm")
        gate = linear(y, *self._affine(own, "gate_proj", inner, outer), self._activation)
        y = linear(y, *self._affine(own, "up_proj", inner, outer), gate=gate)
        return linear(y, *self._affine(own, "down_proj", outer, inner), residual=x)

    def _behind(self, layer: int) -> int | None:
        """A window counts the token itself."""
        config, family = self._config, self._family
        if family.windows == "never" or config.values.get("sliding_window", ...) is None:
            return None  # null means none, while a window that is not mentioned has the default
        if family.windows == "always":
            has_window = slides(config, layer, True)
        else:
            is_late = layer >= config.get("max_window_layers", 28)
            has_window = slides(config, layer, is_late) and config.get("use_sliding_window", False)
        return config.count("sliding_window", 4096) - 1 if has_window else None

    def _norm(self, x: Value, name: str) -> Value:
        weight = self.weights.read(f"{name}.weight", x.width)
        return self._builder.rms_norm(x, weight, self._epsilon)

    def _affine(self, owner: str, name: str, rows: int, width: int) -> tuple[Stored, Floats]:
        matrix = self.weights.matrix(f"{owner}{name}.weight", rows, width)
        if name in self._biased:
            return matrix, self.weights.read(f"{owner}{name}.bias", rows)
        return matrix, np.zeros(rows, np.float32)
