"""Token ids equal llama.cpp's, for each kind of vocabulary."""

import json
import pickle
from functools import cache

import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.generation.converting import write
from crosslane.checkpoints import open_checkpoint
from crosslane.checkpoints.gguf.file import File
from crosslane.checkpoints.gguf.splitting import SPLITTINGS
from crosslane.checkpoints.gguf.vocabulary import Vocabulary
from tests.gguf.writer import TEXTS, save, their_tokenizer
from tests.tiny_decoders import CHAT_TEMPLATE, END, END_OF_TURN, START

SPACE = "\u2581"
WHOLE = {"<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL, "<tool>": TokenType.USER_DEFINED}
FRAGMENTS = [*WHOLE, *(text[at : at + 3] for text in TEXTS for at in range(len(text)))]
MIXTURES = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@cache
def trained(byte_level):
    """Merges that cross every kind of boundary, so that a wrong cut between words shows."""
    tokenizer, alphabet = Tokenizer(models.BPE()), []
    texts = [text.replace(" ", SPACE) for text in TEXTS[:7]]
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        texts, alphabet = TEXTS, pre_tokenizers.ByteLevel.alphabet()
    pieces = [text[at : at + 5] for text in texts for at in range(len(text))]
    trainer = trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [*map(" ".join, model["merges"])]


def both(path, types, **own):
    """Our tokenizer and llama.cpp's, from a file that holds a vocabulary alone."""
    own |= {"tokens": [*types], "token_type": [*map(int, types.values())]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    write(path, {"general.architecture": "llama"} | keys, {})
    return Vocabulary(File(path), len(types)), their_tokenizer(path)


def assert_same_ids(ours, theirs):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(MIXTURES)
    def check(text):
        assert ours.encode(text).ids == theirs(text)

    for text in TEXTS:
        assert ours.encode(text).ids == theirs(text), text
    check()


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_byte_pairs(path, pre):
    tokens, merges = trained(True)
    # No merge reaches the last, so only the rules that take a word whole give it.
    types = WHOLE | dict.fromkeys([*tokens, "Ġindented"], TokenType.NORMAL)
    ours, theirs = both(path, types, model="gpt2", pre=pre, merges=merges, bos_token_id=0)
    tokenizer = ours.dialect(embeds=False).tokenizer
    assert_same_ids(tokenizer, theirs)
    assert [tokenizer.decode(tokenizer.encode(text).ids) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("prefix", [None, False])
def test_sentence_pieces(path, prefix):
    types = {"<unk>": TokenType.UNKNOWN} | WHOLE
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    runs = [SPACE * count for count in range(2, 9)]  # Llama's all have one score
    types |= dict.fromkeys([*trained(False)[0], *runs], TokenType.NORMAL)
    scores = [-1e9 if token in runs else -float(at) for at, token in enumerate(types)]
    ours, theirs = both(path, types, model="llama", scores=scores, add_space_prefix=prefix)
    tokenizer = ours.dialect(embeds=False).tokenizer
    assert_same_ids(tokenizer, theirs)
    assert [tokenizer.decode(tokenizer.encode(text).ids) for text in TEXTS] == TEXTS


@pytest.mark.parametrize(
    ("keys", "capital", "expected"),
    [
        ({}, "the", ["the", "cafe", "##s"]),
        ({}, "The", ["The", "café", "##s"]),
        ({"normalizer.lowercase": True, "normalizer.strip_accents": False}, "the", None),
    ],
)
def test_word_pieces_and_their_case(path, keys, capital, expected):
    types = dict.fromkeys(["[UNK]", "[CLS]", "[SEP]"], TokenType.CONTROL)
    types |= dict.fromkeys([SPACE + capital, f"{SPACE}cafe", f"{SPACE}café", "s"], TokenType.NORMAL)
    ids = {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2}
    tokenization = both(path, types, model="bert", **ids, **keys)[0].tokenization(512)
    tokens = tokenization.tokenizer.encode("The cafés?").tokens
    assert tokens == [*(expected or ["the", "café", "##s"]), "[UNK]"]
    assert (tokenization.template.before, tokenization.template.after) == ([1], [2])


def test_the_dialect(decoder, path):
    keys = {"tokenizer.ggml.eom_token_id": 7, "tokenizer.ggml.add_eos_token": True}
    dialect = open_checkpoint(save(decoder(vocab_size=400), path, keys=keys), None).read_dialect()
    dialect = pickle.loads(pickle.dumps(dialect))
    tokenizer = dialect.tokenizer
    assert dialect.chat_template == CHAT_TEMPLATE
    assert dialect.special_tokens == {"bos_token": START, "eos_token": END_OF_TURN}
    assert dialect.stop_ids == {7, *map(tokenizer.token_to_id, (END, END_OF_TURN))}
    assert tokenizer.encode("yes").tokens == [START, "yes"]
    assert tokenizer.id_to_token(399) is None  # a filler
    tokenizer.encode_special_tokens = True
    assert not dialect.stop_ids & {*tokenizer.encode(END_OF_TURN).ids}
