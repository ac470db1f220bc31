"""What binds a batch to its generator. It must not change with the device, or with a release."""

import json
from hashlib import sha256

from crosslane.architectures.decoder import weight_checksums
from crosslane.checkpoints import Checkpoint
from crosslane.checkpoints.dialect import Dialect

_SAMPLE = " The Café's  1234 lighthouses,\n\nunderstood? ﬁ 猫"
# Those that change the logits without changing a weight.
_SETTINGS = (
    *("model_type", "hidden_act", "rms_norm_eps", "num_attention_heads", "num_key_value_heads"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "rope_divisors"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
)


def digest_of(checkpoint: Checkpoint, dialect: Dialect, quantize: str | None) -> str:
    """It reads the weights once more. The tokenizer's own JSON would change with its library."""
    tokenizer = dialect.tokenizer
    rest = [
        quantize,
        [checkpoint.config.values.get(key) for key in _SETTINGS],
        tokenizer.get_vocab(),
        json.loads(tokenizer.to_str())["model"].get("merges"),
        tokenizer.encode(_SAMPLE).ids,
        dialect.chat_template,
        dialect.special_tokens,
        sorted(dialect.stop_ids),
    ]
    described = json.dumps(rest, sort_keys=True).encode()
    return sha256(weight_checksums(checkpoint) + described).hexdigest()[:32]
