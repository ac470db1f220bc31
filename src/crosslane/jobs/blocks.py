"""Cuts a stream of records into blocks that suit the device's speed."""

from collections.abc import Iterator

from crosslane.jobs.reading import Record

# A block is limited in weight: its characters, plus a charge for each row's result.
_ROW_WEIGHT = 256
_LIGHTEST = 16 * _ROW_WEIGHT
_HEAVIEST = 8192 * _ROW_WEIGHT
_TARGET_SECONDS = 0.25
_FASTEST_GROWTH = 4


class Blocks:
    """Starts small and aims at a quarter of a second a block.

    Progress then shows on a slow CPU, while a GPU has its largest block, and memory its peak,
    after five.
    """

    def __init__(self, records: Iterator[Record]) -> None:
        self._records = records
        self.limit = _LIGHTEST

    def __iter__(self) -> Iterator[list[Record]]:
        block: list[Record] = []
        weight = 0
        for record in self._records:
            block.append(record)
            weight += len(record[0]) + _ROW_WEIGHT
            if weight >= self.limit:
                yield block
                block, weight = [], 0
        if block:
            yield block

    def took(self, seconds: float, limit: int | None = None) -> None:
        """Say how long the last block took, or one that was cut at an earlier `limit`."""
        growth = _TARGET_SECONDS / max(seconds, _TARGET_SECONDS / _FASTEST_GROWTH)
        self.limit = min(max(int((limit or self.limit) * growth), _LIGHTEST), _HEAVIEST)
