"""The native fast path must give exactly the ids that `tokenizers` gives."""

import pydoc_data.topics
import random
import string
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from crosslane.checkpoints import Tokenization
from crosslane.checkpoints.tokenizer import Template
from crosslane.engine import wordpiece
from crosslane.engine.packing import Packer
from crosslane.engine.tokenizing import Reader
from crosslane.engine.wordpiece import native_wordpiece
from crosslane.errors import TextError

STEM, DOT = "\U0001d165", "\U0001d16d"  # marks that stripping accents sorts, and does not remove
LETTERS = f"abcdeABZ019é\u03c3ж\u1112\u1161\u11ab{STEM}{DOT}\0πς東😀"
PIECES = [
    *["[UNK]", "[CLS]", "[SEP]", "ab", "abc", "Ab", "##bc", "##bcd", "##", "#"],
    *["abcdeab", "abcdeabc", "##bcdeabcd", "жжжж", "##жжжжж", "ж" * 8, "жжжжéжжжж"],
    *LETTERS,
    *(f"##{letter}" for letter in LETTERS[:-4]),
    *".,[]<>'-=\u2019—。",
]
CHARACTERS = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
REAL = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
WORLD = [
    "“Déjà vu,” said Zoë — naïve, in São Paulo… for €5 at 20\xa0°C.",
    "Straße, İstanbul, Tiếng Việt, Cafe\u0301, a \ufb01ne co\xadoperation ≠ ½",
    "Съешь ещё этих мягких французских булок. ΟΔΥΣΣΕΥΣ, καλημέρα!",
    "東京は日本の首都です。ガギグ、パピプ。" * 20,
    "안녕하세요 세계. مَرْحَبًا بالعالم؟ नमस्ते दुनिया। สวัสดีชาวโลก",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f \U0001f1eb\U0001f1f7",
]


def bert(added=(), pieces=PIECES, prefix="##", **normalizing):
    vocabulary = {piece.replace("##", prefix): index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(
        models.WordPiece(vocabulary, max_input_chars_per_word=9, continuing_subword_prefix=prefix)
    )
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizing)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[SEP]", AddedToken("<m>", lstrip=True, special=True)])
    tokenizer.add_tokens([AddedToken("Déa", normalized=True), AddedToken("cc", single_word=True)])
    tokenizer.add_tokens([AddedToken("ЖΣ", normalized=False, single_word=True), *added])
    return tokenizer


def packer_for(tokenizer, max_length):
    assert native_wordpiece(tokenizer) is not None
    return Packer(Tokenization(tokenizer, Template([1], [2], [2], 1), max_length), None)


@pytest.fixture
def handed_over(monkeypatch):
    found, read = [], Reader.leading_ids
    monkeypatch.setattr(
        Reader, "leading_ids", lambda self, texts, n: found.extend(texts) or read(self, texts, n)
    )
    return found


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


def related(characters):
    """A vocabulary in which a wrong form of any of them would give another id."""
    forms = {*characters, *unicodedata.normalize("NFD", characters + characters.lower())}
    return [*PIECES, *(start + form for form in sorted(forms) for start in ("", "##"))]


fragments = st.one_of(
    st.sampled_from([*PIECES, "<m>", "[sep]", "DEA", "dea", "cc", "Σ", "İ", "a" * 201]),
    st.sampled_from([" ", " ", "\t", "\r\n", "\x0b", "\x1f", "\x7f", "\0", "\xa0", "\u0301"]),
    st.sampled_from(["ЖΣ", "D\xade\u0301", "한", "≠", "\u3000", "\x85", DOT + STEM, "東。" * 70]),
    st.text(string.printable, max_size=4),
    st.text(st.characters(codec="utf-8"), max_size=2),
)
texts = st.builds(str.join, st.sampled_from(["", " "]), st.lists(fragments, max_size=25))
tokenizers = st.builds(
    bert,
    prefix=st.sampled_from(["##", "##", "▁", ""]),
    clean_text=st.booleans(),
    handle_chinese_chars=st.booleans(),
    strip_accents=st.sampled_from([None, True, False]),
    lowercase=st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(tokenizers, st.lists(texts, min_size=1, max_size=3), st.integers(3, 200))
def test_ids_are_identical_on_any_text(tokenizer, texts, max_length):
    assert_same_ids(packer_for(tokenizer, max_length), tokenizer, texts)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(tokenizers, texts, st.lists(texts, min_size=1, max_size=3), st.integers(5, 60))
def test_pairs_are_identical_on_any_text(tokenizer, query, documents, max_length):
    packer = packer_for(tokenizer, max_length)
    first, *seconds = packer.reader.ids([query, *documents])
    assert packer.query_ids(query) == first
    packed = packer.pack_pairs(documents, first)
    expected = packer.pack_rows([(first, second) for second in seconds])
    assert packed.batch.tokens.tolist() == expected.batch.tokens.tolist()
    assert packed.batch.offsets.tolist() == expected.batch.offsets.tolist()
    assert packed.truncated == expected.truncated


@pytest.mark.parametrize("lowercase", [True, False])
def test_ids_are_identical_across_unicode_while_threads_learn_it(lowercase, handed_over):
    sample = CHARACTERS[:0x3100] + random.Random(0).sample(CHARACTERS, 4000)
    tokenizer = bert(pieces=related("".join(sample)), lowercase=lowercase)
    texts = [f"ab{c}c {c} A{c}{c}" for c in sample]
    parts = [texts[start : start + 1000] for start in range(0, len(texts), 500)]  # they overlap
    packer = packer_for(tokenizer, 64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda part: assert_same_ids(packer, tokenizer, part), parts))
    assert len(handed_over) < len(texts) / 20


def test_marks_that_are_sorted_are_handed_over(handed_over):
    tokenizer = bert()
    runs = [f"a{DOT}{STEM}", f"a{DOT}\u0301{STEM}", f"a{DOT}\u0941{STEM}"]
    assert_same_ids(packer_for(tokenizer, 64), tokenizer, [f"é {run} 東" for run in runs])
    assert handed_over == runs


def test_of_ordinary_text_only_added_tokens_are_handed_over_and_each_once(handed_over):
    tokenizer = bert()
    packer = packer_for(tokenizer, 512)
    packer.pack_pairs(WORLD, packer.query_ids(WORLD[0]))
    packer.read_rows([WORLD[:2]], keep_end=False)
    assert_same_ids(packer, tokenizer, [f"{text} [SEP] [1]" for text in WORLD])
    assert handed_over == ["[SEP]"]


def test_a_text_that_is_handed_over_whole_takes_back_its_runs(handed_over):
    tokenizer = bert()
    texts = ["<m> a", "[SEP] " * 9, "a [SEP] <m>"]
    assert_same_ids(packer_for(tokenizer, 64), tokenizer, texts)
    assert texts[1] in handed_over


def test_a_character_is_learned_when_it_is_met_and_one_call_learns_only_so_many(monkeypatch):
    asked, spell = [], wordpiece._spell
    monkeypatch.setattr(wordpiece, "_spell", lambda *args: asked.append(args[-1]) or spell(*args))
    tokenizer = bert()
    packer = packer_for(tokenizer, 64)
    for text in ("é", "aé", "éa"):
        packer.pack_texts([text])
    assert asked == [ord("é"), ord("a")]
    assert_same_ids(packer, tokenizer, ["".join(CHARACTERS[-50_000:]) + " 東"])
    assert len(asked) < 5000


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_ids_are_identical_on_real_prose(hub_model, name):
    tokenizer = Tokenizer.from_pretrained(hub_model(name))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    assert_same_ids(packer_for(tokenizer, 128), tokenizer, paragraphs + WORLD)
    tokenizer.normalizer.lowercase = False
    assert_same_ids(packer_for(tokenizer, 128), tokenizer, WORLD)


def test_a_bad_text_is_named_by_its_own_index():
    packer, texts = packer_for(bert(), 64), ["a", "é [SEP]", "b", "c \ud800"]
    for call in (
        lambda: packer.pack_texts(texts),
        lambda: packer.pack_pairs(texts, [3]),
        lambda: packer.read(texts, keep_end=False),
    ):
        with pytest.raises(TextError, match=r"text 3 holds U\+D800"):
            call()


def test_other_tokenizers_are_left_alone():
    assert native_wordpiece(bert(added=["a b"])) is None
    tokenizer = bert()
    tokenizer.normalizer = normalizers.NFKC()
    assert native_wordpiece(tokenizer) is None
