"""A split Program gives what the whole one does, over several steps of a cache."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.backends.cpu.backend import CpuBackend
from crosslane.backends.reference import ReferenceBackend
from crosslane.program import (
    Activation,
    Attention,
    Builder,
    Format,
    Linear,
    Slab,
    Step,
    Stored,
    Stretch,
)
from crosslane.program.splits import by_layers, by_rows, layer_count

WORDS, WIDTH, LAYERS = 70, 256, 3
# Where a block has its fp16 scales. Any bytes will do for the rest.
SCALES = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
STEPS = [
    Step.through([Stretch(range(40), 0, [2, 0], 40), Stretch([5, 6], 0, [1], 1)]),
    Step.through([Stretch([7, 8, 9], 2, [1], 0)]),
    Step.through([Stretch([3], 5, [1], 1), Stretch([4], 40, [2, 0], 1)]),
]


def matrix(random, format_, rows, width):
    if format_ is Format.F32:
        return Stored.of(random.normal(0, width**-0.5, (rows, width)))
    shape = rows, width // format_.block_weights, format_.block_bytes
    blocks = random.integers(0, 256, shape, np.uint8)

    def scaled(scale):
        for at in SCALES[format_.name]:
            blocks[:, :, at : at + 2] = np.array([scale], np.float16).view(np.uint8)
        return Stored.of(blocks.reshape(rows, -1), format_)

    return scaled(width**-0.5 / scaled(1).floats().std())


def decoder(format_=Format.F32, kv_heads=4, group=2, inner=768, layers=LAYERS):
    random, builder = np.random.default_rng(0), Builder(64, paged=True)
    heads = kv_heads * group

    def vector(width, mean=0.0):
        return random.normal(mean, 0.1, width).astype(np.float32)

    def norm(x):
        return builder.rms_norm(x, vector(WIDTH, 1), 1e-5)

    def linear(x, *rows, **options):
        weight = Stored.stacked(*(matrix(random, format_, count, x.width) for count in rows))
        return builder.linear(x, weight, vector(sum(rows)), **options)

    x = builder.lookup(matrix(random, format_, WORDS, WIDTH))
    for _ in range(layers):
        y = linear(norm(x), 64 * heads, 64 * kv_heads, 64 * kv_heads)
        turns = 100 ** -np.linspace(0, 1, 32, dtype=np.float32)
        y = builder.rope(y, heads, kv_heads, turns, 1.0, vector((2, 64), 1), 1e-5)
        y = builder.attention(y, heads, 0.125, kv_heads=kv_heads, behind=30, ahead=0)
        x = linear(y, WIDTH, residual=x)
        y = norm(x)
        y = linear(y, inner, gate=linear(y, inner, activation=Activation.SILU))
        x = linear(y, WIDTH, residual=x)
    linear(norm(builder.pick(x)), WORDS)
    return builder.build()


def logits(stages, backends):
    lanes = [[backends[d].compile_paged(part, 3, 64) for d, part in stage] for stage in stages]
    results = []
    for step in STEPS:
        rows = None
        for stage in lanes:
            rows = sum(lane.run(step, rows) for lane in stage)
        results.append(rows)
    for stage in lanes:
        for lane in stage:
            lane.close()
    return np.concatenate(results)


@pytest.fixture(params=["reference", "cpu"])
def backends(request):
    if request.param == "reference":
        return [ReferenceBackend() for _ in range(3)]
    return [CpuBackend("fp32", 1) for _ in range(3)]


def assert_equals_whole(program, stages, backends):
    whole, split = logits([[(0, program)]], backends), logits(stages, backends)
    assert whole.shape == (43, WORDS)
    # Quantized kernels round their inputs to 8 bits, where a last-place difference can tip a value.
    rounds = program.is_quantized and backends[0].device == "cpu"
    np.testing.assert_allclose(split, whole, atol=(0.1 if rounds else 2e-4) * whole.std(), rtol=0)


def linears(stages):
    parts = (part for stage in stages for _, part in stage)
    return [op for part in parts for op in part.ops if isinstance(op, Linear)]


@pytest.mark.parametrize("format_", Format)
def test_a_row_split_equals_the_whole_and_keeps_its_format(format_, backends):
    program = decoder(format_, layers=2)
    stages = by_rows(program, [1, 1.5])
    assert [len(stage) for stage in stages] == [1, 2, 2, 2, 2, 1]
    assert {slab.format for op in linears(stages) for slab in op.weight.slabs} == {format_}
    assert_equals_whole(program, stages, backends)


@pytest.mark.parametrize(
    ("shares", "shape"),
    [
        ([1, 2, 1], {}),
        ([0, 1, 1], {"kv_heads": 3, "group": 3, "inner": 100}),
        ([1, 9], {"kv_heads": 1, "group": 4}),
        ([1, 1], {"inner": 20}),
    ],
)
def test_uneven_row_splits_equal_the_whole(shares, shape, backends):
    program = decoder(**shape)
    assert_equals_whole(program, by_rows(program, shares), backends)


@pytest.mark.parametrize("format_", [Format.F32, Format.Q4_0])
@pytest.mark.parametrize("first", range(LAYERS + 1))
def test_a_layer_split_equals_the_whole(format_, first, backends):
    program = decoder(format_)
    stages, layers = by_layers(program, first), [0, 0]
    for ((device, part),) in stages:
        layers[device] += sum(isinstance(op, Attention) for op in part.ops)
    assert layers == [first, LAYERS - first]
    assert len(stages) == (2 if 0 < first < LAYERS else 1)
    assert_equals_whole(program, stages, backends)


def test_a_share_that_rounds_to_nothing_leaves_one_stage():
    program = decoder()
    (((device, part),),) = by_rows(program, [0.001, 1])
    assert (device, part.ops) == (1, program.ops)


def test_splitting_reads_no_weight():
    def unread(op):
        slabs = (Slab(s.format, s.rows, s.width, pytest.fail) for s in op.weight.slabs)
        return replace(op, weight=Stored(tuple(slabs)))

    program = decoder(Format.Q8_0)
    ops = tuple(unread(op) if isinstance(op, Linear) else op for op in program.ops)
    assert len(by_rows(replace(program, ops=ops), [1, 1])) == 2 + 2 * LAYERS


ONE_LAYER = decoder(layers=1)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(0, 1e308), min_size=1, max_size=5).filter(any))
def test_each_device_gets_its_share_to_within_a_step(shares):
    stages = by_rows(ONE_LAYER, shares)
    assert sum(op.weight.size for op in linears(stages)) == sum(
        op.weight.size for op in linears([[(0, ONE_LAYER)]])
    )
    heads, inner = np.zeros((2, len(shares)))
    for device, part in (part for stage in stages for part in stage):
        heads[device] += part.cached_width / 128
        inner[device] += sum(op.out.width for op in linears([[(0, part)]]) if op.gate) / 32
    due = np.array(shares) / max(shares)
    due /= due.sum()
    assert np.abs(heads - 4 * due).max() < 1
    assert np.abs(inner - 24 * due).max() < 1


@pytest.mark.parametrize("shares", [[], [0, 0], [1, -1], [1, math.nan], [1, math.inf]])
def test_senseless_shares_are_refused(shares):
    with pytest.raises(ValueError, match="proportions"):
        by_rows(ONE_LAYER, shares)


def test_only_a_decoder_is_split_and_only_within_its_layers():
    assert layer_count(decoder()) == LAYERS
    with pytest.raises(ValueError, match="2 layers of 1"):
        by_layers(ONE_LAYER, 2)
    with pytest.raises(ValueError, match="paged decoder"):
        layer_count(replace(ONE_LAYER, ops=ONE_LAYER.ops[:1] + ONE_LAYER.ops[2:]))
