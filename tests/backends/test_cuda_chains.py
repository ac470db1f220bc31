"""Linears that are fused with the Norm after them: which are, where they lie, and their results."""

import os
from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("triton")

import torch
from torch.nn import functional

from crosslane.backends import open_backends
from crosslane.backends.cuda import capabilities, chains, lanes
from crosslane.backends.cuda.kernels import chain, linear
from crosslane.backends.cuda.kernels.fp8_linear import FP8
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.lowering import Slicing, Span, flops_per_row
from crosslane.backends.cuda.own.calls import Own
from crosslane.backends.cuda.staging import Bucket
from crosslane.backends.cuda.tuning import is_right
from crosslane.program import Activation, Batch
from tests.backends import fp8_model, op_table
from tests.backends.compiling import on_host
from tests.backends.op_table import Case, embed, encoder_case, norm
from tests.backends.pretend_gpu import choose as large_tiles
from tests.backends.pretend_gpu import pretend
from tests.backends.test_cuda_teams import GPUS, operands, skip_without_hopper, worst_row

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="there is a GPU, which runs these for real"
)

NARROW = Case("encoder-128", partial(encoder_case, 128, 2))
MINILM = Case("encoder-384", partial(encoder_case, 384, 12))
BULK = Bucket(chains.LEAST_ROWS)


def lengths_of_chains(case, precision="fp16", bucket=BULK):
    return [len(values) for values in Layout(case.program(), precision, bucket).chains]


def test_a_narrow_fp16_encoder_has_chains_in_bulk():
    assert lengths_of_chains(MINILM) == [2, 3, 2, 3]
    assert lengths_of_chains(MINILM, "fp8") == [2, 2, 2, 2]
    assert lengths_of_chains(MINILM, "bf16") == lengths_of_chains(MINILM, "fp32") == []
    assert lengths_of_chains(MINILM, bucket=Bucket(8192)) == []
    assert lengths_of_chains(Case("wide", partial(encoder_case, 512, 2))) == []


def mlp(b, rng, hidden=256, last=Activation.NONE, adds="x", rereads=None):
    other = embed(b, rng, 128)
    x = norm(b, rng, other)
    values = {"x": x, "other": other, "hidden": op_table.linear(b, rng, x, hidden, Activation.GELU)}
    values["y"] = op_table.linear(b, rng, values["hidden"], 128, last)
    out = norm(b, rng, values["y"], values.get(adds))
    if rereads:
        norm(b, rng, op_table.linear(b, rng, values[rereads], 128, Activation.RELU), out)


@pytest.mark.parametrize(
    ("how", "lengths"),
    [
        ({}, [3]),
        ({"hidden": 272}, [2]),
        ({"adds": "other"}, [2]),
        ({"rereads": "hidden"}, [2]),
        ({"rereads": "y"}, []),
        ({"hidden": 260}, []),
        ({"adds": None}, []),
        ({"last": Activation.RELU}, []),
    ],
    ids=str,
)
def test_a_chain_has_only_what_the_kernels_can_do_and_no_other_op_reads(how, lengths):
    assert lengths_of_chains(Case("mlp", partial(mlp, **how))) == lengths


def chains_offered(
    monkeypatch, gpu="hopper", precision="fp16", bucket=BULK, ops=None, own=None, slicing=None
):
    """The operands that a pass asks a choice for."""
    monkeypatch.setattr(capabilities, "of", lambda _: GPUS[gpu])
    program, asked = MINILM.program(), []
    lowered, port = on_host(program, precision, BULK.tokens)
    if own:
        monkeypatch.setattr(lowered._contest, "choose", own)

    def choose(o):
        asked.append(o)
        return o.candidates()[0]

    span = replace(Span.of(program), values=Span.of(program).values[:ops])
    lowered.launches(span, bucket, *port.ends(bucket, mapped=True), choose, slicing)
    return [o for o in asked if isinstance(o, chain.Operands)]


@pytest.mark.parametrize("gpu", GPUS)
def test_only_hopper_is_offered_them(gpu, monkeypatch):
    assert len(chains_offered(monkeypatch, gpu)) == (4 if gpu == "hopper" else 0)


def test_a_small_batch_is_not_fused(monkeypatch):
    assert chains_offered(monkeypatch, bucket=Bucket(256)) == []


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_a_chain_writes_over_nothing_that_it_reads(precision, monkeypatch):
    for o in chains_offered(monkeypatch, precision=precision):
        for written in filter(lambda each: each is not None, (o.out, o.narrow)):
            for read in (o.residual, o.x):
                low, high = sorted((written, read), key=torch.Tensor.data_ptr)
                assert low.data_ptr() + low.nbytes <= high.data_ptr()


def test_a_chain_is_not_fused_across_a_slice_or_the_end_of_a_span(monkeypatch):
    longest = max(map(flops_per_row, MINILM.program().ops)) * BULK.tokens
    offered = chains_offered(monkeypatch, slicing=Slicing(longest, object(), object()))
    assert [len(o.linears) for o in offered] == [1, 1]
    assert [len(o.linears) for o in chains_offered(monkeypatch, ops=8)] == [1]


def test_a_linear_that_a_users_kernel_wins_is_not_fused(monkeypatch):
    bound = []
    monkeypatch.setattr(Own, "bind", lambda _, o: bound.append(o))

    def contest(choose, o):
        return Own(None) if o.activation is Activation.GELU else choose(o)

    assert [len(o.linears) for o in chains_offered(monkeypatch, own=contest)] == [1, 1]
    assert len(bound) == 2


@interpreted
def test_a_lane_with_chains_matches_the_reference(monkeypatch):
    backend, asked = pretend(monkeypatch, "fp16"), []
    monkeypatch.setattr(chains, "LEAST_ROWS", 16)
    monkeypatch.setattr(capabilities, "of", lambda _: capabilities.Capabilities(warp_groups=True))
    monkeypatch.setattr(lanes, "choose", lambda o: asked.append(type(o)) or large_tiles(o))
    op_table.check(NARROW, backend, [(20, 3)])
    assert asked.count(chain.Operands) == 4


def chain_operands(device, rows, widths, dtype, narrow):
    """With a guard of 16 rows after each output."""
    empty = partial(torch.empty, device=device)
    width, half = widths[-1], torch.float16
    linears = [operands(device, rows, *widths[-2:], dtype, half)]
    residual = empty(rows, width, dtype=half)
    if len(widths) == 3:
        up = operands(device, rows, *widths[:2], half, half, Activation.GELU)
        linears, residual = [up, replace(linears[0], x=up.out)], up.x
    out, copy = (empty(rows + 16, width, dtype=each).fill_(torch.nan) for each in (half, FP8))
    o = chain.Operands(
        tuple(linears), (linear.Tiles(64, 128, 128, 4, 2),) * len(linears), out[:rows], residual,
        empty(width), empty(width), 1e-5, copy[:rows] if narrow else None,
    )  # fmt: skip
    return o.randomized(torch.Generator(device).manual_seed(0)), (out[rows:], copy[rows:])


@interpreted
@pytest.mark.parametrize(
    ("widths", "dtype", "narrow"),
    [
        ((128, 64, 128), torch.float16, False),
        ((64, 128), torch.float16, True),
        ((64, 128), FP8, False),
    ],
    ids=str,
)
def test_tuning_tells_a_right_chain_from_a_wrong_one(widths, dtype, narrow, monkeypatch):
    fp8_model.mend_interpreter(monkeypatch)
    o, _ = chain_operands("cpu", 80, widths, dtype, narrow)
    assert is_right(chain.Apart().bind(o), o)
    assert not is_right(chain.Apart().bind(replace(o, residual=o.residual * 0.8)), o)
    if narrow:
        assert not is_right(chain.Apart().bind(replace(o, factor=1.1 * o.factor)), o)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("widths", "dtype", "narrow"),
    [
        ((384, 1536, 384), torch.float16, False),
        ((256, 192, 256), torch.float16, True),
        ((128, 64, 128), torch.float16, False),
        ((400, 384), torch.float16, True),
        ((1536, 384), FP8, False),
    ],
    ids=str,
)
def test_every_candidate_gives_every_row_and_no_more(widths, dtype, narrow):
    skip_without_hopper()
    for rows in (40016, 144):
        o, guards = chain_operands("cuda", rows, widths, dtype, narrow)
        y = o.x.float()
        for each in o.linears:
            y = y @ each.weight.float().T * (each.before if dtype == FP8 else 1) + each.bias
            y = functional.gelu(y) if each.activation is Activation.GELU else y
        want = functional.layer_norm(y + o.residual, o.gain.shape, o.gain, o.shift)
        for candidate in o.candidates() * 10:  # a race may not show at once
            assert is_right(candidate.bind(o), o), candidate
            assert worst_row(o.out, want) < 3e-3, candidate
            assert not narrow or worst_row(o.narrow, want * o.factor) < 6e-2, candidate
        assert all(guard.float().isnan().all() for guard in guards)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_a_fused_encoder_matches_the_reference(precision, monkeypatch):
    skip_without_hopper()
    monkeypatch.setattr(lanes, "choose", lambda o: o.candidates()[-1])
    lengths, repeats = (160, 131, 7, 64), 35
    program, few = MINILM.program(), MINILM.batch(lengths)
    in_fp8 = precision == "fp8"
    want = torch.tensor(fp8_model.values_of(program, few, in_fp8)[program.output])
    batch = Batch.of([ids.tolist() for ids in torch.tensor(few.tokens[0]).split(lengths)] * repeats)
    batch.tokens[1] = [*few.tokens[1]] * repeats
    lane = open_backends("cuda", precision)[0].compile(program, batch.token_count)
    got = torch.tensor(lane.run(batch))
    lane.close()
    assert worst_row(got, want.repeat(repeats, 1)) < (2e-2 if in_fp8 else 4e-3)
