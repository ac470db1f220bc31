"""Tokenizers for checkpoints from before tokenizer.json, which hold only a vocabulary."""

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from crosslane.checkpoints.folder import Folder
from crosslane.checkpoints.settings import Settings, read_text
from crosslane.errors import CheckpointError

_ROLES = ("cls", "sep", "unk", "pad", "mask")
_BERT_TOKENS = ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")
_SPECIAL_TOKENS = {
    "bert": _BERT_TOKENS,
    "distilbert": _BERT_TOKENS,
    "electra": _BERT_TOKENS,
    "mpnet": ("<s>", "</s>", "[UNK]", "<pad>", "<mask>"),
    "roberta": ("<s>", "</s>", "<unk>", "<pad>", "<mask>"),
}


def build_tokenizer(folder: Folder, settings: Settings, config: Settings) -> Tokenizer:
    """`settings` is tokenizer_config.json."""
    name = settings.get(
        "tokenizer_class", config.get("tokenizer_class", config.get("model_type", ""))
    )
    kind = name.removesuffix("Fast").removesuffix("Tokenizer").lower()
    path = (
        folder.find("vocab.json" if kind == "roberta" else "vocab.txt")
        if kind in _SPECIAL_TOKENS
        else None
    )
    if path is None:
        folder.refuse_uncached("tokenizer.json")
        raise CheckpointError(
            f"{folder.name} has no tokenizer.json; write one with Transformers: "
            "AutoTokenizer.from_pretrained(model).save_pretrained(folder)"
        )
    special = {
        role: _special_token(settings, f"{role}_token", default)
        for role, default in zip(_ROLES, _SPECIAL_TOKENS[kind], strict=True)
    }
    if kind == "roberta":
        tokenizer = _byte_pairs(Settings.read(path), folder)
    else:
        # Not splitlines(), which also breaks at characters that a vocabulary holds as tokens.
        words = [line.rstrip(" \r") for line in read_text(path).removesuffix("\n").split("\n")]
        tokenizer = _word_pieces(words, special["unk"])

    found = {role: tokenizer.token_to_id(token) for role, token in special.items()}
    ids = {role: index for role, index in found.items() if index is not None}
    if missing := [special[role] for role in ("cls", "sep", "unk") if role not in ids]:
        raise CheckpointError(f"{path} lacks the token {missing[0]}; download the model again")
    sep, cls = (special["sep"], ids["sep"]), (special["cls"], ids["cls"])
    if kind in ("mpnet", "roberta"):
        tokenizer.post_processor = processors.RobertaProcessing(sep, cls)
    else:
        tokenizer.post_processor = processors.BertProcessing(sep, cls)
    tokenizer.add_special_tokens(
        [
            AddedToken(token, lstrip=role == "mask", normalized=False)
            for role, token in special.items()
            if role in ids
        ]
    )
    _add_tokens(tokenizer, Settings.read(folder.find("added_tokens.json")))
    return tokenizer


def _special_token(settings: Settings, key: str, default: str) -> str:
    if isinstance(settings.values.get(key), dict):
        return settings.section(key).require("content", str)
    return settings.get(key, default)


def _word_pieces(words: list[str], unknown: str) -> Tokenizer:
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _byte_pairs(vocabulary: Settings, folder: Folder) -> Tokenizer:
    path = folder.require("merges.txt")
    lines = read_text(path).splitlines()
    pairs = (line.partition(" ") for line in lines if line and not line.startswith("#version"))
    try:
        tokenizer = Tokenizer(models.BPE(dict(vocabulary.values), [(a, b) for a, _, b in pairs]))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"{path} does not go with vocab.json ({error}); download the model again"
        ) from error
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, added: Settings) -> None:
    for index, token in sorted((added.require(token, int), token) for token in added.values):
        if tokenizer.token_to_id(token) is None:
            tokenizer.add_tokens([token])
        if tokenizer.token_to_id(token) != index:
            raise added.error(
                f"the id {index} of {token!r} does not follow on from the vocabulary; "
                "save the tokenizer again with Transformers"
            )
