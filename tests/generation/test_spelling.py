"""Streamed text equals the tokenizer's decoding of the whole."""

import copy
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from crosslane.engine.generation.spelling import Speller
from tests.generation.dialects import KINDS, SPECIAL, dialect
from tests.tiny_decoders import START, TURN

quickly = settings(derandomize=True, max_examples=150, deadline=None)
PIECES = [" ", "the", " cat", "é", "猫", "😀", "\n", "\ufffd", "<think>", *SPECIAL]
texts = st.lists(st.sampled_from(PIECES) | st.integers(0, 0xD7FF).map(chr), max_size=12).map(
    "".join
)


def ids_of(text, kind="byte-level"):
    return dialect(kind).tokenizer.encode(text, add_special_tokens=False).ids


def written(of, prompt, ids, stop=()):
    writer = Speller(of).start(prompt, stop)
    return [*map(writer.add, ids), writer.flush()], writer.stopped


@pytest.mark.parametrize("kind", KINDS)
@quickly
@given(texts, texts)
def test_the_pieces_are_what_the_output_adds_to_the_prompt(kind, before, after):
    decode = dialect(kind).tokenizer.decode
    prompt, ids = ids_of(START + before, kind), ids_of(after, kind)
    pieces, stopped = written(dialect(kind), prompt, ids)
    assert decode(prompt) + "".join(pieces) == decode(prompt + ids)
    assert not stopped
    assert pieces[-1] == ""  # nothing whole was held back


@quickly
@given(st.lists(st.integers(0, dialect().tokenizer.get_vocab_size() + 50), max_size=30))
def test_any_byte_level_ids_decode_as_a_whole_would(ids):
    assert "".join(written(dialect(), [5], ids)[0]) == dialect().tokenizer.decode(ids)


@pytest.mark.parametrize("decoder", [decoders.Metaspace(), decoders.WordPiece(cleanup=False), None])
@pytest.mark.parametrize("before", ["", "cat"])
def test_other_decoders_are_followed_too(decoder, before):
    tokenizer = copy.deepcopy(dialect("sentencepiece").tokenizer)
    tokenizer.decoder = decoder
    prompt, ids = tokenizer.encode(before).ids, ids_of("the cat sat", "sentencepiece")
    pieces, _ = written(replace(dialect("sentencepiece"), tokenizer=tokenizer), prompt, ids)
    assert tokenizer.decode(prompt) + "".join(pieces) == tokenizer.decode(prompt + ids)


@pytest.mark.parametrize("kind", KINDS)
def test_a_character_comes_with_its_last_byte(kind):
    ids, speller = ids_of("😀", kind)[-4:], Speller(dialect(kind))
    assert b"".join(map(speller.bytes_of, ids)) == "😀".encode()
    assert written(dialect(kind), [70], ids)[0] == ["", "", "", "😀", ""]
    assert written(dialect(kind), [70], ids[:3])[0] == ["", "", "", "\ufffd"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_spare_id_spells_nothing_and_a_special_one_its_name(kind):
    speller, turn = Speller(dialect(kind)), dialect(kind).tokenizer.token_to_id(TURN)
    assert (speller.bytes_of(150_000), speller.bytes_of(turn)) == (b"", TURN.encode())
    assert written(dialect(kind), [150_000], [150_000, turn]) == (["", "", ""], False)


few = st.sampled_from(["a", "t", " the", " cat", "😀", " "])


@quickly
@given(
    st.lists(few, max_size=14).map("".join),
    st.lists(st.lists(few, min_size=1, max_size=3).map("".join), min_size=1, max_size=3),
)
def test_text_is_held_only_while_it_may_begin_a_stop_and_is_cut_at_the_first(text, stops):
    speller = Speller(dialect())
    writer, plain = speller.start([5], stops), speller.start([5], ())
    sent = seen = ""
    for id_ in ids_of(text):
        sent, seen = sent + writer.add(id_), seen + plain.add(id_)
        found = [seen.index(stop) for stop in stops if stop in seen]
        assert writer.stopped == bool(found)
        if found:
            assert sent + writer.add(id_) + writer.flush() == seen[: min(found)]
            return
        starts = (at for at in range(len(seen) + 1) for s in stops if s.startswith(seen[at:]))
        assert sent == seen[: min(starts)]
    assert sent + writer.flush() == text


def test_a_special_token_can_be_a_stop():
    pieces, stopped = written(dialect(), [5], ids_of(f"the <{TURN}cat"), [TURN])
    assert ("".join(pieces), stopped) == ("the <", True)
