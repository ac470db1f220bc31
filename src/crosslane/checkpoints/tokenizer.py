"""A checkpoint's tokenizer, set up to give what Transformers gives."""

import sys
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from crosslane.checkpoints.folder import Folder
from crosslane.checkpoints.settings import Settings, read_text
from crosslane.checkpoints.vocabulary import build_tokenizer
from crosslane.errors import CheckpointError


@dataclass(frozen=True)
class Template:
    """Where the special tokens go: around one text, or around and between two.

    A pair has the token type 0 up to the end of `between`, and `second_type` from there on.
    """

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int
    # In a written prompt, the white space on either side of the first text and of the second. It is
    # tokenized with them, since a token can span the seam. The texts are then never special tokens.
    margins: tuple[tuple[str, str], tuple[str, str]] | None = None


@dataclass(frozen=True)
class Tokenization:
    tokenizer: Tokenizer  # gives a text's own tokens: no special ones, no padding, no truncation
    template: Template
    max_length: int  # as the checkpoint states it; the position table may allow fewer


def read_tokenizer(folder: Folder, config: Settings, module: Settings) -> Tokenization:
    """`module` holds the settings of sentence-transformers' Transformer module."""
    settings = Settings.read(folder.find("tokenizer_config.json"))
    settings.expect("truncation_side", "right")
    return _split(open_tokenizer(folder, settings, config), folder, settings, module, False)


def decoder_tokenization(tokenizer: Tokenizer, folder: Folder, module: Settings) -> Tokenization:
    """It takes over a Dialect's tokenizer, which may add no special tokens, and has no types."""
    settings = Settings.read(folder.find("tokenizer_config.json"))
    settings.expect("truncation_side", "right")
    return _split(tokenizer, folder, settings, module, True)


def _split(
    tokenizer: Tokenizer, folder: Folder, settings: Settings, module: Settings, is_decoder: bool
) -> Tokenization:
    """Take the template out of the tokenizer."""
    if module.get("do_lower_case", False):
        steps = filter(None, (normalizers.Lowercase(), tokenizer.normalizer))
        tokenizer.normalizer = normalizers.Sequence(list(steps))

    template = _find_template(tokenizer, folder, is_decoder)
    tokenizer.post_processor = None
    max_length = module.count("max_seq_length", settings.count("model_max_length", sys.maxsize))
    return Tokenization(tokenizer, template, max_length)


def open_tokenizer(folder: Folder, settings: Settings, config: Settings) -> Tokenizer:
    """`settings` is tokenizer_config.json. The result still adds its special tokens."""
    if path := folder.find("tokenizer.json"):
        tokenizer = _parse(path)
    else:
        tokenizer = build_tokenizer(folder, settings, config)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    _apply_settings(tokenizer, settings)
    return tokenizer


def _parse(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"{path} is not a valid tokenizer ({error}); download the model again"
        ) from error


def _apply_settings(tokenizer: Tokenizer, settings: Settings) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, Transformers follows the first."""
    if settings.get("tokenizer_class", "") in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        return
    bert, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if isinstance(bert, normalizers.BertNormalizer):
        bert.lowercase = settings.get("do_lower_case", bert.lowercase)
        bert.handle_chinese_chars = settings.get(
            "tokenize_chinese_chars", bert.handle_chinese_chars
        )
        if settings.values.get("strip_accents") is not None:
            bert.strip_accents = settings.require("strip_accents", bool)
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = settings.get("add_prefix_space", splitter.add_prefix_space)


def _find_template(tokenizer: Tokenizer, folder: Folder, is_decoder: bool) -> Template:
    """Read the template off a sample, since tokenizer.json has several ways to spell one."""
    try:
        own = tokenizer.encode("a", add_special_tokens=False).ids
        single, pair = tokenizer.encode("a"), tokenizer.encode("a", "a")
    except Exception as error:
        raise CheckpointError(
            f"the tokenizer of {folder.name} fails ({error}); download the model again"
        ) from error
    places = [index for index, special in enumerate(pair.special_tokens_mask) if not special]
    if own and len(places) == 2 * len(own):
        first, second, ids = places[0], places[len(own)], pair.ids
        before, between, after = ids[:first], ids[first + len(own) : second], ids[places[-1] + 1 :]
        second_type = pair.type_ids[second]
        types = [0] * second + [second_type] * (len(ids) - second)
        is_usual = is_decoder or ((before or after) and pair.type_ids == types)
        if is_usual and single.ids == before + own + after:
            return Template(before, between, after, second_type)
    raise CheckpointError(
        f"the tokenizer of {folder.name} does not put special tokens around a text as an "
        "encoder's does; save the model's own tokenizer into the folder"
    )
