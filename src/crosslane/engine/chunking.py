"""Splits long texts into overlapping spans that each fit the model."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from crosslane.engine.packing import Packer, no_tokens
from crosslane.errors import InputError, TextError
from crosslane.program import Batch

# A text is tokenized whole to be split, which takes a few hundred bytes for each character.
MAX_CHARACTERS = 2_000_000
DEFAULT_OVERLAP = 32

Span = tuple[int, int]


def pack_chunks(
    packer: Packer, texts: list[str], prompt: str, overlap: int, pool_from: int
) -> tuple[Batch, NDArray[np.int64]]:
    """A sequence for each chunk, and a row for each of its text's index, its start and its end."""
    split = Chunker(packer, prompt, overlap).split(texts)
    places = [(index, *span) for index, chunks in enumerate(split) for span, _ in chunks]
    rows = [row for chunks in split for _, row in chunks]
    if packer.room == packer.max_length and not all(rows):  # name the text, not the chunk
        raise no_tokens(places[rows.index([])][0])
    return packer.pack_ids(rows, pool_from), np.array(places, np.int64)


class Chunker:
    """A chunk is a span of the text, tokenized on its own after the prompt.

    So its vector is the one that `embed` gives for that span. On its own a span can take more
    tokens than it did inside the text; the text is then split again, into smaller chunks.
    """

    def __init__(self, packer: Packer, prompt: str, overlap: int) -> None:
        self._reader = packer.reader
        self._limit = packer.room
        self._prompt = prompt
        self._size = packer.room - len(packer.reader.ids([prompt])[0])
        self._overlap = overlap
        if overlap >= self._size:
            raise InputError(
                f"overlap must be less than the {self._size} tokens that a chunk holds, "
                f"not {overlap}"
            )

    def split(self, texts: list[str]) -> list[list[tuple[Span, list[int]]]]:
        """For each text, the span and the ids of each of its chunks."""
        for index, text in enumerate(texts):
            if len(text) > MAX_CHARACTERS:
                raise TextError(
                    index, f"has more than {MAX_CHARACTERS:,} characters; split it into parts"
                )
        encodings = self._reader.encodings(texts)
        chunks: list[list[tuple[Span, list[int]]]] = [[] for _ in texts]
        sizes = dict.fromkeys(range(len(texts)), self._size)  # of the texts still to be split
        while sizes:
            spans = {i: self._spans(texts[i], encodings[i], size) for i, size in sizes.items()}
            pieces = [self._prompt + texts[i][a:b] for i in spans for a, b in spans[i]]
            rows = iter(self._reader.ids(pieces))
            for index in spans:
                chunks[index] = [(span, next(rows)) for span in spans[index]]
                excess = max(len(row) for _, row in chunks[index]) - self._limit
                if excess <= 0:
                    del sizes[index]
                elif sizes[index] > 1:
                    sizes[index] = max(sizes[index] - excess, 1)
                else:
                    raise TextError(
                        index, "has a character that no chunk can hold; use a shorter prompt"
                    )
        return chunks

    def _spans(self, text: str, encoding: Encoding, size: int) -> list[Span]:
        if len(encoding) <= size:
            return [(0, len(text))]
        offsets, words = encoding.offsets, encoding.word_ids
        overlap = min(self._overlap, size - 1)
        reach = (size - overlap - 1) // 3  # two steps back by this much still leave progress

        def word_start(token: int) -> int:
            """The first token of this token's word if that is near, or else the token itself."""
            near = range(token, token - reach - 1, -1)
            return next((t for t in near if words[t] != words[t - 1]), token)

        spans = []
        first = start = 0
        while first + size < len(offsets):
            stop = word_start(first + size)
            spans.append((start, offsets[stop - 1][1]))
            first = word_start(stop - overlap)
            start = offsets[first][0]
        return [*spans, (start, len(text))]
