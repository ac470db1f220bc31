"""The item table on every instruction set, and what the cpu back end promises beyond it."""

from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from crosslane.backends.cpu import _native
from crosslane.backends.cpu.backend import CpuBackend
from crosslane.backends.cpu.buffers import Buffer, Types, choose_buffers
from crosslane.backends.cpu.grouping import group_items, steps_alone
from crosslane.backends.reference.activations import ACTIVATIONS
from crosslane.program import Activation, Batch, ItemBuilder, Pooling, Rows, Window
from crosslane.program.cuts import cut, cut_points
from tests.backends import item_table
from tests.backends.item_table import CASES, POINT, SAME, Case, conv, conv_case
from tests.backends.op_table import linear, norm, normal
from tests.backends.test_cpu_offline import flickering, open_lanes, until

PRECISIONS = ["fp32", "bf16", "int8"]
NAMED = {case.name: case for case in CASES}


def funnel_case(b, rng):
    """Many pixels and then many weights, with two values live in between."""
    x = conv(b, rng, item_table.photo(b, rng, (50, 46)), 64, POINT, Activation.RELU)
    x = b.window_pool(b.scale(x, activation=Activation.RELU6), Window((9, 9), (9, 9)), Pooling.MAX)
    x = conv(b, rng, conv(b, rng, x, 768, SAME, Activation.RELU), 64, POINT, residual=x)
    b.flatten(x, for_head=True)


def padding_case(activation, b, rng):
    x = b.feed((2, 3), 5)
    made = linear(b, rng, x, 9, activation), conv(b, rng, x, 9, SAME, activation)
    b.join(*(norm(b, rng, each) for each in (*made, b.scale(x, activation=activation))))


def many_readers_case(b, rng):
    x = b.feed((4, 5), 20)
    y = conv(b, rng, x, 40, SAME)
    readers = (linear(b, rng, y, 8), conv(b, rng, y, 8, POINT), conv(b, rng, y, 8, SAME, groups=2))
    b.join(*readers, norm(b, rng, y), x, b.softmax(y))


def shifted_case(b, rng):
    """Padding, residuals and groups, on values that bf16 stores less a constant."""
    x = b.conv(item_table.photo(b, rng, (5, 6)), normal(rng, 72, 3, 3, 1), None, SAME, groups=3)
    x = conv(b, rng, conv(b, rng, x, 20, SAME, Activation.SILU), 64, SAME, Activation.RELU)
    conv(b, rng, conv(b, rng, x, 64, SAME, groups=2, residual=x), 9, SAME)


def deep_case(b, rng):
    x = b.feed((5, 4), 160)
    x = conv(b, rng, x, 160, SAME, Activation.RELU, residual=x)
    conv(b, rng, x, 40, Window((3, 3), (2, 1), (3, 1, 1, 0), (2, 1)))


def head_case(b, rng):
    features = b.flatten(conv(b, rng, b.feed((2, 2), 9), 25, POINT), for_head=True)
    b.join(features, linear(b, rng, features, 11))


FUNNEL = Case("funnel", funnel_case, np.uint8)
OWN_CASES = [
    Case("shifted", shifted_case, np.uint8),
    Case("many-readers", many_readers_case),
    Case("padding-sigmoid", partial(padding_case, Activation.SIGMOID)),
    Case("padding-mish-slope", partial(padding_case, Activation.MISH_SLOPE)),
    Case("depthwise-7x7", partial(conv_case, (8, 7), 33, 33, Window((7, 7), padding=(3,) * 4), 33)),
    Case("grouped-in-lines", partial(conv_case, (4, 5), 96, 96, SAME, 24)),
    Case("grouped-1x1", partial(conv_case, (4, 5), 128, 128, POINT, 2)),
    Case("deep", deep_case),
    Case("joined-head", head_case),
]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", CASES + OWN_CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(kernels, case, precision):
    item_table.check(case, CpuBackend(precision, 3, kernels))


def pairs(most):
    return st.tuples(st.integers(1, most), st.integers(1, most))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    grid=pairs(12),
    window=st.builds(Window, pairs(3), pairs(3), st.tuples(*[st.integers(0, 2)] * 4), pairs(2)),
    channels=st.tuples(*[st.sampled_from([1, 3, 8, 16, 24, 32, 47])] * 2),
    groups=st.sampled_from([1, 1, 2, 5]),
    precision=st.sampled_from(PRECISIONS[:2]),
    kernels=st.sampled_from(_native.usable_kernels()),
)
def test_any_conv_matches_the_reference(grid, window, channels, groups, precision, kernels):
    def write(b, rng):
        x = b.feed(grid, groups * channels[0])
        b.join(
            b.flatten(conv(b, rng, x, groups * channels[1], window, groups=groups)), b.flatten(x)
        )

    case = Case("any", write)
    try:
        case.program()
    except ValueError:
        assume(False)
    item_table.check(case, CpuBackend(precision, 2, kernels), [5, 1])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("case", "count"), [(NAMED["resnet"], 5), (NAMED["vit"], 11), (NAMED["mlp"], 300)]
)
def test_a_result_depends_on_neither_its_batch_nor_the_threads(kernels, precision, case, count):
    program, batch = case.program(), case.batch(count)
    alone = CpuBackend(precision, 1, kernels).compile(program)
    want = np.concatenate([alone.run(one) for one in batch.split(1000, max_sequences=1)])
    for threads in (1, 2, 7):
        lane = CpuBackend(precision, threads, kernels).compile(program)
        np.testing.assert_array_equal(lane.run(batch), want)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_items_go_alone_through_the_early_steps_to_the_same_result(precision):
    program, batch = FUNNEL.program(), FUNNEL.batch(9)
    result, bf16 = Buffer(program.output), _native.Type.BF16
    steps = choose_buffers(program, Types(bf16, bf16), result)
    assert steps_alone(program, steps, result, group_items(program)) == 4
    lane = CpuBackend(precision, 1).compile(program)
    want = np.concatenate([lane.run(one) for one in batch.split(1000, max_sequences=1)])
    np.testing.assert_array_equal(lane.run(batch), want)


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_the_parts_of_a_cut_give_the_whole_result(name):
    program, batch, backend = NAMED[name].program(), NAMED[name].batch(19), CpuBackend("fp32", 1)
    want = backend.compile(program).run(batch)
    points = [at for at in cut_points(program) if program.ops[at - 1].out.rows is not Rows.PIXELS]
    assert points
    for at in points:
        front, back = map(backend.compile, cut(program, at))
        np.testing.assert_array_equal(back.run(batch, front.run(batch)), want)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_suspensions_change_no_bit_of_the_result(kernels, precision):
    case = NAMED["resnet"]
    online, offline, gate = open_lanes(case.program(), precision, kernels=kernels)
    batch = case.batch(2)
    want = online.run(batch)
    with flickering(gate):
        for _ in until(lambda: len(gate.yields()) >= 5):
            assert offline.run(batch).tobytes() == want.tobytes()


@pytest.mark.parametrize("activation", list(Activation)[Activation.SIGMOID.value - 1 :])
def test_an_activation_is_accurate_over_the_whole_range(kernels, activation):
    sizes = np.concatenate([np.linspace(0, 30, 600), np.geomspace(1e-20, 1e37, 400)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    builder = ItemBuilder(np.float32)
    builder.scale(builder.feed((1, 1), len(x)), activation=activation)
    lane = CpuBackend("fp32", 1, kernels).compile(builder.build())
    with np.errstate(all="ignore"):
        want = ACTIVATIONS[activation](x.astype(np.float64))
    crosses_zero = activation is Activation.MISH_SLOPE
    got = lane.run(Batch.of_items(x[None], 1))[0]
    np.testing.assert_allclose(got, want, rtol=4e-6, atol=2e-7 if crosses_zero else 1e-30)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["window-max", "conv-stem", "conv-3x3-odd", "softmax-1000"])
def test_a_nan_reaches_its_own_item_and_no_other(kernels, precision, name):
    program, batch = NAMED[name].program(), NAMED[name].batch(3)
    batch.items[1, [0, -1]] = np.nan
    result = CpuBackend(precision, 1, kernels).compile(program).run(batch)
    assert np.isnan(result).any(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("channels", [20, 32])
def test_bf16_keeps_a_small_signal_beside_a_large_constant(kernels, channels):
    def write(b, rng):
        x, flat = item_table.photo(b, rng, (8, 9)), np.full(channels, 300, np.float32)
        x = b.conv(x, normal(rng, channels, 3, 3, 3, scale=0.2), flat, SAME, Activation.RELU)
        x = b.window_pool(x, SAME, Pooling.MAX)
        weight = normal(rng, 24, 1, 1, channels)
        b.conv(x, weight, -weight.reshape(24, -1) @ flat, POINT)

    item_table.check(Case("constant", write, np.uint8), CpuBackend("bf16", 1, kernels), [2])


def test_a_batch_has_room_for_one_huge_item_on_each_thread():
    builder = ItemBuilder(np.float32)
    builder.feed((1024, 1024), 12)
    program = builder.build()
    online, offline, _ = open_lanes(program)
    assert online.max_tokens == offline.max_tokens == 2 * program.max_length


def test_an_image_takes_no_more_of_the_arena_than_its_numbers():
    program, f32 = NAMED["vit"].program(), _native.Type.F32
    feed = choose_buffers(program, Types(f32, f32), Buffer(program.output))[0]
    assert sum(b.bytes_of(program, 1) for b in feed.outputs) < 1.05 * 4 * program.form.size
