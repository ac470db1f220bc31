"""The cuda back end with no GPU: its kernels in Triton's interpreter, and compiled for Hopper."""

import os
from itertools import pairwise

import pytest

pytest.importorskip("triton")

import torch

from crosslane.backends.base import Lane
from crosslane.backends.cuda.kernels.linear import Cublas, Operands, Tiles, candidates
from crosslane.backends.cuda.lowering import Slicing, Span, flops_per_row
from crosslane.backends.cuda.staging import Bucket, bucket_size
from crosslane.backends.cuda.tuning import is_right
from crosslane.program import Activation
from crosslane.program.cuts import cut, front_cut, tail_cut
from tests.backends import op_table, paged_table
from tests.backends.compiling import lines_from, on_host
from tests.backends.pretend_gpu import choose as large_tiles
from tests.backends.pretend_gpu import pretend

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="there is a GPU, which runs these for real"
)


class InterpretedLane(Lane):
    def __init__(self, program, precision, max_tokens):
        super().__init__(program, max_tokens, max_tokens)
        self._lowered, self._port = on_host(program, precision, self.max_tokens)
        self._span = Span.of(program)

    def _forward(self, batch, rows, port):
        bucket = Bucket(bucket_size(batch.token_count))
        ends = self._port.ends(bucket, mapped=True)
        launches = self._lowered.launches(self._span, bucket, *ends, large_tiles)

        def execute(*_):
            for launch in launches:
                launch()
            return 0, 0, 0

        return self._port.runner(bucket, True, execute)(batch, rows)

    def _release(self):
        pass


class InterpretedBackend:
    def __init__(self, precision):
        self.precision = precision

    def compile(self, program, max_tokens=None):
        return InterpretedLane(program, self.precision, max_tokens)


# Not bf16, whose dot product the interpreter gets wrong.
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")  # dead rows
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", op_table.CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(case, precision):
    is_slow = case.name.startswith(("decoder", "rope", "rms", "lookup"))
    shapes = [(3, 9)] if is_slow else [(70, 1, 33), (3, 9)]
    op_table.check(case, InterpretedBackend(precision), shapes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("case", paged_table.CASES[1:3], ids=lambda case: case.name)
def test_paged_attention_matches_the_reference(case, monkeypatch):
    paged_table.check(case, pretend(monkeypatch, "fp16"), [(66, 2), (1, 0)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("choose", [front_cut, tail_cut])
@pytest.mark.parametrize("case", op_table.CASES[-3:-1], ids=lambda case: case.name)
def test_rows_go_out_of_one_part_and_into_the_next(case, choose):
    program, batch = case.program(), case.batch((20, 3))
    first, second = (InterpretedLane(p, "fp16", 32) for p in cut(program, choose(program)))
    op_table.assert_rows_match(second.run(batch, first.run(batch)), case, (20, 3), "fp16")


def operands(rows):
    torch.manual_seed(0)
    out, x, weight, bias = (
        torch.randn(shape).half() for shape in [(rows, 136), (rows, 72), (136, 72), (136,)]
    )
    return Operands(out, x, weight / 8, bias, Activation.GELU)


@pytest.mark.parametrize("rows", [16, 80, 1040])
def test_every_linear_candidate_is_right(rows):
    o = operands(rows)
    for candidate in [*candidates(o), Tiles(128, 128, 64, 4, 3, tma=True)]:
        assert is_right(candidate.bind(o), o), candidate


def test_a_wrong_or_partial_candidate_is_rejected():
    o = operands(256)
    right = Cublas().bind(o)
    assert not is_right(lambda: (right(), o.out.mul_(1.01)), o)
    assert not is_right(lambda: (right(), o.out[128].fill_(torch.nan)), o)


def test_every_kernel_compiles_for_hopper():
    lines = lines_from("tests.backends.compile_for_hopper")
    on_tensor_cores = {line.split()[0] for line in lines if "wgmma" in line}
    in_gluon = {"_handover", "_linear_and_norm", "_mlp_and_norm", "_turns"}
    assert on_tensor_cores == {
        *("_attend", "_attention", "_implicit", "_matmul", "_plain", "_tma"), *in_gluon
    }  # fmt: skip
    multiply_fp8, saturate = (
        {line.split()[0] for line in lines if word in line} for word in ("e4m3", "satfinite")
    )
    assert multiply_fp8 >= {"_handover", "_linear_and_norm", "_tma", "_turns"}
    assert saturate == {"_attention", "_linear_and_norm", "_norm", "_plain", "_turns"}


def test_what_tuning_tries_is_compiled_ahead_of_it():
    ahead, later = map(int, lines_from("tests.backends.compile_ahead"))
    assert (ahead > 3, later) == (True, 0)


@pytest.mark.parametrize("tokens", [16, 256, 4096])
def test_no_slice_of_an_offline_pass_is_much_longer_than_its_longest_op(tokens):
    program, bucket = op_table.CASES[-2].program(), Bucket(tokens)
    lowered, port = on_host(program, "fp16", 4096)
    flops = [flops_per_row(op) * tokens for op in program.ops]
    slicing = Slicing(max(flops) * 4096 / tokens, checkpoint := object(), end := object())
    lowered._steps = {op.out: lambda *_, n=n: [n] for op, n in zip(program.ops, flops, strict=True)}
    ends = port.ends(bucket, mapped=True)
    launches = lowered.launches(Span.of(program), bucket, *ends, None, slicing)
    assert (launches[0], launches[-1]) == (checkpoint, end)
    slices = []
    for launch in launches:
        if launch is checkpoint:
            slices.append(0)
        elif isinstance(launch, int):
            slices[-1] += launch
    assert sum(slices) == sum(flops)
    assert all(each <= slicing.flops / 2 or each in flops for each in slices)
    assert all(a + b > slicing.flops / 2 for a, b in pairwise(slices))
