"""What is chosen only for a GPU, on a device that is described as the least GPU that we take."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from crosslane.backends.sycl import discovery, lowering
from crosslane.backends.sycl.backend import SyclBackend
from crosslane.backends.sycl.lowering import Winner
from crosslane.errors import DeviceError
from crosslane.program import Format
from crosslane.server.record import Record
from crosslane.server.replies import result_headers
from tests.backends import op_table, paged_table
from tests.backends.op_table import Case, attention_case, quantized_case

CASES = [
    *(case for case in op_table.CASES if case.name.startswith(("attention", "linear", "encoder"))),
    Case("attention-of-16-queries", partial(attention_case, 1, 160, True)),
    Case("linear-of-uneven-parts", partial(quantized_case, 1184, [(75, Format.Q8_0)])),
]


@pytest.fixture
def facts(device, monkeypatch):
    """The runtime's first device, as a GPU, and then as a CPU."""
    real = discovery.all_facts()[0]
    both = [replace(real, is_cpu=False, local_bytes=32 << 10), replace(real, is_cpu=True)]
    monkeypatch.setattr(discovery, "all_facts", lambda: both)
    return both


@pytest.fixture(params=["fp32", "fp16"])
def gpu(request, device, facts, monkeypatch):
    monkeypatch.setattr(lowering, "WINNER", Winner.OURS)
    return SyclBackend(device, request.param)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_matches_the_reference(gpu, case):
    op_table.check(case, gpu)


@pytest.mark.parametrize("case", paged_table.CASES[-3:], ids=lambda case: case.name)
def test_a_decoders_steps_match_the_reference(gpu, case):
    paged_table.check(case, gpu)


def test_the_description_reaches_the_kernels(device, facts):
    """A GPU sums a row in more parts, so its last bits differ."""
    case = CASES[-1]
    on_gpu = SyclBackend(device, "fp32").compile(case.program()).run(case.batch((4,)))
    facts.reverse()
    on_cpu = SyclBackend(device, "fp32").compile(case.program()).run(case.batch((4,)))
    assert not np.array_equal(on_gpu, on_cpu)


def test_a_head_too_wide_for_local_memory_is_refused(gpu):
    with pytest.raises(DeviceError, match=r"heads of 192 do not fit.*use the cpu"):
        gpu.compile(Case("wide", partial(attention_case, 1, 192, False)).program())


@pytest.mark.parametrize(
    ("lane", "kind"),
    [
        *((lane, b"gpu") for lane in ("sycl:0", "cpu+sycl:0", "sycl:1+sycl:0", "cuda:0")),
        *((lane, b"cpu") for lane in ("sycl:1", "sycl:1+cpu", "cpu", "")),
    ],
)
def test_the_server_says_whether_a_gpu_computed(facts, lane, kind):
    headers = dict(result_headers(Record("1", "/embed", 0.0, lane=lane)))
    assert headers[b"x-compute-type"] == kind + b"+optimized"
