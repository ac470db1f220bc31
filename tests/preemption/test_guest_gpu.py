"""Real frameworks as guests on a real GPU. Starting one is slow, so each test covers several."""

import os
from importlib.util import find_spec

import pytest

from crosslane.backends.cuda.driver import Driver
from crosslane.preemption._gate import gate_path
from tests.preemption.fakes.remote import OFFLINE, Remote, under_a_hold

pytestmark = pytest.mark.gpu

SUSPENDED = {"right alone": True, "got through the gate": False, "right after": True}
UNGATED = "yield to online queries"


@pytest.fixture
def holder():
    with Remote("holder", gate_path(Driver().uuid(0))) as holder:
        holder("None")
        yield holder


def trial(holder, guest, step):
    """The first calls compile and load, so that nothing but the gate can delay the last."""
    alone = all([guest(step), guest(step)])
    return dict(zip(SUSPENDED, [alone, *under_a_hold(holder, guest, step)], strict=True))


def test_pytorch_and_triton_yield_and_outlive_a_killed_server(holder):
    env = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with Remote("torch_guest", prefix=OFFLINE, env=env) as guest:
        seen = {}
        for step in ["eager()", "backward()", "triton_kernel()", "graph()", "compiled()"]:
            seen[step] = trial(holder, guest, step)
            print(step, seen[step])
        assert seen == dict.fromkeys(seen, SUSPENDED)

        assert guest("all(graph(cycles=20_000_000) for _ in range(5))")

        holder("hold()")
        guest.send("eager()")
        guest.answers_within(0.2)
        holder.process.kill()
        assert guest.answer()

        errors = guest.finish()
        assert errors.count("yields only between replays") == 1
        assert UNGATED not in errors


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_jax_yields(holder):
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with Remote("jax_guest", prefix=OFFLINE, env=env) as guest:
        assert trial(holder, guest, "jitted()") == SUSPENDED
        assert "crosslane: warning" not in guest.finish()


def test_a_block_yields_and_then_leaves_cupti_to_a_profiler(holder):
    with Remote("torch_guest") as guest:
        for _ in range(2):
            guest("enter()")
            assert trial(holder, guest, "eager()") == SUSPENDED
            guest("leave()")
            holder("hold()")
            guest.send("eager()")
            assert guest.answers_within(15), "the gate stopped work outside the block"
            assert guest.answer()
            holder("release()")
        assert UNGATED not in guest.errors

        assert guest("under_a_profiler()")
        assert guest.finish().count("holds CUPTI") == 1
