from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.program.arena import plan_arena


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sets(st.integers(0, 11), max_size=3), max_size=25),
    st.lists(st.integers(1, 9), min_size=12, max_size=12),
)
def test_buffers_that_live_together_never_overlap(steps, lines):
    sizes = {buffer: 64 * count for buffer, count in enumerate(lines)}
    offsets, total = plan_arena(steps, sizes)
    assert set(offsets) == set().union(*steps)
    assert all(at % 64 == 0 and at + sizes[buffer] <= total for buffer, at in offsets.items())
    for now in range(len(steps)):
        live = set().union(*steps[: now + 1]) & set().union(*steps[now:])
        for a, b in combinations(sorted(live, key=offsets.get), 2):
            assert offsets[a] + sizes[a] <= offsets[b]


def test_a_chain_takes_two_buffers_however_long():
    _, total = plan_arena([[i, i + 1] for i in range(50)], dict.fromkeys(range(51), 10))
    assert total == 20
