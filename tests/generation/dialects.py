"""Small tokenizers of the kinds that decoders come with."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from crosslane.checkpoints.dialect import Dialect
from tests.tiny_decoders import CHAT_TEMPLATE, END, END_OF_TURN, START, TURN, make_tokenizer

KINDS = ("byte-level", "sentencepiece", "legacy sentencepiece")
SPECIAL = (START, END, TURN, END_OF_TURN)
# The last two rebuild <s>, as a converted SentencePiece vocabulary can.
_MERGES = [
    *(("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("▁", "▁")),
    *(("▁", "{"), ('"', ":"), ("s", ">"), ("<", "s>")),
]


def dialect(kind="byte-level", template=CHAT_TEMPLATE):
    tokenizer = _tokenizer(kind)
    stops = frozenset(map(tokenizer.token_to_id, (END, END_OF_TURN)))
    return Dialect(tokenizer, template, {"bos_token": START, "eos_token": END}, stops)


@cache
def _tokenizer(kind):
    tokenizer = make_tokenizer(f"{START} $A") if kind == "byte-level" else _sentencepiece(kind)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def _sentencepiece(kind):
    pieces = [START, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "é"]
    pieces += [*map(chr, range(33, 127)), *map("".join, _MERGES)]
    vocabulary = {piece: id_ for id_, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.BPE(vocabulary, _MERGES, byte_fallback=True))
    legacy = kind.startswith("legacy")
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.post_processor = TemplateProcessing(f"{START} $A", special_tokens=[(START, 0)])
    return tokenizer
