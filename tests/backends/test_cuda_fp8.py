"""precision="fp8": its scales, and its kernels on a GPU or else in Triton's interpreter."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

pytest.importorskip("triton")

import torch

import crosslane
from crosslane.backends import open_backends
from crosslane.backends.cuda import capabilities, fp8
from crosslane.backends.cuda.discovery import find_gpus
from crosslane.backends.cuda.kernels.fp8_linear import FP8, Operands
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.staging import Bucket
from crosslane.backends.cuda.tuning import is_right
from crosslane.program import Activation, Batch, Builder, Linear, Norm
from crosslane.program.cuts import cut, front_cut
from tests.architectures.real_texts import TEXTS
from tests.backends import fp8_accuracy, fp8_model
from tests.backends.fp8_model import POST_NORM, PRE_NORM, values_of
from tests.backends.op_table import Case, embed, linear, norm, normal, stored
from tests.backends.pretend_gpu import pretend
from tests.tiny_checkpoints import cosines, expected_vectors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
both_kinds = pytest.mark.parametrize("case", [POST_NORM, PRE_NORM], ids=lambda case: case.name)


def skip_without_fp8():
    if "fp8" not in find_gpus()[0].precisions:
        pytest.skip("this GPU has no fp8")


@pytest.fixture
def _any_size(monkeypatch):
    monkeypatch.setattr(fp8, "LEAST_WEIGHTS", 0)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch, _any_size):
    if request.param == "cuda":
        skip_without_fp8()
        return open_backends("cuda", "fp8")[0]
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("there is a GPU, which runs these for real")
    fp8_model.mend_interpreter(monkeypatch)
    return pretend(monkeypatch, "fp8")


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_rounds_as_the_model(got, program, batch):
    """Not exactly: a value's fp16 rounding sometimes tips its fp8 one."""
    rounded, exact = (values_of(program, batch, each)[program.output] for each in (True, False))
    assert error(got, rounded) < 0.7 * error(exact, rounded) < 0.05


@both_kinds
def test_the_kernels_round_as_the_model_does(case, backend):
    program = case.program()
    assert len(fp8.scales_of(program).weights) == 4
    shapes = [(70, 1, 33), (3, 9)] + [(160, 131, 7, 64) * 7] * backend.device.startswith("cuda")
    lane = backend.compile(program, max(map(sum, shapes)))
    offline = backend.compile_offline(program, lane)
    for batch in map(case.batch, shapes):
        assert_rounds_as_the_model(lane.run(batch), program, batch)
    np.testing.assert_array_equal(offline.run(case.batch((3, 9))), lane.run(case.batch((3, 9))))
    offline.close()
    lane.close()


@both_kinds
def test_rows_from_another_device_are_rounded_too(case, backend):
    program, batch = case.program(), case.batch((20, 3))
    whole = backend.compile(program, 32)
    first, second = (backend.compile_part(p, whole, 32) for p in cut(program, front_cut(program)))
    rows = first.run(batch)
    whole.run(case.batch((9, 14)))  # which leaves other numbers in the arena
    assert_rounds_as_the_model(second.run(batch, rows), program, batch)
    for lane in (first, second, whole):
        lane.close()


@pytest.mark.parametrize("rows", [16, 80, 1040])
@pytest.mark.parametrize(
    ("dtype", "activation", "has_residual"),
    [
        (torch.float16, Activation.NONE, False),
        (FP8, Activation.GELU, False),
        (torch.float32, Activation.NONE, True),
    ],
)
def test_every_candidate_is_right(backend, monkeypatch, rows, dtype, activation, has_residual):
    if backend.device == "cpu":
        monkeypatch.setattr(capabilities, "of", lambda _: capabilities.Capabilities(False, True))
    empty = partial(torch.empty, device=backend.device)
    o = Operands(
        empty(rows, 144, dtype=dtype), empty(rows, 272, dtype=FP8), empty(144, 272, dtype=FP8),
        empty(144, dtype=torch.float16), activation, empty(rows, 144) if has_residual else None,
    ).randomized(torch.Generator(backend.device).manual_seed(0))  # fmt: skip
    for candidate in o.candidates():
        assert is_right(candidate.bind(o), o), candidate
    wrong = replace(o, before=o.before * (1.05 if dtype == FP8 else 1.03))
    assert not is_right(o.candidates()[-1].bind(wrong), o)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("attends", [False, True])
def test_the_worst_row_reaches_the_largest_number_and_none_passes_it(seed, attends):
    rng, width = np.random.default_rng(seed), 16 * (1 + seed % 4)
    gain, shift = normal(rng, 2, width) * np.exp(normal(rng, 2, width))
    up = normal(rng, 96, width) * np.exp(normal(rng, 96, 1))
    aimed = np.concatenate([np.eye(width, dtype=np.float32), up * gain])
    rows = np.concatenate([aimed, -aimed, normal(rng, 100, width)]) * 10 ** rng.uniform(0, 4)
    b = Builder(1)
    x = b.rms_norm(b.embed(rows, np.zeros((1, width), np.float32)), gain, 1e-12)
    y = b.linear(x, up, normal(rng, 96))
    if attends:  # a sequence of one token gets just its own value
        y = b.attention(y, 1, 1.0)
    b.linear(y, normal(rng, width, y.width), residual=x)
    program = b.build()
    next(op for op in program.ops if isinstance(op, Norm)).bias[:] = shift

    values = values_of(program, Batch.of([[i] for i in range(len(rows))]), in_fp8=False)
    tops = [np.abs(values[value]).max() / s for value, s in fp8.scales_of(program).values.items()]
    assert tops == pytest.approx([448, 448], rel=1e-4)


def _unnormed(b, rng):
    linear(b, rng, embed(b, rng, 64), 64)


def _odd(b, rng):
    linear(b, rng, norm(b, rng, embed(b, rng, 64)), 72)


def _stored(b, rng):
    b.linear(norm(b, rng, embed(b, rng, 64)), stored(rng, 64, 64))


def _shared_with_a_gated_one(b, rng):
    x = norm(b, rng, embed(b, rng, 64))
    b.linear(x, normal(rng, 64, 64), gate=linear(b, rng, x, 64, Activation.SILU))


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("write", [_unnormed, _odd, _stored, _shared_with_a_gated_one])
def test_other_multiplies_stay_in_fp16(write):
    assert fp8.scales_of(Case("other", write).program()) == fp8.Scales()


def _sigmoid(b, rng, x):
    return linear(b, rng, x, 64, Activation.SIGMOID), x


def _grouped(b, rng, x):
    return b.attention(linear(b, rng, x, 128), 2, 1.0, kv_heads=1), x


def _at_a_cut(b, rng, x):
    return linear(b, rng, x, 64), None


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("write", [_sigmoid, _grouped, _at_a_cut])
def test_a_value_with_no_bound_or_that_may_leave_the_gpu_stays_in_fp16(write):
    b, rng = Builder(160), np.random.default_rng(0)
    x = norm(b, rng, embed(b, rng, 64))
    y, residual = write(b, rng, x)
    b.linear(y, normal(rng, 64, 64), residual=residual)
    assert list(fp8.scales_of(b.build()).values) == [x]


@pytest.mark.usefixtures("_any_size")
def test_only_the_residual_stream_is_stored_twice():
    program = POST_NORM.program()
    layout = Layout(program, "fp8", Bucket(16))
    sizes = [[dtype.itemsize for _, dtype in layout.forms(op.out)] for op in program.ops]
    assert sizes == [[2], [1, 2], [2], [1], [2], [1, 2], [1], [2], [2]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_saturating_hides_no_broken_weight(backend, bad):
    program = POST_NORM.program()
    [op for op in program.ops if isinstance(op, Linear)][2].weight[5, 5] = bad
    assert np.isnan(backend.compile(program, 16).run(POST_NORM.batch((9,)))).all()


@pytest.mark.hub
def test_rounding_keeps_minilm_within_the_bounds(hub_model):
    assert_within_bounds(cosines(*fp8_accuracy.results(hub_model(MINILM))))


@pytest.mark.hub
@pytest.mark.gpu
def test_minilm_is_within_the_bounds_on_the_gpu(hub_model):
    skip_without_fp8()
    with crosslane.load(hub_model(MINILM), "cuda", "fp8") as model:
        assert model.precision == "fp8"
        want = expected_vectors(MINILM, TEXTS, batch_size=1)
        assert_within_bounds(cosines(model.embed(TEXTS), want))


def assert_within_bounds(similarity):
    assert similarity.min() >= 0.99
    assert 0.997 <= similarity.mean() < 0.9999
