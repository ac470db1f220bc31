import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.program import Batch

sequences = st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=30), max_size=20)


def unpack(batch):
    return [part.tolist() for part in np.split(batch.tokens[0], batch.offsets[1:-1])]


def test_positions_restart_in_each_sequence():
    batch = Batch.of([[7, 8], [9, 10, 11]], first_position=2)
    assert batch.tokens.tolist() == [[7, 8, 9, 10, 11], [0] * 5, [2, 3, 2, 3, 4]]
    assert batch.offsets.tolist() == [0, 2, 5]


@settings(derandomize=True, deadline=None)
@given(sequences, st.integers(1, 60), st.integers(1, 8))
def test_split_keeps_order_and_limits_and_fills_each_part(rows, max_tokens, max_sequences):
    parts = Batch.of(rows).split(max_tokens, max_sequences)
    assert [row for part in parts for row in unpack(part)] == rows
    for part, following in zip(parts, [*parts[1:], None], strict=False):
        assert part.sequence_count <= max_sequences
        assert part.token_count <= max_tokens or part.sequence_count == 1
        if following is not None and part.sequence_count < max_sequences:
            assert part.token_count + following.lengths[0] > max_tokens


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.tuples(*[st.integers(0, 1)] * 2), min_size=1, max_size=2), min_size=1))
def test_joining_keeps_every_sequence_and_distinct_keeps_one_of_each(sequences):
    def contents(batch):
        return [str(batch.slice(i, i + 1).tokens.tolist()) for i in range(batch.sequence_count)]

    parts = [Batch.of([[id_ for id_, _ in sequence]]) for sequence in sequences]
    for part, sequence in zip(parts, sequences, strict=True):
        part.tokens[1] = [type_ for _, type_ in sequence]
    batch = Batch.joined(parts)
    assert contents(batch) == [contents(part)[0] for part in parts]

    distinct, places = batch.distinct()
    kept = contents(distinct)
    assert kept == list(dict.fromkeys(contents(batch)))
    places = range(len(parts)) if places is None else places
    assert [kept[place] for place in places] == contents(batch)
