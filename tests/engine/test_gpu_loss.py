"""A real GPU fault, which no process recovers from, and so gets a process of its own."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np, torch, crosslane

model = crosslane.load(sys.argv[1], plan="gpu")
texts = [" ".join(["the cat", "a dog"][i >> bit & 1] for bit in range(9)) for i in range(512)]
want = model.embed(texts)
assert not model.status().degraded

def ask(index):
    if index == 200:
        with suppress(RuntimeError):  # an index past the end trips an assertion on the GPU
            torch.zeros(2, device="cuda")[torch.tensor([7], device="cuda")].cpu()
    return model.embed([texts[index]])[0]

with ThreadPoolExecutor(8) as callers:
    got = np.array(list(callers.map(ask, range(len(texts)))))
assert (got * want).sum(axis=1).min() > 0.9999
status = model.status()
assert status.degraded and "cuda:0 failed" in status.lanes[0].problem, status
assert status.batches["cpu"] > 0
model.close()
with crosslane.load(sys.argv[1]) as again:
    assert again.device == "cpu"
print("survived")
"""


@pytest.mark.gpu
def test_every_call_is_answered_through_a_fault_on_the_gpu(tiny):
    command = [sys.executable, "-c", SCRIPT, str(tiny())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "survived\n"), done.stderr
    assert "cuda:0 is out of use" in done.stderr
