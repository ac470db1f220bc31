"""Steps for a real GPU. Each launches one kind of work, and returns whether its result is right."""

from contextlib import ExitStack
from functools import cache
from itertools import count

import torch
import triton
import triton.language as tl

from crosslane.preemption.guest import offline

_block = ExitStack()
_turns = count(1)


def _fresh(into):
    """Fill by a copy, which is not gated, so that only the step's own launches can stop it."""
    turn = next(_turns)
    into.detach().copy_(torch.full(into.shape, float(turn)))
    return turn


def _is_all(tensor, value):
    return bool((tensor.detach().cpu() == value).all())


x, y = torch.empty(2, 64, 64, device="cuda").unbind()
weight = torch.ones(64, 64).cuda().requires_grad_()


def eager():
    turn, weight.grad = _fresh(x), None
    (x @ weight).sum().backward()
    return _is_all(weight.grad, 64 * turn)


@cache
def _forward():
    return weight * 3


def backward():
    """Autograd's own thread makes every launch."""
    turn = _fresh(x)
    (gradient,) = torch.autograd.grad(_forward(), weight, x, retain_graph=True)
    return _is_all(gradient, 3 * turn)


@cache
def _compiled():
    return torch.compile(lambda x: torch.relu(x) * 2 + 1, fullgraph=True)


def compiled():
    turn = _fresh(x)
    return _is_all(_compiled()(x), 2 * turn + 1)


@triton.jit
def _double(source, target):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(target + at, 2 * tl.load(source + at))


def triton_kernel():
    turn = _fresh(x)
    _double[(64,)](x, y)
    return _is_all(y, 2 * turn)


@cache
def _graph(cycles):
    torch.add(x, 5, out=y)
    torch.cuda._sleep(1)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        torch.cuda._sleep(cycles)
        torch.add(x, 5, out=y)
    return captured


def graph(cycles=1):
    captured, turn = _graph(cycles), _fresh(x)
    captured.replay()
    return _is_all(y, turn + 5)


def enter():
    _block.enter_context(offline())


def leave():
    _block.close()


def under_a_profiler():
    with torch.profiler.profile():
        eager()
        with offline():
            return eager()
