"""The op table's paged cases: steps over scattered pages, against the reference in one piece."""

from functools import cache, partial

import numpy as np

from crosslane.backends.reference import ReferenceBackend
from crosslane.program import PAGE_TOKENS, Format, Step, Stretch
from tests.backends import op_table
from tests.backends.op_table import CODED_TOLERANCE, MAX_LENGTH, VOCABULARY, Case, stored

PAGES = 23

# How many tokens each sequence brings to each step: prompts in chunks, decodes, and both at once.
SCRIPT = [(70, 0, 1, 0), (1, 33, 1, 5), (1, 1, 1, 1), (0, 0, 1, 0), (87, 1, 31, 0), (1, 0, 0, 2)]


def attention_case(heads, kv_heads, head_width, behind, b, rng):
    qkv = b.lookup(stored(rng, VOCABULARY, (heads + 2 * kv_heads) * head_width, scale=1))
    b.pick(b.attention(qkv, heads, head_width**-0.5, kv_heads=kv_heads, behind=behind, ahead=0))


def decoder_case(format_, b, rng):
    words = stored(rng, VOCABULARY, 256, format_, scale=1)
    x = b.pick(op_table.decoder_layers(b, rng, words, format_))
    b.linear(b.rms_norm(x, np.ones(256, np.float32), 1e-6), words)


def _case(name, *write, tolerance=0):
    return Case(name, partial(*write), paged=True, least_tolerance=tolerance)


CASES = [
    _case("paged-2x32", attention_case, 2, 2, 32, None),
    _case("paged-grouped-9x64", attention_case, 9, 3, 64, None),
    _case("paged-window-14x128", attention_case, 14, 1, 128, 37),
    _case("paged-decoder-q4_k", decoder_case, Format.Q4_K, tolerance=3 * CODED_TOLERANCE),
    _case("paged-decoder-q8_0", decoder_case, Format.Q8_0, tolerance=3 * CODED_TOLERANCE),
    _case("paged-decoder", decoder_case, Format.F32),
]


def sequences(count):
    """The ids of each, and its pages."""
    rng = np.random.default_rng(count)
    ids = rng.integers(VOCABULARY, size=(count, MAX_LENGTH)).tolist()
    pages = rng.permutation(PAGES)[: count * MAX_LENGTH // PAGE_TOKENS].reshape(count, -1).tolist()
    return list(zip(ids, pages, strict=True))


def steps(script):
    """Each Step, with the sequence and the position of each of its picks. Some have none."""
    done = [0] * len(script[0])
    for number, counts in enumerate(script):
        stretches, places = [], []
        for index, ((ids, pages), count) in enumerate(
            zip(sequences(len(done)), counts, strict=True)
        ):
            if count:
                start, done[index] = done[index], done[index] + count
                picked = 0 if number == 3 else min(count, 1 + 9 * (number % 2 == 0))
                held = pages[: -(-done[index] // PAGE_TOKENS)]
                stretches.append(Stretch(ids[start : done[index]], start, held, picked))
                places += [(index, at) for at in range(done[index] - picked, done[index])]
        yield Step.through(stretches), tuple(np.array(places, int).reshape(-1, 2).T)


@cache
def expected(case, count):
    """[sequence, position, width]"""
    lane = ReferenceBackend().compile_paged(case.program(), PAGES)
    whole = (Stretch(ids, 0, pages, MAX_LENGTH) for ids, pages in sequences(count))
    return np.stack([lane.run(Step.through([stretch])) for stretch in whole])


def check(case, backend, script=SCRIPT):
    lane = backend.compile_paged(case.program(), PAGES, max(map(sum, script)))
    want = expected(case, len(script[0]))
    try:
        for number, (step, places) in enumerate(steps(script)):
            where = f"step {number}"
            op_table.assert_close(lane.run(step), want[places], case, backend.precision, where)
    finally:
        lane.close()
