"""The op table on every instruction set, and what the cpu back end promises beyond it."""

from functools import partial

import numpy as np
import pytest

from crosslane.backends.cpu.backend import CpuBackend
from crosslane.program import Builder, Linear
from tests.backends import op_table
from tests.backends.op_table import CASES

PRECISIONS = ["fp32", "bf16", "int8"]
ENCODER = CASES[-1]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(kernels, case, precision):
    # Three threads: the first shape runs as groups, and the others as a team.
    op_table.check(case, CpuBackend(precision, 3, kernels))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_result_depends_on_neither_its_batch_nor_the_threads(kernels, precision):
    batch = ENCODER.batch((160, 7, 33, 1, 90, 150, 64, 2, 140))
    alone = CpuBackend(precision, 1, kernels).compile(ENCODER.program())
    want = np.concatenate([alone.run(one) for one in batch.split(1000, max_sequences=1)])
    for threads in (1, 2, 5, 16):
        lane = CpuBackend(precision, threads, kernels).compile(ENCODER.program())
        np.testing.assert_array_equal(lane.run(batch), want)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("heads", [4, 5, 6])
def test_a_query_gets_the_same_result_as_in_bulk(kernels, precision, heads):
    # Some of these teams can share out whole heads, and so do not wait before attention.
    case = op_table.Case("heads", partial(op_table.encoder_case, 192, heads))
    batch = case.batch((16, 3, 20, 9, 33, 1, 30, 40))
    want = CpuBackend(precision, 1, kernels).compile(case.program()).run(batch)
    for threads in (2, 3, 4, 16):
        lane = CpuBackend(precision, threads, kernels).compile(case.program())
        np.testing.assert_array_equal(np.concatenate([*map(lane.run, batch.split(48, 3))]), want)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("layer", range(4))
def test_a_nan_weight_reaches_the_result(kernels, precision, layer):
    program = ENCODER.program()
    [op for op in program.ops if isinstance(op, Linear)][layer].weight[5, 5] = np.nan
    result = CpuBackend(precision, 2, kernels).compile(program).run(ENCODER.batch((9, 20)))
    assert np.isnan(result).all()


def test_a_nan_with_a_full_payload_survives_rounding(kernels):
    program = ENCODER.program()
    up = [op for op in program.ops if isinstance(op, Linear)][2]
    up.bias.view(np.uint32)[5] = 0x7FFFFFFF  # the NaN that NVIDIA's GPUs write
    result = CpuBackend("bf16", 2, kernels).compile(program).run(ENCODER.batch((9,)))
    assert np.isnan(result).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("behind", [None, 20])
@pytest.mark.parametrize("shift", [-4096, -100, -44, -32, 32, 44, 100, 4096])
def test_attention_takes_scores_of_any_size(kernels, precision, behind, shift):
    def write(builder, rng):
        words = op_table.normal(rng, op_table.VOCABULARY, 96)
        positions = np.zeros((op_table.MAX_LENGTH, 96), np.float32)
        words[:, [0, 32]] = 0, 8
        positions[40:70:3, 0] = shift  # is added to every score of these queries
        qkv = builder.embed(words, positions, np.zeros((2, 96), np.float32))
        builder.attention(qkv, 1, 1 / 8, behind=behind)

    case = op_table.Case("shifted", write, least_tolerance=1e-6 * abs(shift))
    op_table.check(case, CpuBackend(precision, 1, kernels), [(130, 41, 9)])


def test_a_norm_keeps_a_residual_that_is_read_again(kernels):
    def write(builder, rng):
        x = op_table.embed(builder, rng, 50)
        first = op_table.norm(builder, rng, op_table.linear(builder, rng, x, 50), x)
        second = op_table.norm(builder, rng, first, x)
        op_table.norm(builder, rng, op_table.norm(builder, rng, second, second), first)

    op_table.check(op_table.Case("residuals", write), CpuBackend("fp32", 3, kernels))


def test_int8_sums_do_not_saturate(kernels):
    x = np.float32(np.arange(64) > 0)  # all but one of its codes are 255
    signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1
    weight = np.tile(np.float32([*signs, *(signs > 0), *-1.0 * (signs > 0)]), 8)
    builder = Builder(op_table.MAX_LENGTH)
    tables = (np.tile(x / 3, (rows, 1)) for rows in (op_table.VOCABULARY, 160, 2))
    builder.linear(builder.embed(*tables), weight)
    result = CpuBackend("int8", 1, kernels).compile(builder.build()).run(ENCODER.batch((5,)))
    np.testing.assert_allclose(result, np.tile(weight @ x, (5, 1)), rtol=0.02, atol=0.01)
