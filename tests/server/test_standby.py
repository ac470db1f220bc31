import asyncio

import pytest

from crosslane.server import standby
from crosslane.server.standby import Standby


@pytest.mark.parametrize(
    ("window", "queries", "now", "is_free", "polls"),
    [
        (1, [10], 10, True, False),
        (1, [8, 10], 10, True, False),
        (1, [9.5, 10], 10.9, True, True),
        (1, [9.5, 10], 11.1, True, False),
        (1, [9.5, 10, 10.8], 11.1, True, True),
        (1, [9.5, 10], 10, False, False),
        (0, [10, 10], 10, True, False),
    ],
)
def test_it_polls_only_between_the_queries_of_a_stream(
    monkeypatch, window, queries, now, is_free, polls
):
    async def run():
        keeper = Standby(window, lambda: free)
        free = True
        for at in queries:
            monkeypatch.setattr(standby, "monotonic", lambda at=at: at)
            keeper.after_query(at)
        monkeypatch.setattr(standby, "monotonic", lambda: now)
        free = is_free
        for _ in range(3):
            await asyncio.sleep(0)
        return keeper.is_polling

    assert asyncio.run(run()) == polls
