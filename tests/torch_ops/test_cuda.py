"""What holds only on the path for CUDA tensors."""

import os
import subprocess
import sys

import pytest
import torch

import crosslane.torch as ct
from crosslane.backends.cuda.kernels.eager import list_tiles
from crosslane.errors import InputError
from tests.torch_ops.table import THEIRS, TOLERANCES, Case, Draws, each_case
from tests.torch_ops.test_library import network, network_inputs

on_triton = pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
LARGE = [
    Case("linear", lambda o, r: o.linear(r(2050, 256), r(520, 256), r(520), residual=r(2050, 520))),
    Case("linear-unaligned", lambda o, r: o.linear(r(131073)[1:].view(2048, 64), r(128, 64))),
    Case("attention", lambda o, r: o.attention(r(900, 768), r.offsets(0, 513, 520, 900), 2)),
    Case("attention-wide", lambda o, r: o.attention(r(300, 768), r.offsets(0, 300), 1)),
    Case("conv", lambda o, r: o.conv2d(r(8, 64, 28, 28), r(128, 64, 3, 3), r(128), padding=1)),
    Case("layer_norm", lambda o, r: o.layer_norm(r(3, 20000), [20000])),
    Case("sum", lambda o, r: o.sum(r(5_000_001, size=0.01).abs())),
    Case("sum-rows", lambda o, r: o.sum(r(4096, 768), 1)),
    Case("sum-columns", lambda o, r: o.sum(r(4096, 768), 0)),
]


@on_triton
def test_tiles_stay_inside_whatever_the_offsets(device):
    random = torch.Generator().manual_seed(0)
    for largest in (120, 120, 120, 2**62):
        offsets = torch.randint(-largest // 4, largest, (9,), generator=random).to(device)
        tiles = torch.full((3, 9 + 100 // 16), -1, dtype=torch.int32, device=device)
        list_tiles(tiles, tiles.new_empty(4), offsets, 100, 16)()
        begin, end, first = tiles
        assert ((begin >= 0) & (begin <= first) & (first <= end) & (end <= 100)).all()


@on_triton
def test_many_sequences_most_of_them_empty(device):
    ends = torch.randint(0, 270, (12,), generator=torch.Generator().manual_seed(0)).sort()[0]
    case = Case(
        "", lambda o, r: o.attention(r(270, 48), r.offsets(*[0] * 125, *ends.tolist(), 270), 1)
    )
    case.check(torch.float32, device)


@on_triton
def test_too_wide_a_norm_is_refused(device):
    with pytest.raises(InputError, match="at most 65536"):
        ct.layer_norm(torch.zeros(65537, device=device), 65537)


@on_triton
def test_more_groups_than_a_grid_has_room_for_are_refused(device):
    x = torch.zeros(2**16, 2, 1, 1, device=device)
    with pytest.raises(InputError, match="at most 65535"):
        ct.conv2d(x.view(1, -1, 1, 1), x, groups=2**16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@each_case(LARGE)
def test_large(case, dtype):
    case.check(dtype, "cuda")


@pytest.mark.gpu
def test_a_graph_captures_every_op_and_replays_on_new_data():
    inputs, graph = network_inputs(3, "cuda"), torch.cuda.CUDAGraph()
    network(ct, *inputs)  # compiles the kernels
    with torch.cuda.graph(graph):
        y = network(ct, *inputs)
    inputs[0].neg_()
    inputs[3][1] = 7
    graph.replay()
    torch.testing.assert_close(y.cpu(), network(THEIRS, *(each.cpu() for each in inputs)))


@pytest.mark.gpu
def test_a_sum_is_the_same_every_time():
    x = Draws(device="cuda")(1 << 23)
    assert len({float(ct.sum(x)) for _ in range(20)}) == 1


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(InputError, match="weight is on cpu"):
        ct.linear(torch.zeros(2, 3, device="cuda"), torch.zeros(4, 3))


def test_the_kernels_compile_for_hopper_and_a_sum_has_wide_loads():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.torch_ops.compile_for_hopper"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert {"_list_tiles", "_attention", "_norm"} <= {line.split()[0] for line in lines}
    assert {line for line in lines if line.startswith("_sum")} == {"_sum wide"}
