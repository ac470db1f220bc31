"""Steps: batches whose sequences go on from what a paged cache holds of them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from crosslane.program.batch import Batch, Ints

PAGE_TOKENS = 32


class Stretch(NamedTuple):
    """What one sequence brings to a step."""

    ids: Sequence[int]
    start: int  # the position of the first of them. The pages hold every earlier one.
    pages: Sequence[int]  # position p is in pages[p // PAGE_TOKENS]
    picked: int  # how many of its last tokens get a row in the result


class Step(Batch):
    """The positions of each sequence count up from where it left off.

    A sequence writes the keys and values of its tokens to its pages, and reads all that those hold
    up to there. No two sequences of a step may write to one page.
    """

    __slots__ = ("pages", "picks")

    def __init__(self, tokens: Ints, offsets: Ints, pages: Ints, picks: Ints) -> None:
        super().__init__(tokens, offsets)
        self.pages = pages  # [sequence count, the most pages], padded with -1
        self.picks = picks  # the tokens that Pick takes. There may be none.

    @classmethod
    def through(cls, stretches: Sequence[Stretch]) -> Self:
        ids: list[int] = []
        positions: list[int] = []
        picks: list[int] = []
        offsets = [0]
        pages = np.full((len(stretches), max(len(s.pages) for s in stretches)), -1, np.int32)
        for row, stretch in zip(pages, stretches, strict=True):
            ids += stretch.ids
            positions += range(stretch.start, stretch.start + len(stretch.ids))
            picks += range(len(ids) - stretch.picked, len(ids))
            offsets.append(len(ids))
            row[: len(stretch.pages)] = stretch.pages
        tokens = np.array((ids, [0] * len(ids), positions), np.int32)
        return cls(tokens, np.array(offsets, np.int32), pages, np.array(picks, np.int32))

    def fault(self, page_count: int, max_picks: int) -> str | None:
        """What a kernel could not safely follow, given sound offsets and positions in range."""
        picks, offsets = self.picks.tolist(), self.offsets.tolist()
        if len(picks) > max_picks or not all(0 <= pick < self.token_count for pick in picks):
            return f"a step picks at most {max_picks} of its own tokens"
        if len(self.pages) != self.sequence_count:
            return "a step has a row of pages for each sequence"
        positions = self.tokens[2].tolist()
        for begin, end, row in zip(offsets, offsets[1:], self.pages, strict=False):
            first = positions[begin]
            if positions[begin:end] != list(range(first, first + end - begin)):
                return "the positions of a sequence must count up"
            needed = positions[end - 1] // PAGE_TOKENS + 1
            pages = row[:needed].tolist()
            if len(pages) < needed or min(pages) < 0 or max(pages) >= page_count:
                return f"a sequence needs one of the {page_count} pages for each of its positions"
        return None
