"""The inputs that every contestant gets, all of them seeded."""

import random
from dataclasses import dataclass, field
from enum import Enum, auto

from tokenizers import Tokenizer

from benchmarks.prose import Prose

MAX_LENGTH = 256
QUERY_LENGTH = 16
MEAN_LENGTH = 128
GPU_BATCH = 256  # sequences of MEAN_LENGTH tokens
CHECKED_TEXTS = 16

# A large corpus, once sorted, is batched with almost no padding and few changes of shape. Equal
# numbers of texts at these few lengths give the peers the same ease in a call of one second.
# None is a whole number of matrix tiles.
_LADDER = (23, 53, 83, 113, 143, 173, 203, 233)
_TRIAL_RUNGS = (53, 203)  # as much attention per token as the whole ladder, within 5%


class Kind(Enum):
    QUERY = auto()  # one text to its vector
    BULK = auto()  # many texts to their vectors
    IDS = auto()  # one batch, tokenized before the clock starts


@dataclass(frozen=True)
class Workload:
    kind: Kind
    calls: list[list[str]]  # timed one by one, in rotation; all hold as many tokens
    tokens: int  # in one call
    pause: float = 0.0  # seconds before each call
    trial: list[str] = field(default_factory=list)  # a cheaper call, to choose a setting on

    @property
    def is_query(self) -> bool:
        return self.kind is Kind.QUERY or (self.kind is Kind.IDS and len(self.calls[0]) == 1)

    @property
    def checked_calls(self) -> list[list[str]]:
        return self.calls[: CHECKED_TEXTS if self.is_query else 1]

    @property
    def checked_texts(self) -> list[str]:
        return [text for call in self.checked_calls for text in call][:CHECKED_TEXTS]


def queries(tokenizer: Tokenizer, pause: float = 0.0) -> Workload:
    texts = Prose(tokenizer, "queries").write([QUERY_LENGTH] * 8192)
    return Workload(Kind.QUERY, [[text] for text in texts], QUERY_LENGTH, pause)


def queries_as_ids(tokenizer: Tokenizer) -> Workload:
    """They are few, since the peer captures a graph for each."""
    texts = Prose(tokenizer, "queries").write([QUERY_LENGTH] * CHECKED_TEXTS)
    return Workload(Kind.IDS, [[text] for text in texts], QUERY_LENGTH)


def ladder(tokenizer: Tokenizer, texts: int) -> Workload:
    """Bulk text for a CPU: `texts` to a call, shuffled."""
    prose = Prose(tokenizer, "ladder")
    per_rung = texts // len(_LADDER)
    lengths = list(_LADDER * per_rung)
    random.Random(0).shuffle(lengths)
    calls = [prose.write(lengths) for _ in range(8)]
    return Workload(Kind.BULK, calls, sum(lengths), trial=prose.write(_TRIAL_RUNGS * per_rung))


def corpus(tokenizer: Tokenizer, texts: int) -> Workload:
    """Bulk text for a GPU: every length up to the limit."""
    prose = Prose(tokenizer, "corpus")
    calls = [prose.write(mixed_lengths(texts, seed)) for seed in range(4)]
    trial = prose.write(mixed_lengths(texts // 4, len(calls)))
    return Workload(Kind.BULK, calls, texts * MEAN_LENGTH, trial=trial)


def full_batches(tokenizer: Tokenizer, mixed: bool) -> Workload:
    prose = Prose(tokenizer, "batches")
    calls = [
        prose.write(mixed_lengths(GPU_BATCH, seed) if mixed else [MEAN_LENGTH] * GPU_BATCH)
        for seed in range(4)
    ]
    return Workload(Kind.IDS, calls, GPU_BATCH * MEAN_LENGTH)


def mixed_lengths(count: int, seed: int) -> list[int]:
    """An even `count` of lengths, uniform from 8 to 248, whose mean is exactly MEAN_LENGTH."""
    generator = random.Random(seed)
    spreads = [generator.randint(0, MEAN_LENGTH - 8) for _ in range(count // 2)]
    lengths = [MEAN_LENGTH + sign * spread for spread in spreads for sign in (-1, 1)]
    generator.shuffle(lengths)
    return lengths
