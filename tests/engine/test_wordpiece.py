"""The native fast path must give exactly the ids that `tokenizers` gives."""

import pydoc_data.topics
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from crosslane.checkpoints import Tokenization
from crosslane.checkpoints.tokenizer import Template
from crosslane.engine.packing import Packer
from crosslane.engine.wordpiece import native_wordpiece
from crosslane.errors import TextError

LETTERS = "abcdeABZ019éπς東"
PIECES = [
    *["[UNK]", "[CLS]", "[SEP]", "ab", "abc", "Ab", "##bc", "##bcd", "##", "#"],
    *LETTERS,
    *(f"##{letter}" for letter in LETTERS[:-5]),
    *".,[]<>'-",
]


def bert(lowercase=True, added=()):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=9))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[SEP]", AddedToken("<m>", lstrip=True, special=True)])
    tokenizer.add_tokens([AddedToken("Déa", normalized=True), AddedToken("cc", single_word=True)])
    tokenizer.add_tokens(list(added))
    return tokenizer


def packer_for(tokenizer, max_length):
    assert native_wordpiece(tokenizer) is not None
    return Packer(Tokenization(tokenizer, Template([1], [2], [2], 1), max_length), None)


def assert_same_ids(packer, tokenizer, texts):
    batch, truncated = packer.pack_texts(texts)
    rows = [e.ids for e in tokenizer.encode_batch(texts, add_special_tokens=False)]
    got = [part.tolist() for part in np.split(batch.tokens[0], batch.offsets[1:-1])]
    assert got == [[1, *row[: packer.room], 2] for row in rows]
    assert truncated == [index for index, row in enumerate(rows) if len(row) > packer.room]
    assert batch.tokens[1:].tolist() == [
        [0] * batch.token_count,
        [position for row in got for position in range(len(row))],
    ]


fragments = st.one_of(
    st.sampled_from([*PIECES, "<m>", "[sep]", "DEA", "dea", "cc", "Σ", "İ", "a" * 201]),
    st.sampled_from([" ", " ", "\t", "\r\n", "\x0b", "\x1f", "\x7f", "\0", "\xa0", "\u0301"]),
    st.text(string.printable, max_size=4),
    st.text(st.characters(codec="utf-8"), max_size=2),
)
texts = st.tuples(st.sampled_from(["", " "]), st.lists(fragments, max_size=25))


@pytest.mark.parametrize("lowercase", [True, False])
@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(texts.map(lambda t: t[0].join(t[1])), min_size=1, max_size=3), st.integers(3, 60))
def test_ids_are_identical_on_any_text(lowercase, texts, max_length):
    tokenizer = bert(lowercase)
    assert_same_ids(packer_for(tokenizer, max_length), tokenizer, texts)


def test_ids_are_identical_around_every_common_character():
    tokenizer = bert()
    texts = [f"ab{chr(code)}c {chr(code)} A{chr(code)}" for code in range(0x3100)]
    assert_same_ids(packer_for(tokenizer, 64), tokenizer, texts)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_ids_are_identical_on_real_prose(hub_model, name):
    tokenizer = Tokenizer.from_pretrained(hub_model(f"sentence-transformers/{name}"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    assert_same_ids(packer_for(tokenizer, 128), tokenizer, paragraphs)


def test_a_bad_text_is_named_by_its_own_index():
    with pytest.raises(TextError, match=r"text 3 holds U\+D800"):
        packer_for(bert(), 64).pack_texts(["a", "é é", "b", "c \ud800"])


def test_other_tokenizers_are_left_alone():
    assert native_wordpiece(bert(added=["a b"])) is None
    tokenizer = bert()
    tokenizer.normalizer = normalizers.NFKC()
    assert native_wordpiece(tokenizer) is None
