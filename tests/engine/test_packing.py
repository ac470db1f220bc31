"""Ids, token types and truncation are those of Transformers, however a text is cut first."""

from functools import cache
from itertools import pairwise

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crosslane.architectures import build_encoder
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.chunking import Chunker
from crosslane.engine.packing import Packer
from crosslane.engine.tokenizing import MAX_READ
from crosslane.errors import TextError
from tests.tiny_checkpoints import MAX_LENGTH, WORDS

pytestmark = pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)

# Repeats make long words, and long stretches with few tokens, so that cuts fall in awkward places.
PIECES = [*WORDS[:4], "the ", " dog", " ", "\n", ".", "'s", "é", "\u0301", "\0", "猫", "\U0001f408"]
PIECES += ["[SEP]", "<mask>", "<pad>", "[", "<"]
runs = st.builds(str.__mul__, st.sampled_from(PIECES), st.sampled_from([1, 1, 1, 2, 7, 30, 150]))
texts = st.lists(runs, max_size=25).map("".join)


@cache
def pair_of_tokenizers(folder):
    _, signature = build_encoder(open_checkpoint(folder, None))
    packer = Packer(signature.tokenization, signature.position_pad)
    return packer, transformers.AutoTokenizer.from_pretrained(folder)


def rows(batch, row=0):
    return [batch.tokens[row, start:stop].tolist() for start, stop in pairwise(batch.offsets)]


def too_long(encoded):
    return [index for index, ids in enumerate(encoded.input_ids) if len(ids) > MAX_LENGTH]


@quick
@given(st.lists(texts, min_size=1, max_size=3), st.sampled_from(["", "query: "]))
def test_texts_are_cut_as_transformers_cuts_them(tiny, family, batch, prompt):
    packer, oracle = pair_of_tokenizers(tiny(family))
    packed = packer.pack_texts(batch, prompt)
    whole = [prompt + text for text in batch]
    assert rows(packed.batch) == oracle(whole, truncation=True).input_ids
    assert packed.truncated == too_long(oracle(whole))


@quick
@given(texts, st.integers(1, 40))
def test_reading_only_the_start_changes_no_id(tiny, family, text, count):
    reader = pair_of_tokenizers(tiny(family))[0].reader
    assert reader.leading_ids([text], count)[0][:count] == reader.ids([text])[0][:count]


@pytest.mark.parametrize("tail", ["[SEP] a", "<mask> a", "understanding a", "e\u0301 a"])
def test_a_cut_at_every_place_in_a_token(tiny, family, tail):
    reader = pair_of_tokenizers(tiny(family))[0].reader
    batch = [start + gap * n + tail * 9 for start in ("", "a") for gap in " \0" for n in range(70)]
    for count in (1, 2, 3):
        expected = [ids[:count] for ids in reader.ids(batch)]
        assert [ids[:count] for ids in reader.leading_ids(batch, count)] == expected


@quick
@given(texts, st.integers(1, 40))
@example(
    "猫" * 9 + "a" * 400 + " " * 100, 1
)  # a word that is too long for WordPiece, until it is cut
@example("." * 1001, 3)  # merges are counted from the start of the word
def test_reading_only_the_end_changes_no_id(tiny, family, text, count):
    reader = pair_of_tokenizers(tiny(family))[0].reader
    assert reader.trailing_ids([text], count)[0][-count:] == reader.ids([text])[0][-count:]


@pytest.mark.parametrize("head", ["a [SEP]", "a <mask>", "a understanding", "a " + "x" * 120])
def test_a_cut_from_the_left_at_every_place_in_a_token(tiny, family, head):
    reader = pair_of_tokenizers(tiny(family))[0].reader
    batch = [head * 3 + gap * n + end for end in ("", "a") for gap in " \0" for n in range(200)]
    for count in (1, 3):
        expected = [ids[-count:] for ids in reader.ids(batch)]
        assert [ids[-count:] for ids in reader.trailing_ids(batch, count)] == expected


def test_only_the_end_of_an_enormous_text_is_read(tiny, family):
    reader = pair_of_tokenizers(tiny(family))[0].reader
    for piece in ("the cat. ", "猫cat"):
        (found,) = reader.trailing_ids(["\ud800" + piece * MAX_READ], 40)
        assert found[-40:] == reader.ids([piece * 100])[0][-40:]
    with pytest.raises(TextError, match=f"text 1 has too few word breaks in its last {MAX_READ:,}"):
        reader.trailing_ids(["a", "cat " * MAX_READ], MAX_READ + 1)


@quick
@given(st.lists(st.lists(texts, min_size=1, max_size=2), min_size=1, max_size=3), st.booleans())
@example([[" cat" * 700, " dog" * 600], [" cat" * 600, " dog" * 700]], False)
@example([[" cat" * 700, " dog" * 600], [" cat" * 600, " dog" * 700]], True)
def test_rows_are_cut_on_either_side_as_tokenizers_cuts_them(tiny, family, batch, keep_end):
    packer, oracle = pair_of_tokenizers(tiny(family))
    packed = packer.pack_rows(packer.read_rows(batch, keep_end), keep_end)
    sides = [oracle(row, add_special_tokens=False).encodings for row in batch]
    whole = [len(oracle.backend_tokenizer.post_process(*row)) for row in sides]
    oracle.backend_tokenizer.enable_truncation(
        MAX_LENGTH, direction="left" if keep_end else "right"
    )
    expected = [oracle.backend_tokenizer.post_process(*row) for row in sides]
    assert rows(packed.batch) == [row.ids for row in expected]
    assert rows(packed.batch, 1) == [[t * (family == "bert") for t in r.type_ids] for r in expected]
    assert packed.truncated == [index for index, n in enumerate(whole) if n > MAX_LENGTH]


def assert_pairs_match(folder, query, documents):
    packer, oracle = pair_of_tokenizers(folder)
    packed = packer.pack_pairs(documents, packer.query_ids(query))
    queries = [query] * len(documents)
    # Asked to cut a pair in one call, tokenizers 0.23.2 can mistake which text is the longer.
    sides = oracle([query, *documents], add_special_tokens=False).encodings
    oracle.backend_tokenizer.enable_truncation(MAX_LENGTH, strategy="longest_first")
    expected = [oracle.backend_tokenizer.post_process(sides[0], side) for side in sides[1:]]
    assert rows(packed.batch) == [pair.ids for pair in expected]
    if len(set(oracle("a", "a", return_token_type_ids=True).token_type_ids)) == 1:
        assert not packed.batch.tokens[1].any()
    else:
        assert rows(packed.batch, 1) == [pair.type_ids for pair in expected]
    assert packed.truncated == too_long(oracle(queries, documents))


@quick
@given(texts, st.lists(texts, min_size=1, max_size=3))
def test_pairs_are_cut_as_transformers_cuts_them(tiny, family, query, documents):
    assert_pairs_match(tiny(family), query, documents)


def test_pitfall_a_pair_is_cut_on_the_right_side_at_every_length(tiny, family):
    lengths = [0, 1, *range(20, 26), *range(42, 52), 600]
    for length in lengths:
        assert_pairs_match(tiny(family), " cat" * length, [" dog" * n for n in lengths])


def test_pitfall_the_tail_survives_truncation(tiny, family):
    packer, oracle = pair_of_tokenizers(tiny(family))
    long = ["dog " * 600]
    for packed in (packer.pack_texts(long), packer.pack_pairs(long, packer.query_ids("cat"))):
        assert packed.batch.token_count == MAX_LENGTH
        assert packed.batch.tokens[0, -1] == oracle.sep_token_id


def test_pitfall_an_enormous_text_is_cut_before_tokenizing(tiny, family):
    packer, oracle = pair_of_tokenizers(tiny(family))
    # The tokenizer would refuse the last character, if it came to see it.
    packed = packer.pack_texts(["the cat. " * 6_000_000 + "\ud800"])
    assert rows(packed.batch) == oracle(["the cat. " * 100], truncation=True).input_ids
    assert packed.truncated == [0]


def test_pitfall_a_text_with_no_word_breaks_is_cut(tiny, family):
    packer, oracle = pair_of_tokenizers(tiny(family))
    expected = oracle(["a", "猫cat" * 100], truncation=True).input_ids
    packed = packer.pack_texts(["a", "猫cat" * MAX_READ])
    assert (rows(packed.batch), packed.truncated) == (expected, [1])


def test_tokens_that_end_near_the_most_that_is_read_are_refused(tiny, family):
    reader = pair_of_tokenizers(tiny(family))[0].reader
    text = "猫cat" * MAX_READ
    count = len(reader.ids([text[:MAX_READ]])[0])
    with pytest.raises(TextError, match=f"text 1 has too few word breaks.*{MAX_READ:,}"):
        reader.leading_ids(["a", text], count)


@quick
@given(texts, st.sampled_from([0, 1, 8, 30]), st.sampled_from(["", "query: "]))
def test_chunks_fit_and_leave_nothing_out(tiny, family, text, overlap, prompt):
    packer, oracle = pair_of_tokenizers(tiny(family))
    (chunks,) = Chunker(packer, prompt, overlap).split([text])
    spans = [span for span, _ in chunks]
    for (start, end), ids in chunks:
        assert ids == oracle(prompt + text[start:end], add_special_tokens=False).input_ids
        assert len(ids) <= MAX_LENGTH - 2
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    assert spans == sorted(spans)
    for start, end in packer.reader.encodings([text])[0].offsets:
        assert any(first <= start and end <= last for first, last in spans)
