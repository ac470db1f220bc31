"""A Step as the kernels read it. To the fields of a batch in `staging.py`, it adds:

counts    tokens, sequences, attention tiles, 0, picks
tiles     [tiles, 4]     its first row, its rows, its first position, where its pages are listed
slots     [bucket]       each token's place in the cache: page * PAGE_TOKENS + row
picks     [sequences]
draws     [sequences, 4] each pick's Draw. One that has none has a top_k of 0.
places    [sequences]    the word of the result where its row or its token goes. Rows come first.
pages     the page table, as wide as this step needs. It is last, so that the rest is not sent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from struct import Struct
from typing import Self

import numpy as np
from numpy.typing import NDArray

from crosslane.backends.cuda.staging import Array, Bucket, Fields, bucket_size, bucket_sizes
from crosslane.program import PAGE_TOKENS, Attention, Draw, Ints, Program, Step

MAX_PICKS = 128  # and sequences. Each is a row of logits in the arena, the port and its mirror.
_TINY = (1, 2)  # buckets for the matrix-vector kernel
_DRAW = Struct("fifI")
_NO_DRAW = bytes(_DRAW.size)


@dataclass(frozen=True)
class StepFields(Fields[Array]):
    slots: Array
    picks: Array
    draws: Array
    places: Array
    pages: Array


def step_size(tokens: int) -> int:
    return tokens if tokens in _TINY else bucket_size(tokens)


def step_sizes(max_tokens: int) -> list[int]:
    return [size for size in (*_TINY, *bucket_sizes(max_tokens)) if size <= step_size(max_tokens)]


@dataclass(frozen=True)
class StepBucket(Bucket):
    max_pages: int  # of one sequence
    group: int  # the most heads that share a key

    @classmethod
    def of(cls, program: Program, tokens: int) -> Self:
        groups = (op.heads // op.kv_heads for op in program.ops if isinstance(op, Attention))
        return cls(step_size(tokens), -(-program.max_length // PAGE_TOKENS), max(groups, default=1))

    @property
    def sequences(self) -> int:
        return min(self.tokens, MAX_PICKS)

    @property
    def tile_rows(self) -> int:
        """A small step is mostly decodes, which have one token for a tile."""
        return max(1, (16 if self.tokens <= MAX_PICKS else 64) // self.group)

    @property
    def tiles(self) -> int:
        return min(self.tokens, self.sequences + self.tokens // self.tile_rows)

    @property
    def size(self) -> int:
        return self._ends()[-1]

    def fields(self, buffer: Array) -> StepFields[Array]:
        counts, tokens, offsets, tiles, slots, picks, draws, places, pages = (
            buffer[start:end] for start, end in pairwise([0, *self._ends()])
        )
        tokens = tokens[: 3 * self.tokens].reshape(3, -1)
        return StepFields(counts, tokens, offsets, tiles, slots, picks, draws, places, pages)

    def _ends(self) -> list[int]:
        tokens, sequences = self.tokens, self.sequences
        batch = 5, 3 * tokens, sequences + 1, 4 * self.tiles
        sizes = *batch, tokens, sequences, 4 * sequences, sequences, sequences * self.max_pages
        return list(accumulate(size + -size % 16 for size in sizes))


class StepStager:
    def __init__(self, bucket: StepBucket, buffer: Ints) -> None:
        self._fields, self._tile_rows = bucket.fields(buffer), bucket.tile_rows
        self._before_pages = bucket.size - len(self._fields.pages)
        self._tiles = self._fields.tiles.reshape(-1, 4)

    def stage(self, step: Step) -> int:
        """Returns how many words of the buffer it used."""
        fields, tokens, positions = self._fields, step.token_count, step.tokens[2]
        page, row = np.divmod(positions, PAGE_TOKENS)
        width = int(page.max()) + 1
        table, sequence = step.pages[:, :width], np.arange(step.sequence_count)
        first = owner = sequence  # of each tile, if all are decodes
        rows: int | NDArray[np.intp] = 1
        if tokens > step.sequence_count:
            sequence = sequence.repeat(step.lengths)
            within = np.arange(tokens) - step.offsets[sequence]
            first = np.flatnonzero(within % self._tile_rows == 0)
            rows, owner = np.diff(first, append=tokens), sequence[first]
        tiles = self._tiles[: len(first)].T
        tiles[0], tiles[1], tiles[2], tiles[3] = first, rows, positions[first], owner * width

        fields.counts[:5] = tokens, step.sequence_count, len(first), 0, len(step.picks)
        fields.tokens[:, :tokens] = step.tokens
        fields.offsets[: len(step.offsets)] = step.offsets
        fields.slots[:tokens] = table[sequence, page] * PAGE_TOKENS + row
        fields.picks[: len(step.picks)] = step.picks
        fields.pages[: table.size] = table.reshape(-1)
        return self._before_pages + table.size

    def stage_draws(self, draws: Sequence[Draw | None], width: int) -> int:
        """Returns how many rows of this width the result will have, before its tokens."""
        rows = draws.count(None)
        of_rows, of_tokens = count(0, width), count(rows * width)
        places = [next(of_rows if draw is None else of_tokens) for draw in draws]
        packed = b"".join([_NO_DRAW if draw is None else _DRAW.pack(*draw) for draw in draws])
        self._fields.places[: len(draws)] = places
        self._fields.draws[: 4 * len(draws)] = np.frombuffer(packed, np.int32)
        return rows
