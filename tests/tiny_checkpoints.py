"""Small random checkpoints. Transformers and sentence-transformers save them and are the oracle."""

import json
import string

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import AddedToken
from tokenizers.pre_tokenizers import ByteLevel

# On a busy machine PyTorch's threads spend far longer waiting for each other than working.
torch.set_num_threads(1)

FAMILIES = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
MAX_LENGTH = 48
WIDTH = 64

WORDS = [
    *("the", "cat", "dog", "sat", "on", "mat", "river", "bank", "runs", "fast", "blue", "green"),
    *("query", "passage", "what", "is", "under", "stand", "ing", "over", "light", "house"),
]
TEXTS = [
    "the cat sat on the mat",
    "",
    "a",
    "What is UNDERSTANDING? A lighthouse, over the river!",
    "  café naïve 猫 \U0001f408\tdog\n",
    "the <pad> dog [PAD] <pad> runs <mask> [SEP] </s> fast",
    " ".join(WORDS * 4),
]

_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_LABELS = {"reranker": ["score"], "classifier": ["red", "green", "blue"]}


def save_checkpoint(folder, family="bert", head="embedder", **config):
    """`head` is plain (a bare encoder), embedder (mean, normalized), reranker or classifier."""
    tokenizer = make_tokenizer(family)
    follows_pad = family not in ("bert", "distilbert", "modernbert")
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "hidden_dim" if family == "distilbert" else "intermediate_size": 96,
        "max_position_embeddings": MAX_LENGTH + 2 * follows_pad,
        "pad_token_id": tokenizer.pad_token_id,
        "type_vocab_size": 1 if follows_pad else 2,
    }
    if family == "modernbert":
        settings |= {"num_hidden_layers": 4, "local_attention": 10}
        settings |= dict.fromkeys(f"{name}_token_id" for name in ("bos", "eos", "cls", "sep"))
    model_class = transformers.AutoModel
    if head in _LABELS:
        settings["id2label"] = dict(enumerate(_LABELS[head]))
        model_class = transformers.AutoModelForSequenceClassification
    model = model_class.from_config(transformers.AutoConfig.for_model(family, **settings | config))
    _randomize(model)
    model.save_pretrained(folder)
    tokenizer.model_max_length = model.config.max_position_embeddings - 2 * follows_pad
    tokenizer.save_pretrained(folder)
    if head == "embedder":
        save_modules(folder, Pooling(model.config.hidden_size), Normalize())
    return folder


def save_modules(folder, *modules, **options):
    """Make a sentence-transformers model of the encoder in `folder`."""
    transformer = Transformer(str(folder))
    for parameter in transformer.parameters():  # they are mapped from the file to be replaced
        parameter.data = parameter.data.clone()
    model = SentenceTransformer(modules=[transformer, *modules], device="cpu", **options)
    model.save(str(folder), create_model_card=False)


def make_tokenizer(family):
    if family == "roberta":
        words = [prefix + word for word in WORDS for prefix in ("Ġ", "")]
        merges = dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word)))
        pieces = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "..", "ĠĠ", "<mask>"]
        return transformers.RobertaTokenizer(
            vocab=_numbered(["<s>", "<pad>", "</s>", "<unk>", *pieces]),
            merges=[*merges, (".", "."), ("Ġ", "Ġ")],
            mask_token=AddedToken("<mask>", lstrip=True, special=True),
        )
    if family in ("camembert", "xlm-roberta"):
        pieces = ["▁", *_CHARACTERS, "...", *WORDS, *("▁" + word for word in WORDS)]
        scored = [(piece, -3 - index / 100) for index, piece in enumerate(pieces)]
        special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
        return transformers.XLMRobertaTokenizer(vocab=[*special, *scored, ("<mask>", 0.0)])
    pieces = [*WORDS, *_CHARACTERS]
    pieces += ["##" + piece for piece in pieces]
    if family == "mpnet":
        special = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>"]
        return transformers.MPNetTokenizer(vocab=_numbered(special + pieces))
    kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
    return kind(vocab=_numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]))


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


@torch.no_grad()
def _randomize(model):
    """Make every parameter matter, and give each norm two outlier channels, as real ones have."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            parameter.normal_(generator=generator)
            if name == "bias":
                parameter *= 0.1
            elif isinstance(module, torch.nn.Linear):
                parameter *= 1.2 * module.in_features**-0.5
            elif isinstance(module, torch.nn.LayerNorm):
                parameter.mul_(0.1).add_(1)
                parameter[17] = 0.2
        if isinstance(module, torch.nn.LayerNorm):
            module.weight[3] = 2.5
            if module.bias is not None:
                module.bias[17] = -5


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def expected_vectors(model, texts, **options):
    return SentenceTransformer(str(model), device="cpu").float().encode(texts, **options)


@torch.no_grad()
def expected_logits(model, *texts):
    """`texts` is one list, or the two lists of a list of pairs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    inputs = (
        tokenizer(*([text] for text in row), truncation=True, return_tensors="pt")
        for row in zip(*texts, strict=True)
    )
    return torch.cat([network(**row).logits for row in inputs])


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    assert a.shape == b.shape
    return np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))


def assert_close(actual, expected):
    """For results in fp32, where a length or a small term is checked too."""
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)
