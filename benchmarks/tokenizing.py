"""From texts to ids, with all-MiniLM-L6-v2's tokenizer: the engine's way beside `tokenizers`.

The engine gives a packed batch, on one thread. `tokenizers` is timed only until it has its own
encodings, on one thread and on all. The texts that are not English are made from English ones.
"""

import os
import random
import string
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from statistics import median
from unittest.mock import patch

import numpy as np
from tokenizers import Encoding, Tokenizer

from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.processes import Launcher
from benchmarks.prose import Prose
from benchmarks.report import Report
from benchmarks.results import Figure, Key, Rule, Target, Unit
from benchmarks.workloads import QUERY_LENGTH, mixed_lengths
from crosslane.architectures import build_encoder
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.packing import Packed, Packer

OURS, ONE_THREAD, ALL_THREADS = "crosslane", "tokenizers, 1 thread", "tokenizers, all threads"
_CALLS = 4  # in rotation
_SPEEDUP = 10.0  # thread for thread
_ACCENTED = str.maketrans("aeu'-", "àéü\u2019\u2013")
_CYRILLIC = str.maketrans(string.ascii_lowercase, "".join(map(chr, range(0x430, 0x44A))))
_CHINESE = "".join(map(chr, range(0x4E00, 0x4E00 + 3000))) + "\uff0c" * 300


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool
    texts: int = 1024  # in a call, which is about a slice of a GPU's bulk work

    def run(self, chosen: list[str], found: Mapping[str, Checkpoint]) -> None:
        if "tokenizing" not in chosen:
            return
        _, signature = build_encoder(open_checkpoint(found["small"].folder, None))
        packer, tokenizer = Packer(signature.tokenization, None), found["small"].tokenizer()
        tokenizer.enable_truncation(packer.max_length)
        prose = Prose(tokenizer, "tokenizing")
        english = [prose.write(mixed_lengths(self.texts, seed)) for seed in range(_CALLS)]
        for work, rewrite, query in (
            ("English", str, None),
            ("accented", lambda text: text.translate(_ACCENTED), None),
            ("Cyrillic", lambda text: text[: len(text) // 4].lower().translate(_CYRILLIC), None),
            ("Chinese", _as_chinese, None),
            ("pairs", str, *prose.write([QUERY_LENGTH])),
        ):
            calls = [list(map(rewrite, texts)) for texts in english]
            self._compare(f"tokenizing, {work}", packer, tokenizer, calls, query)

    def _compare(
        self,
        work: str,
        packer: Packer,
        tokenizer: Tokenizer,
        calls: list[list[str]],
        query: str | None,
    ) -> None:
        def ours(texts: list[str]) -> Packed:
            if query is None:
                return packer.pack_texts(texts)
            return packer.pack_pairs(texts, packer.query_ids(query))

        def theirs(parallel: str, texts: list[str]) -> list[Encoding]:
            inputs = texts if query is None else [(query, text) for text in texts]
            with patch.dict(os.environ, TOKENIZERS_PARALLELISM=parallel):
                return tokenizer.encode_batch_fast(inputs)

        sides = {
            OURS: ours,
            ONE_THREAD: partial(theirs, "false"),
            ALL_THREADS: partial(theirs, "true"),
        }
        figures = {name: Figure(unit=Unit.SECONDS_PER_TOKEN) for name in sides}
        counted = []
        for texts in calls:
            packed = ours(texts)
            counted.append((texts, packed.batch.token_count))
            if not _agree(packed, theirs("true", texts)):
                figures[OURS].problem = "wrong ids: they are not those of tokenizers"
        for _ in range(self.options.rounds):
            for name, side in sides.items():
                seconds = self.options.seconds / self.options.rounds
                figures[name].rounds.append(_cost(side, counted, seconds))
        for figure in figures.values():
            figure.cost = median(figure.rounds)
        keys = {name: Key(work, "small", name) for name in sides}
        self.report.add(
            {keys[name]: figure for name, figure in figures.items()},
            [Target(keys[OURS], Rule.SPEEDUP, _SPEEDUP, (keys[ONE_THREAD],))],
        )


def _as_chinese(text: str) -> str:
    """An ideograph or a full-width comma for each word, with no spaces."""
    return "".join(random.Random(text).choices(_CHINESE, k=len(text.split())))


def _agree(packed: Packed, encodings: list[Encoding]) -> bool:
    expected = np.concatenate([(each.ids, each.type_ids) for each in encodings], axis=1)
    same_lengths = np.array_equal(packed.batch.lengths, list(map(len, encodings)))
    return same_lengths and np.array_equal(packed.batch.tokens[:2], expected)


def _cost(
    side: Callable[[list[str]], object], calls: list[tuple[list[str], int]], seconds: float
) -> float:
    """The median seconds a token, over at least one call."""
    costs, deadline, rotation = [], time.perf_counter() + seconds, cycle(calls)
    while not costs or time.perf_counter() < deadline:
        texts, tokens = next(rotation)
        start = time.perf_counter()
        side(texts)
        costs.append((time.perf_counter() - start) / tokens)
    return median(costs)
