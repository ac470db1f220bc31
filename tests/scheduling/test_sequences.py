"""What goes into a decoder's step, and which page is handed out."""

import pytest

from crosslane.errors import InputError
from crosslane.program import PAGE_TOKENS
from crosslane.scheduling.pages import Pages, key_after
from crosslane.scheduling.sequences import Budget, Sequence, Sequences, longest_in, pages_for

ONLINE, OFFLINE = False, True


def policy(pages=64, tokens=256):
    return Sequences(pages, Budget(tokens, 64), Budget(tokens, 64))


def add(sequences, id_, length, offline=False):
    sequence = Sequence([id_] * length, sequences.longest, offline, length - 1)
    sequences.add(sequence)
    return sequence


def step(sequences, offline=False):
    """Returns the positions that each sequence ran."""
    planned = sequences.plan(offline)
    for sequence, stretch in planned.items():
        sequence.ids += [0] * stretch.picked
    sequences.finish(offline)
    return {each: (s.start, s.start + len(s.ids)) for each, s in planned.items()}


def test_blank_pages_go_first_then_untouched_ones_then_the_stalest_prefix():
    pages = Pages(5)
    first, second, third, blank = (pages.take() for _ in range(4))
    for page, key in ((first, b"a"), (second, b"ab"), (third, b"c")):
        pages.publish(page, key)
    pages.release([third])
    pages.release([first, second, blank])
    pages.release([pages.share(b"c")])
    assert [pages.take() for _ in range(5)] == [blank, 4, second, first, third]
    assert (pages.share(b"a"), pages.available) == (None, 0)


def test_a_key_stands_for_the_whole_prefix():
    page = [7] * PAGE_TOKENS
    starts = b"", key_after(b"", page), key_after(b"", [8] * PAGE_TOKENS)
    assert len({key_after(start, page) for start in starts}) == 3


def test_a_cache_sized_for_a_length_holds_it():
    assert all(longest_in(pages_for(tokens)) >= tokens for tokens in range(1, 20_000, 13))


def test_a_sequence_that_could_never_fit_is_refused():
    sequences = policy(pages=8)
    with pytest.raises(InputError, match="225 tokens cannot fit in a cache that holds 224"):
        sequences.add(Sequence([1], 225, OFFLINE, 0))
    assert not sequences.has_work(OFFLINE)


@pytest.mark.parametrize(("offline", "chunk"), [(ONLINE, 16), (OFFLINE, 255)])
def test_decodes_go_first_and_only_online_ones_keep_a_prompt_small(offline, chunk):
    sequences = policy()
    talker = add(sequences, 1, 3, offline)
    step(sequences, offline)
    reader = add(sequences, 2, 900, offline)
    assert step(sequences, offline) == {talker: (3, 4), reader: (0, chunk)}
    sequences.drop(talker)
    assert step(sequences, offline) == {reader: (chunk, chunk + 256)}


def test_a_prefix_is_shared_once_it_is_written_and_its_last_token_is_run_again():
    sequences = policy()
    add(sequences, 1, 64, OFFLINE)
    sequences.plan(OFFLINE)
    early = add(sequences, 1, 40)
    assert sequences.plan(ONLINE)[early].start == 0
    sequences.finish(ONLINE, failed=True)
    sequences.finish(OFFLINE)
    same, longer = add(sequences, 1, 64), add(sequences, 1, 70)
    assert step(sequences) == {same: (32, 64), longer: (64, 70)}


def test_a_query_uses_the_reserve_while_offline_work_is_suspended():
    sequences = policy(pages=8)
    add(sequences, 1, 220, OFFLINE)
    sequences.plan(OFFLINE)
    query = add(sequences, 2, 20)
    assert (step(sequences), sequences.evictions) == ({query: (0, 20)}, 0)


def test_the_pages_of_a_suspended_step_go_to_the_query_only_when_it_ends():
    sequences = policy(pages=8)
    bulk = add(sequences, 1, 200, OFFLINE)
    sequences.plan(OFFLINE)
    query = add(sequences, 2, 64)
    assert (step(sequences), sequences.evictions, sequences.pages.available) == ({}, 1, 1)
    bulk.ids.append(0)
    sequences.finish(OFFLINE)
    assert step(sequences, OFFLINE) == {}  # it does not take them back
    assert step(sequences) == {query: (0, 64)}
    sequences.drop(query)
    assert step(sequences, OFFLINE) == {bulk: (192, 201)}  # most of its prefix was still there


def test_nobody_is_evicted_for_a_query_that_must_wait_anyway():
    sequences = policy(pages=16, tokens=512)
    add(sequences, 1, 40, OFFLINE)
    step(sequences, OFFLINE)
    first, _ = add(sequences, 2, 300), add(sequences, 3, 300)
    assert (step(sequences), sequences.evictions) == ({first: (0, 300)}, 0)


def test_offline_work_is_woken_when_a_query_gives_up_waiting_for_pages():
    sequences = policy(pages=16, tokens=512)
    add(sequences, 1, 200)
    query, bulk = add(sequences, 2, 400), add(sequences, 3, 10, OFFLINE)
    step(sequences)
    assert (step(sequences, OFFLINE), sequences.stirred) == ({}, False)
    sequences.drop(query)
    step(sequences)
    assert (sequences.stirred, step(sequences, OFFLINE)) == (True, {bulk: (0, 10)})
