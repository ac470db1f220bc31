"""Tokens drawn by the cuda back end: on a GPU if there is one, or else in Triton's interpreter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("triton")

import crosslane
from crosslane.backends.reference import ReferenceBackend
from crosslane.engine import loading
from crosslane.engine.generation.options import MANY
from crosslane.engine.generation.sampling import _sample
from crosslane.errors import InputError, NumericalError
from crosslane.program import Builder, Draw, Step, Stored, Stretch
from tests.backends import test_cuda_decoders
from tests.engine.watching import PATIENCE, until
from tests.tiny_decoders import save_decoder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

gpu = test_cuda_decoders.gpu

GREEDY = Draw(1.0, 1, 1.0, 0)
# Coldness, top-k and top-p.
KINDS = [
    (1.0, MANY, 1.0),
    (0.01, MANY, 1.0),
    (1e5, MANY, 0.5),
    (0.5, 2, 1.0),
    (0.2, 40, 1.0),
    (0.1, 500, 1.0),
    (1.0, MANY, 0.8),
    (0.3, MANY, 0.1),
    (0.6, 30, 0.6),
    (1.0, 9, 1e-60),
]


def table_of(logits):
    """A Program whose logits for token i are row i of these."""
    builder = Builder(128, paged=True)
    builder.pick(builder.lookup(Stored.of(np.asarray(logits, np.float32))))
    return builder.build()


def step_of(rows, draws):
    step = Step.through([Stretch(rows, 0, range(4), len(rows))])
    step.draws = draws
    return step


def drawn(backend, logits, rows, draws):
    lane = backend.compile_paged(table_of(logits), 4, len(rows))
    step = step_of(rows, draws)
    assert not len(lane.run(step))
    lane.close()
    return step.drawn


def draws_of(kinds):
    keys = np.random.default_rng(0).integers(2**32, size=len(kinds)).tolist()
    return [Draw(*kind, key) for kind, key in zip(kinds, keys, strict=True)]


@pytest.mark.parametrize(
    ("width", "repeats"),
    [
        (5, 1),
        (9001, 1),
        pytest.param(50_257, 12, marks=pytest.mark.gpu),
        pytest.param(128_256, 12, marks=pytest.mark.gpu),
    ],
)
def test_a_draw_gives_the_token_that_the_host_does(gpu, width, repeats):
    logits = np.random.default_rng(0).normal([[0], [-40], [9]], 3, (3, width)).astype(np.float32)
    logits[1, 3 : width // 2] = -np.inf
    draws = draws_of(KINDS * repeats)
    rows = [index % 3 for index in range(len(draws))]
    want = [_sample(logits[row], draw) for row, draw in zip(rows, draws, strict=True)]
    got = drawn(gpu("fp32"), logits, rows, draws)
    # In a flat row of a whole vocabulary, rounding can move a point to the next token.
    assert np.count_nonzero(np.not_equal(got, want)) <= len(draws) // 30


def test_ties_are_kept_and_greedy_takes_the_first(gpu):
    logits = np.full((1, 300), -1, np.float32)
    logits[0, [140, 141, 299]], logits[0, 7] = [-0.0, 0.0, 0.0], -np.inf
    draws = draws_of([(1.0, 2, 1.0)] * 8 + [(9.0, MANY, 0.2)] * 7)
    first, *rest = drawn(gpu("fp32"), logits, [0] * 16, [GREEDY, *draws])
    assert (first, set(rest)) == (140, {140, 141, 299})
    assert rest == [_sample(logits[0], draw) for draw in draws]


def test_a_row_that_is_not_finite_draws_no_token(gpu):
    logits = np.zeros((4, 300), np.float32)
    logits[0, 299], logits[1, 130], logits[2], logits[3, 200] = np.nan, np.inf, -np.inf, 99
    draws = [GREEDY] * 4 + [Draw(1.0, 5, 0.5, 1)] * 4
    assert drawn(gpu("fp32"), logits, [0, 1, 2, 3] * 2, draws) == [-1, -1, -1, 200] * 2


def test_only_the_picks_with_no_draw_get_rows(gpu):
    logits = np.random.default_rng(1).normal(0, 3, (5, 301)).astype(np.float32)
    lane = gpu("fp32").compile_paged(table_of(logits), 4, 16)
    step = step_of(range(5), [GREEDY, None, GREEDY, None, GREEDY])
    np.testing.assert_array_equal(lane.run(step), logits[1::2])
    assert step.drawn == logits[::2].argmax(1).tolist()
    np.testing.assert_array_equal(lane.run(step_of(range(5), ())), logits)
    with pytest.raises(InputError, match="for each pick"):
        lane.run(step_of(range(5), [GREEDY]))
    with pytest.raises(InputError, match="draws no tokens"):
        ReferenceBackend().compile_paged(table_of(logits), 4).run(step)


def test_a_seed_gives_its_tokens_on_either_path_and_in_any_company(
    gpu, lanes, tmp_path, monkeypatch
):
    folder = save_decoder(tmp_path, "llama", num_hidden_layers=1)
    asked = [
        {"temperature": 2, "top_p": 0.7, "seed": 1},
        {"temperature": 2, "top_p": 0.7, "seed": 1, "logprobs": 0},
        {"temperature": 3, "top_k": 20, "seed": 2},
        {"temperature": 1, "repetition_penalty": 2, "seed": 3},
        {},
    ]
    with crosslane.load(folder, "reference", "fp32", cache="1MiB") as model:
        want = [model.generate([5, 6], 3, **options).token_ids for options in asked]
        scores = model.logprobs([5, 6, 7])
    monkeypatch.setattr(loading, "open_backends", lambda *_: [gpu("fp32")])
    with (
        crosslane.load(folder, "cuda", "fp32", cache="1MiB") as model,
        ThreadPoolExecutor(6) as pool,
    ):
        with lanes.held() as reached:
            got = [pool.submit(model.generate, [5, 6], 3, **asked[0])]
            assert reached.wait(PATIENCE)
            got += [pool.submit(model.generate, [5, 6], 3, **options) for options in asked[1:]]
            scored = pool.submit(model.logprobs, [5, 6, 7])
            until(lambda: model._generator.loops._loops[False].notes.qsize() == len(asked))
        assert [each.result(PATIENCE).token_ids for each in got] == want
        np.testing.assert_allclose(scored.result(PATIENCE), scores, atol=1e-4)
        assert max((len(step.picks), len(step.drawn)) for step in lanes.ran["gpu"]) == (7, 3)

        lanes.after = lambda: setattr(lanes.ran["gpu"][-1], "drawn", [-1])
        with pytest.raises(NumericalError, match="NaN or infinity"):
            model.generate([5], 1)
