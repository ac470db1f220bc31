"""Other machines, which Intel's CPU runtime imitates in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from crosslane.backends.sycl.discovery import all_facts
from tests.tiny_decoders import save_decoder

ROOT = Path(__file__).parents[2]

_TWO_DEVICES = """
import sys
import numpy as np
import crosslane

decoder, encoder, text = *sys.argv[1:], "the cat sat on the mat, and the dog runs fast"
with crosslane.load(decoder, "reference") as model:
    want = model.logprobs(text)
for device, split in [
    ("sycl:0,sycl:1", {"shares": [1, 1]}),
    ("sycl:0,sycl:1", {"gpu_layers": 1}),
    ("sycl:1,cpu", {"gpu_layers": 1}),
]:
    with crosslane.load(decoder, device, "fp32", cache="1MiB", **split) as model:
        assert [lane.device for lane in model.status().lanes] == device.split(","), split
        np.testing.assert_allclose(model.logprobs(text), want, atol=1e-3)

with crosslane.load(encoder, "reference") as model:
    want = model.embed([text])
for plan in ("sycl:1", "cpu+sycl:0", "sycl:1+cpu"):
    with crosslane.load(encoder, "sycl:0,sycl:1,cpu", "fp32", plan=plan) as model:
        np.testing.assert_allclose(model.embed([text]), want, atol=1e-4)
"""

# It stands in for the function through which SYCL submits a graph to any driver.
_REFUSE_GRAPHS = """
#include <stdio.h>
int urEnqueueCommandBufferExp(void) {
  puts("refused");
  return 40;  // UR_RESULT_ERROR_OUT_OF_RESOURCES
}
"""

_REPEAT_A_SHAPE = """
from crosslane.backends import open_backends
from tests.backends import op_table

(backend,) = open_backends("sycl", "fp32")
op_table.check(op_table.CASES[-1], backend, [(9, 5, 2), (2, 9, 5)] * 4)
"""


@pytest.fixture
def runtime(device):
    """The path of its library."""
    maps = Path("/proc/self/maps").read_text().split()
    path = next((word for word in maps if "/libintelocl.so" in word), None)
    if path is None or not all_facts()[0].is_cpu:
        pytest.skip("needs Intel's CPU runtime as the first SYCL device")
    return path


def test_splits_and_plans_span_two_devices(runtime, tmp_path, tiny):
    for name in "ab":  # a driver that is listed twice gives two devices, each with its own context
        (tmp_path / f"{name}.icd").write_text(runtime)
    command = [sys.executable, "-c", _TWO_DEVICES, save_decoder(tmp_path / "decoder"), tiny()]
    subprocess.run(command, env=os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}, check=True)


def test_the_kernels_need_no_more_than_avx2(runtime, tmp_path):
    """Sub-groups are then half as wide. Only the kernels' code shows that the runtime obeyed."""
    settings = {
        "CL_CONFIG_CPU_TARGET_ARCH": "core-avx2",
        "CL_CONFIG_DUMP_ASM": "true",
        "CL_CONFIG_DUMP_FILE_NAME_PREFIX": str(tmp_path / "kernel"),
        "REQUIRE_SYCL": "1",
    }
    chosen = "test_op_matches and fp32 and (encoder or decoder)"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/sycl/test_ops.py", "-k", chosen],
        env=os.environ | settings,
        cwd=ROOT,
        check=True,
    )
    code = "".join(path.read_text() for path in tmp_path.glob("kernel*.s"))
    assert set(re.findall(r"%([yz]mm)", code)) == {"ymm"}


def test_a_lane_goes_on_without_graphs_if_one_fails(device, tmp_path):
    if not all_facts()[0].has_graphs:
        pytest.skip(f"{device.name} has no graphs")
    source, shim = tmp_path / "refuse.c", tmp_path / "refuse.so"
    source.write_text(_REFUSE_GRAPHS)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source], check=True)
    command, env = [sys.executable, "-c", _REPEAT_A_SHAPE], os.environ | {"LD_PRELOAD": str(shim)}
    assert subprocess.check_output(command, env=env, cwd=ROOT, text=True) == "refused\n"
