"""Small random decoders, in Transformers' layout. Only the oracles here import PyTorch."""

import json
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
CONTEXT = 256
WIDTH = 64

START, END, TURN, END_OF_TURN = "<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIR_TEMPLATE = (
    "<|im_start|>user\n{% for message in messages %}"
    "<{{ message.role }}>: {{ message.content }}{{ '<|im_end|>' if loop.last else '\\n' }}"
    "{% endfor %}<|im_start|>assistant{% if add_generation_prompt %} is{% endif %}"
)

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CORPUS = [
    "the cat sat on the mat, and the dog runs fast over the river bank.\n\n",
    'what is under the blue lighthouse?\n{"name": "green", "count": 12, "ok": true}',
    *("yes", "no", "user", "assistant", "system", " café", "猫"),
]


def save_decoder(folder, family="llama", *, dtype="float32", seed=0, **config) -> Path:
    """`config` goes into config.json. Llama and Mistral start a plain prompt with <s>."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    starts = family in ("llama", "mistral")
    tokenizer = make_tokenizer(f"{START} $A" if starts else None)
    config = {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": tokenizer.token_to_id(START),
        "eos_token_id": tokenizer.token_to_id(END),
        "pad_token_id": tokenizer.token_to_id(END),
    } | config
    type_ = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    tensors = {name: x.astype(type_) for name, x in _tensors(config, seed).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    files = {
        "config.json": config,
        "generation_config.json": {
            "eos_token_id": [tokenizer.token_to_id(token) for token in (END_OF_TURN, END)]
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": START if starts else None,
            "eos_token": END_OF_TURN,
            "pad_token": END,
        },
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values, indent=1))
    return folder


def save_embedder(folder, family="qwen3", template=f"$A {END}", pooling="lasttoken", **config):
    """Laid out as Qwen3-Embedding is: a bare body, an end token, and the last token's row."""
    folder = save_decoder(folder, family, **config)
    body = {k.removeprefix("model."): x for k, x in tensors_of(folder).items() if "model." in k}
    save_file(body, folder / "model.safetensors", {"format": "pt"})
    make_tokenizer(template).save(str(folder / "tokenizer.json"))
    settings = {"word_embedding_dimension": WIDTH, "pooling_mode": pooling}
    _save_modules(folder, {"models.Pooling": settings, "models.Normalize": {}})
    prompts = {"query": "Instruct: find the cat\nQuery:", "document": ""}
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    return folder


def save_reranker(folder, template=PAIR_TEMPLATE, **config):
    """Laid out as Qwen3-Reranker is for sentence-transformers."""
    folder = save_decoder(folder, "qwen3", **config)
    (folder / "chat_template.jinja").write_text(template)
    yes, no = map(make_tokenizer().token_to_id, ("yes", "no"))
    kind = "cross_encoder.modules.logit_score.LogitScore"
    _save_modules(folder, {kind: {"true_token_id": yes, "false_token_id": no}})
    forward = {"method": "forward", "method_output_name": "logits"}
    files = {
        "sentence_bert_config.json": {
            "transformer_task": "text-generation",
            "modality_config": {"text": forward, "message": forward | {"format": "flat"}},
            "module_output_name": "causal_logits",
        },
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "prompts": {"query": "find the cat"},
            "default_prompt_name": "query",
        },
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def tensors_of(folder):
    return {name: x.copy() for name, x in load_file(folder / "model.safetensors").items()}


def _save_modules(folder, modules):
    listing = [("models.Transformer", "")]
    for index, (kind, settings) in enumerate(modules.items(), 1):
        listing.append((kind, path := f"{index}_{kind.rpartition('.')[2]}"))
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(settings))
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{kind}"}
        for index, (kind, path) in enumerate(listing)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))


def make_tokenizer(template=None):
    """Byte-level BPE, with its special tokens last. `template` is as in "<s> $A"."""
    tokenizer = Tokenizer.from_str(_trained())
    if template:
        special = [(token, tokenizer.token_to_id(token)) for token in (START, END)]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template,
            pair=f"{template} {template.replace('$A', '$B')}",
            special_tokens=special,
        )
    return tokenizer


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_special_tokens([START, END, TURN, END_OF_TURN])
    return tokenizer.to_str()


def _tensors(config, seed):
    """Every parameter matters, and two channels are outliers, as in real models."""
    random, tensors = np.random.default_rng(seed), {}
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config["head_dim"] or width // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]

    def linear(name, rows, columns, bias=False):
        tensors[f"{name}.weight"] = random.normal(0, 1.2 * columns**-0.5, (rows, columns))
        if bias:
            tensors[f"{name}.bias"] = random.normal(0, 0.1, rows)

    def norm(name, size):
        tensors[f"{name}.weight"] = weight = random.normal(1, 0.1, size)
        weight[3], weight[17 % size] = 2.5, 0.2

    linear("model.embed_tokens", config["vocab_size"], width)
    tensors["model.embed_tokens.weight"][:, 17] -= 0.7
    bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", width)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{name}_proj", rows, width, bias or family == "qwen2")
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head)
            norm(f"{layer}.self_attn.k_norm", head)
        linear(f"{layer}.self_attn.o_proj", width, queries, bias)
        norm(f"{layer}.post_attention_layernorm", width)
        linear(f"{layer}.mlp.gate_proj", inner, width, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, width, mlp_bias)
        linear(f"{layer}.mlp.down_proj", width, inner, mlp_bias)
    norm("model.norm", width)
    if config["architectures"][0].endswith("ForSequenceClassification"):
        linear("score", len(config["id2label"]), width)
    elif not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width)
    return tensors


def expected_logits(folder, ids):
    """Transformers' logits after each of the ids, in fp32: [tokens, vocabulary]."""
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()
