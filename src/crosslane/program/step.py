"""Steps: batches whose sequences go on from what a paged cache holds of them."""

from array import array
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


class Draw(NamedTuple):
    """How a row of logits becomes a token, on whichever device.

    A token weighs exp(logit * coldness), if it is among the `top_k` highest or ties with the last
    of them. The one drawn is where the running sum of the weights, by id, reaches `point(0)` of
    their total. If the likelier tokens hold `top_p` of that total, it is outside the nucleus, and
    the next point draws among those alone.
    """

    coldness: float  # 1 / temperature
    top_k: int  # 1 is greedy: the first of the highest
    top_p: float
    key: int  # 32 random bits

    def point(self, tries: int) -> float:
        """Uniform between 0 and 1, and never either. The mixing is MurmurHash3's."""
        bits = (self.key + tries * 0x9E3779B9) % 2**32
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return ((bits ^ bits >> 16) + 0.5) / 2**32


class Step(Batch):
    """The positions of each sequence count up from where it left off.

    A sequence writes the keys and values of its tokens to its pages, and reads all that those hold
    up to there. No two sequences of a step may write to one page.

    For a lane that `draws`, it may have `draws`, one for each pick. Only the picks that have None
    then get a row in the result. The lane sets `drawn` to the tokens of the others, with -1 for a
    row whose highest logit is not finite.
    """

    __slots__ = ("drawn", "draws", "pages", "picks")

    def __init__(self, tokens: Ints, offsets: Ints, pages: Ints, picks: Ints) -> None:
        super().__init__(tokens, offsets)
        self.pages = pages  # [sequence count, the most pages], padded with -1
        self.picks = picks  # the tokens that Pick takes. There may be none.
        self.draws: Sequence[Draw | None] = ()
        self.drawn: Sequence[int] = ()

    @classmethod
    def through(cls, stretches: Sequence[Stretch]) -> Self:
        ids: list[int] = []
        positions: list[int] = []
        picks: list[int] = []
        table: list[int] = []
        offsets, end = [0], 0
        padding = [-1] * max([len(stretch.pages) for stretch in stretches])
        for new, start, pages, picked in stretches:
            ids += new
            offsets.append(end := end + len(new))
            if len(new) == picked == 1:  # a decode, as most are
                positions.append(start)
                picks.append(end - 1)
            else:
                positions += range(start, start + len(new))
                picks += range(end - picked, end)
            table += pages
            table += padding[len(pages) :]
        tokens = _ints(ids + [0] * end + positions).reshape(3, end)
        return cls(tokens, _ints(offsets), _ints(table).reshape(len(stretches), -1), _ints(picks))

    def fault(self, page_count: int, max_picks: int) -> str | None:
        """What a kernel could not safely follow, given sound offsets and positions in range."""
        picks, positions, offsets = self.picks.tolist(), self.tokens[2], self.offsets
        if picks and (len(picks) > max_picks or min(picks) < 0 or max(picks) >= self.token_count):
            return f"a step picks at most {max_picks} of its own tokens"
        if self.draws and len(self.draws) != len(picks):
            return "a step has a draw, or None, for each pick"
        if len(self.pages) != self.sequence_count:
            return "a step has a row of pages for each sequence"
        if self.token_count > self.sequence_count:
            shifts = positions - np.arange(self.token_count)
            if (shifts != shifts[offsets[:-1]].repeat(self.lengths)).any():
                return "the positions of a sequence must count up"
            positions = positions[offsets[1:] - 1]
        # How many of each sequence's pages are sound, up to the first that is not.
        sound = np.zeros((len(self.pages), self.pages.shape[1] + 1), bool)
        np.less(self.pages.astype(np.uint32), page_count, out=sound[:, :-1])
        if (sound.argmin(1) * PAGE_TOKENS <= positions).any():
            return f"a sequence needs one of the {page_count} pages for each of its positions"
        return None


def _ints(numbers: list[int]) -> Ints:
    return np.frombuffer(array("i", numbers), np.int32)  # faster than NumPy's own conversion
