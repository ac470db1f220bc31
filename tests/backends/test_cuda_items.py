"""Items on the cuda back end: on a GPU if there is one, or else in Triton's interpreter."""

import gc
import os
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.backends import open_backends
from crosslane.backends.cuda import backend as cuda
from crosslane.backends.cuda import lanes, tuning
from crosslane.backends.cuda.item_buckets import item_count, item_counts
from crosslane.backends.cuda.kernels import conv, linear
from crosslane.backends.cuda.kernels.scale import scale
from crosslane.backends.cuda.kernels.softmax import softmax
from crosslane.backends.cuda.layout import DTYPES, Layout
from crosslane.backends.cuda.staging import Bucket
from crosslane.backends.reference import ReferenceBackend
from crosslane.errors import DeviceError
from crosslane.program import Activation, Conv, Linear, Pooling, Window
from tests.backends import item_table
from tests.backends.item_table import POINT, SAME
from tests.backends.op_table import assert_close, normal
from tests.backends.pretend_gpu import pretend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
CASES = {case.name: case for case in item_table.CASES}
WHOLE = [CASES[name] for name in ("resnet", "vit", "mlp")]
on_gpu = pytest.mark.gpu


@pytest.fixture
def gpu(monkeypatch):
    def open_(precision):
        if INTERPRETED:
            return pretend(monkeypatch, precision)
        return open_backends("cuda", precision)[0]

    return open_


def name_of(case):
    return case.name


@pytest.mark.skipif(not INTERPRETED, reason="there is a GPU, which runs these for real")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", item_table.CASES, ids=name_of)
def test_op_matches_the_reference_in_the_interpreter(gpu, case, precision):
    item_table.check(case, gpu(precision), [3] if precision == "fp32" else [1])


@on_gpu
@pytest.mark.parametrize("precision", list(DTYPES))
@pytest.mark.parametrize("case", item_table.CASES, ids=name_of)
def test_op_matches_the_reference(gpu, case, precision):
    item_table.check(case, gpu(precision))


@pytest.mark.parametrize("case", WHOLE, ids=name_of)
def test_an_offline_lane_gives_the_same_in_slices(gpu, case):
    program, backend = case.program(), gpu("fp16")
    online = backend.compile(program, 2 * program.max_length)
    offline = backend.compile_offline(program, online)
    got = offline.run(case.batch(2))
    assert_close(got, item_table.expected(case, 2), case, "fp16", "offline")
    np.testing.assert_array_equal(got, online.run(case.batch(2)))
    assert not INTERPRETED or len(backend.checkpoints) > (case.name != "mlp")
    offline.close()
    online.close()


def test_what_an_earlier_batch_left_is_not_computed_on(gpu):
    case = CASES["conv-residual"]
    lane, spoiled = gpu("fp16").compile(case.program(), 4), case.batch(4)
    spoiled.items[3] = np.nan
    assert np.isnan(lane.run(spoiled)).any(axis=1).tolist() == [False, False, False, True]
    assert_close(lane.run(case.batch(3)), item_table.expected(case, 3), case, "fp16", "after")
    assert all(rows.isfinite().all() for rows in lane.core.lowered._buffers.values())
    lane.close()


def test_a_head_works_on_the_class_token_and_joins_its_results(gpu):
    def write(b, rng):
        x = b.patches(b.feed((3, 3), 40), normal(rng, 11, 40))
        first = b.pool(x, Pooling.FIRST)
        y = b.linear(first, normal(rng, 40, 40, scale=0.1), gate=first, residual=first)
        b.join(b.pool(x, Pooling.MEAN), b.linear(y, normal(rng, 40, 40, scale=0.1), residual=y))

    case = item_table.Case("head", write)
    batch, program = case.batch(3), case.program()
    batch.pool_from = 2
    lane, want = gpu("fp16").compile(program, 44), ReferenceBackend().compile(program).run(batch)
    assert_close(lane.run(batch), want, case, "fp16", "a head")
    lane.close()


def test_a_lane_lets_go_of_the_weights_on_the_host(gpu):
    program = CASES["vit"].program()
    weights = [weakref.ref(op.weight) for op in program.ops if isinstance(op, Conv | Linear)]
    lane = gpu("fp16").compile(program, 1)
    del program
    assert [weight() for weight in weights] == [None] * 4
    lane.close()


@on_gpu
@pytest.mark.parametrize("case", WHOLE[:2], ids=name_of)
def test_warm_lanes_take_no_more_memory(gpu, case):
    program, backend = case.program(), gpu("fp16")
    both = [backend.compile(program, 128 * program.max_length)]
    both.append(backend.compile_offline(program, both[0]))
    for lane in both:
        lane.warm()
    gc.collect()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    for count in (128, 1, 35):
        for lane in both:
            got = lane.run(case.batch(count))
            assert_close(got, item_table.expected(case, count), case, "fp16", f"{count} items")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    for lane in reversed(both):
        lane.close()


@pytest.mark.parametrize("way", ["mapped", "copied"])
def test_items_go_up_either_way(gpu, way, monkeypatch):
    backend = gpu("fp32")
    monkeypatch.setattr(lanes, "choices", lambda _: SimpleNamespace(get=lambda _: way))
    item_table.check(CASES["feed-bytes"], backend)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2048))
def test_a_bucket_holds_whole_items_with_little_to_spare(items):
    count = item_count(items)
    assert items <= count == item_count(count) <= max(32, 1.5 * items)
    assert item_counts(items)[0] == count


@pytest.mark.parametrize("length", [196, 197, 257], ids=["resnet", "vit", "dinov2"])
def test_vision_models_take_64_images_in_few_buckets(length):
    program = replace(CASES["vit"].program(), max_length=length)
    assert cuda._most_tokens(program, None) == 64 * length
    assert item_counts(64) == [64, 48, 32, 16, 8, 4, 2, 1]


@pytest.mark.parametrize("case", WHOLE, ids=name_of)
def test_every_linear_of_these_models_is_tuned(case):
    program = case.program()
    layout = Layout(program, "fp16", Bucket(16))
    assert all(layout.is_tuned(op) for op in program.ops if isinstance(op, Linear))


def random(precision, *shape):
    return torch.randn(shape, device=DEVICE).to(DTYPES[precision])


def conv_operands(precision, items, grid, depth, width, window, groups):
    torch.manual_seed(0)
    out, residual = (random(precision, items, *window.over(grid), width) for _ in range(2))
    weight = random(precision, width, *window.size, depth // groups)
    weight /= weight[0].numel() ** 0.5
    x, bias = random(precision, items, *grid, depth), random(precision, width)
    return conv.Operands(out, x, weight, bias, window, groups, Activation.RELU, residual)


CONVS = {
    "1x1": ((5, 7), 64, 136, POINT, 1),
    "3x3": ((5, 6), 128, 24, Window((3, 3), (2, 2), (1, 1, 1, 1)), 1),
    "stem": ((12, 11), 3, 64, Window((7, 7), (2, 2), (3, 3, 3, 3)), 1),
    "patches": ((32, 48), 3, 40, Window((16, 16), (16, 16)), 1),
    "dilated-grouped": ((6, 5), 16, 24, Window((2, 3), (1, 1), (1, 2, 1, 2), (2, 2)), 2),
    "depthwise": ((6, 5), 72, 72, SAME, 72),
}


@pytest.mark.parametrize(
    ("precision", "items"),
    [
        ("fp16", 2),
        *(
            pytest.param(*each, marks=on_gpu)
            for each in [("fp16", 50), ("fp16", 701), ("bf16", 701), ("fp32", 2), ("fp32", 50)]
        ),
    ],
)
@pytest.mark.parametrize("name", CONVS)
def test_every_conv_candidate_is_right(name, precision, items):
    o = conv_operands(precision, items, *CONVS[name])
    for candidate in o.candidates():
        assert tuning.is_right(candidate.bind(o), o), candidate


def test_a_conv_that_forgets_its_residual_is_rejected():
    o = conv_operands("fp32", 1, *CONVS["stem"])
    assert not tuning.is_right(o.candidates()[0].bind(replace(o, residual=None)), o)


@pytest.mark.parametrize("rows", [20, pytest.param(2561, marks=on_gpu)])
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SIGMOID])
def test_every_linear_candidate_adds_to_an_fp32_stream(rows, activation):
    torch.manual_seed(0)
    out, residual = random("fp32", rows, 136), random("fp32", rows, 136)
    x, weight, bias = random("fp16", rows, 72), random("fp16", 136, 72) / 8, random("fp16", 136)
    o = linear.Operands(out, x, weight, bias, activation, residual)
    tma = [linear.Tiles(128, 128, 64, 4, 3, tma=True)] * INTERPRETED
    for candidate in [*o.candidates(), *tma]:
        assert tuning.is_right(candidate.bind(o), o), candidate


def test_rows_past_the_grid_go_in_further_launches(monkeypatch):
    monkeypatch.setattr(linear, "_MAX_GRID", 2)
    o = conv_operands("fp32", 2, (5, 7), 16, 16, POINT, 1)
    assert tuning.is_right(conv.AsLinear(linear.Tiles(16, 16, 16, 4, 2)).bind(o), o)


def test_choices_on_disk_keep_their_names():
    x = random("fp16", 48, 72)
    o = linear.Operands(random("fp16", 48, 8), x, x[:8], x[0, :8], Activation.GELU)
    assert o.shape == "linear 64x72x8 torch.float16 GELU"
    assert [str(candidate) for candidate in o.candidates()[:2]] == [
        "Cublas()",
        "Tiles(rows=16, columns=32, depth=256, warps=4, stages=4, tma=False)",
    ]
    others = [replace(o, residual=o.out, residual_first=first) for first in (False, True)]
    assert len({each.shape for each in (o, replace(o, out=o.out.float()), *others)}) == 4


def test_tuning_passes_over_what_fails_or_is_wrong_or_greedy(monkeypatch):
    o = conv_operands("fp32", 1, (2, 2), 16, 16, POINT, 1)
    right = conv.AsLinear(linear.CublasThenScale())

    class Wrong:
        def bind(self, o):
            return lambda: o.out.zero_()

    class Failing:
        def bind(self, o):
            return lambda: o.out.view(7)

    monkeypatch.setattr(tuning, "time_launch", lambda _: 1)
    monkeypatch.setattr(tuning, "workspace_of", lambda _: 2**30)
    assert tuning._fastest([Wrong(), Failing(), right], o) is right
    monkeypatch.setattr(conv.AsLinear, "borrows", True, raising=False)
    with pytest.raises(DeviceError, match="no kernel does conv"):
        tuning._fastest([right], o)


def test_softmax_of_rows_too_wide_for_registers():
    torch.manual_seed(0)
    x = 5 * random("fp32", 2, 20000)
    x[1, :9000] = -torch.inf
    softmax(out := torch.empty_like(x), x, log=False)()
    torch.testing.assert_close(out, x.softmax(1), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("activation", [Activation.MISH, Activation.MISH_SLOPE])
def test_mish_holds_far_from_zero(activation):
    x = torch.tensor([-1e4, -90, -30, -2, 0, 19, 21, 90, 1e30, torch.nan], device=DEVICE)
    scale(out := torch.empty_like(x), x, activation=activation)()
    want = torch.nn.functional.mish(wide := x.double().requires_grad_())
    if activation is Activation.MISH_SLOPE:
        (want,) = torch.autograd.grad(want.sum(), wide)
    torch.testing.assert_close(out, want.float(), rtol=1e-5, atol=1e-30, equal_nan=True)


@on_gpu
def test_scale_reaches_past_32_bits():
    x = torch.ones(2**31 + 77, dtype=torch.float16, device="cuda")
    scale(x, x, 2.0, 1.0)()
    assert x.min() == x.max() == 3
