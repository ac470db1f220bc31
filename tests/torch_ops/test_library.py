"""The ops as PyTorch sees them: opcheck, gradients and torch.compile."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck
from torch.autograd.gradcheck import GradcheckError
from torch.nn import functional

import crosslane.torch as ct
from crosslane import CrosslaneError
from crosslane.program import Activation
from crosslane.torch import functions, ops
from tests.torch_ops.table import CASES, PLAIN, THEIRS, Draws, each_case

real_devices = pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
_ODD = ("conv-pointwise", "sum-permuted", "scale_add-last", "scale_add-columns")


@real_devices
@each_case([*PLAIN, *(case for case in CASES if case.name in _ODD)])
def test_opcheck(case, on, monkeypatch):
    monkeypatch.setattr(functions, "_call", lambda op, *arguments: (op, arguments))
    op, arguments = case.run(ct, Draws(device=on))
    arguments[0].requires_grad_(op in (ops.mish, ops.total))
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@real_devices
def test_opcheck_of_mish_backward(on):
    r = Draws(device=on)
    passed = torch.library.opcheck(ops.mish_backward, (r(4, 3), r(3, 4).T))
    assert set(passed.values()) == {"SUCCESS"}


def _gradcheck_mish(device):
    """On the real kernels, and so in fp32, where the step must be large.

    A central difference over +-h is out by h**2 / 6 of the third derivative, which is under 1, and
    by the results' error over h. With h = 1 / 64 that is 4e-5, and up to 64 * 5e-7.
    """
    x = torch.arange(-6, 6, 0.75, device=device).requires_grad_()
    with pytest.warns(UserWarning, match="not a double precision"):
        return gradcheck(ct.mish, x, eps=1 / 64, atol=1e-4, rtol=0)


def test_gradcheck_of_mish(device):
    assert _gradcheck_mish(device)


def test_gradcheck_sees_a_slope_that_is_a_thousandth_out(monkeypatch):
    scale = ops._scale

    def skewed(out, x, activation, **rest):
        return scale(out, x, activation, **rest) * (
            1 + (activation is Activation.MISH_SLOPE) / 1000
        )

    monkeypatch.setattr(ops, "_scale", skewed)
    with pytest.raises(GradcheckError, match="Jacobian mismatch"):
        _gradcheck_mish("cpu")


def test_the_gradient_of_mish_is_that_in_fp64(device):
    x = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e30, -1e4, 1e4, 1e30])])
    grad, mine, theirs = Draws()(len(x)), x.to(device, copy=True), x.double()
    ct.mish(mine.requires_grad_()).backward(grad.to(device))
    functional.mish(theirs.requires_grad_()).backward(grad.double())
    torch.testing.assert_close(mine.grad.cpu(), theirs.grad.float(), rtol=3e-6, atol=1e-6)


@each_case([case for case in PLAIN if case.name not in ("mish", "sum")])
def test_no_backward_is_an_error(case):
    class Learned(Draws):
        def __call__(self, *shape, **options):
            return super().__call__(*shape, **options).requires_grad_()

    y = case.run(ct, Learned())
    with pytest.raises(CrosslaneError, match=rf"{case.name}\w* has no backward"):
        y.sum().backward()


def test_other_gradients_are_errors():
    x = Draws()(3).requires_grad_()
    (slope,) = torch.autograd.grad(ct.mish(x).sum(), x, create_graph=True)
    with pytest.raises(CrosslaneError, match="mish_backward has no backward"):
        slope.sum().backward()
    with forward_ad.dual_level(), pytest.raises(CrosslaneError, match="forward-mode"):
        ct.mish(forward_ad.make_dual(x, x.detach()))


def network(o, image, taps, weight, offsets):
    x = o.conv2d(image, taps, padding="same", activation="relu").flatten(2).mT.flatten(0, 1)
    y = o.attention(o.linear(o.layer_norm(x, [16]), weight), offsets, 1, causal=True)
    return o.sum(o.mish(o.scale_add(o.rms_norm(y, [16]), 0.5, x)), 0)


def network_inputs(items, device="cpu"):
    r = Draws(device=device)
    offsets = r.offsets(*range(0, 20 * items + 1, 20))
    return r(items, 3, 4, 5), r(16, 3, 3, 3, size=0.2), r(48, 16, size=0.2), offsets


@pytest.mark.parametrize(
    ("backend", "on"),
    [
        ("aot_eager", "cpu"),
        ("inductor", "cpu"),
        pytest.param("inductor", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_op_compiles_into_one_graph_for_any_batch(backend, on):
    torch.compiler.reset()
    compiled = torch.compile(network, backend=backend, fullgraph=True, dynamic=True)
    for items, stance in ((6, "default"), (9, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got = compiled(ct, *network_inputs(items, on))
        torch.testing.assert_close(got.cpu(), network(THEIRS, *network_inputs(items)))


def test_compiled_gradients_are_right_or_refused_when_asked_for():
    torch.compiler.reset()
    compile_ = torch.compile(backend="aot_eager", fullgraph=True)
    x = Draws()(3, 4).requires_grad_()
    y = compile_(lambda x: ct.sum(ct.mish(x), 1).square().sum())(x)
    want = functional.mish(x).sum(1).square().sum()
    torch.testing.assert_close(torch.autograd.grad(y, x), torch.autograd.grad(want, x))
    y = compile_(lambda x: ct.linear(x, x))(x)
    with pytest.raises(CrosslaneError, match="linear has no backward"):
        y.sum().backward()
