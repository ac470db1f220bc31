"""What a request asks of a generator, and what it has had so far."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace

from crosslane.engine.generation.options import Generation, Options
from crosslane.program import Ints


@dataclass(frozen=True)
class Order:
    prompts: list[Ints]
    options: Options
    n: int  # choices for each prompt

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        return sum(map(len, self.prompts))

    def choices(self) -> Iterator[tuple[list[int], Options]]:
        """With one seed for them all, a prompt's choices would be the same."""
        options = self.options
        for prompt in self.prompts:
            ids = prompt.tolist()
            for step in range(self.n):
                seed = None if options.seed is None else options.seed + step
                yield ids, replace(options, seed=seed)


class Transcript:
    """A choice, or a stretch of one. It is all arrays, so a long one goes to a helper at once."""

    def __init__(self, *pieces: Generation) -> None:
        self.text, self.ids = bytearray(), array("i")
        self.finish_reason: str | None = None
        self.logprobs = array("d")
        # Each token's likeliest rivals: how many, and then all of theirs in a row.
        self.top_counts, self.top_ids, self.top_logprobs = array("i"), array("i"), array("d")
        for piece in pieces:
            self.add(piece)

    def add(self, piece: Generation) -> None:
        self.text += piece.text.encode()
        self.ids.extend(piece.token_ids)
        self.finish_reason = piece.finish_reason
        for token in piece.logprobs or ():
            self.logprobs.append(token.logprob)
            self.top_counts.append(len(token.top))
            for id_, logprob in token.top:
                self.top_ids.append(id_)
                self.top_logprobs.append(logprob)

    @property
    def weight(self) -> int:
        """The cost of writing it out, as so many numbers of a vector."""
        return len(self.text) // 8 + 32 * (len(self.logprobs) + len(self.top_ids))

    def scored(self) -> Iterator[tuple[int, float, list[tuple[int, float]]]]:
        """Each token, with its logprob and its rivals."""
        at = 0
        for id_, logprob, count in zip(self.ids, self.logprobs, self.top_counts, strict=True):
            span, at = slice(at, at + count), at + count
            yield id_, logprob, list(zip(self.top_ids[span], self.top_logprobs[span], strict=True))
