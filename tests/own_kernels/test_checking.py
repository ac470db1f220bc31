"""`kernels.check` passes what is right, and says what is wrong with the rest."""

import ctypes
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from crosslane import CrosslaneError, kernels
from crosslane.backends.cuda.driver import Driver
from crosslane.backends.cuda.own import calls, checking
from tests.own_kernels import samples
from tests.own_kernels.samples import beside, plain, spoiled

check = partial(kernels.check, device="cpu")


@pytest.mark.parametrize(("precision", "forms"), [("fp16", 3), ("bf16", 3), ("fp32", 2)])
def test_right_kernels_pass(precision, forms):
    assert check("linear", samples.linear, precision=precision) == 4 * forms * 3
    assert check("conv", samples.conv, precision=precision) == 7 * 2 * 3


def test_a_kernel_gets_only_the_calls_that_its_parameters_can_express():
    def unpadded(out, x, weight, bias, activation, **rest):
        assert not rest
        usual = {"stride": 1, "padding": (0, 0, 0, 0), "dilation": 1, "groups": 1}
        return samples.conv(out, x, weight, bias, activation, residual=None, **usual)

    assert check("linear", plain) == 4 * 3
    assert check("conv", unpadded) == 3 * 3


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda out, *_: out.mul_(1.004), r"gave out\["),
        (lambda out, *_: out[-1].fill_(torch.inf), r"gave out\[127, 0\] = inf"),
        (lambda out, *_: len(out) % 2 and out[-1].zero_(), r"x=float16\[131,72\].* gave out\[130"),
        (lambda out, *_: beside(out, out.numel()).fill_(torch.nan), "wrote outside of out"),
        (lambda out, *_: beside(out, -1).zero_(), "wrote outside of out"),
        (lambda _, x, __: x[5].zero_(), "wrote to x"),
        (lambda _, __, weight: beside(weight, -9).zero_(), "wrote to weight or beside it"),
        (lambda out, x, _: out.add_(0 * beside(x, x.numel())), "read from outside an input"),
        (lambda *_: 1 / 0, "raised ZeroDivisionError: division by zero"),
    ],
)
def test_a_wrong_kernel_is_rejected_with_its_error(spoil, error):
    with pytest.raises(CrosslaneError, match=f"spoiled.* is rejected: at linear .*{error}"):
        check("linear", spoiled(spoil))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 127), st.integers(0, 255), st.integers(1, 2**16))
def test_one_wrong_number_is_found_wherever_it_is(row, column, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_PIECE", piece)
        with pytest.raises(CrosslaneError, match=rf"gave out\[{row}, {column}\]"):
            check("linear", spoiled(lambda out, *_: out[row, column].add_(0.1)))


def test_common_slips_are_rejected():
    def returns_its_result(out, x, weight, bias, activation):
        return x @ weight.T + bias

    def ignores_the_activation(out, x, weight, bias, activation):
        plain(out, x, weight, bias, "none")

    def ignores_the_residual(out, x, weight, bias, activation, residual):
        return plain(out, x, weight, bias, activation)

    def swaps_the_padding(*arguments, residual, stride, padding, dilation, groups):
        rest = {"residual": residual, "stride": stride, "dilation": dilation, "groups": groups}
        return samples.conv(*arguments, padding=padding[2:] + padding[:2], **rest)

    for op, kernel, error in [
        ("linear", returns_its_result, "not written"),
        ("linear", ignores_the_activation, "activation=gelu"),
        ("linear", ignores_the_residual, "residual=float16"),
        ("conv", swaps_the_padding, r"padding=\(2, 0, 1, 1\)"),
    ]:
        with pytest.raises(CrosslaneError, match=error):
            check(op, kernel)


def test_work_that_a_graph_does_not_hold_is_rejected(monkeypatch):
    monkeypatch.setattr(checking, "recorded", lambda launch, _: launch)
    assert check("linear", plain)
    monkeypatch.setattr(checking, "recorded", lambda launch, _: lambda: None)
    with pytest.raises(CrosslaneError, match=r"replayed from a CUDA graph.*the current stream"):
        check("linear", plain)


@pytest.mark.parametrize("fails", [False, True])
def test_a_rehearsal_always_ends_its_capture(fails):
    made = []

    class Rehearser(Driver):
        def __init__(self):
            pass

        def _call(self, function, *arguments):
            made.append(function)
            if function == "cuStreamEndCapture":
                ctypes.cast(arguments[1], ctypes.POINTER(ctypes.c_void_p))[0] = 1

    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        Rehearser().rehearse(lambda: 1 / (not fails), 7)
    assert made == ["cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphDestroy"]


@pytest.mark.parametrize(("op", "shape"), [("linear", (48, 40)), ("conv", (6, 7, 7, 2))])
def test_a_kernel_for_one_weight_is_checked_on_that_weight(op, shape):
    def narrow(out, x, weight, *rest):
        if weight.shape != shape:
            return NotImplemented
        usual = {"stride": 1, "padding": (0, 0, 0, 0), "dilation": 1, "groups": 1}
        named = usual if op == "conv" else {}
        return getattr(samples, op)(out, x, weight, *rest, residual=None, **named)

    with pytest.raises(CrosslaneError, match=r"declined every call .* weight_shape"):
        check(op, narrow)
    assert check(op, narrow, weight_shape=shape) == (6 if op == "linear" else 3)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: kernels.register("softmax", plain), "no op 'softmax' .* use linear, conv"),
        (lambda: kernels.register("linear", 3), "3 cannot be a kernel"),
        (lambda: kernels.register("linear", lambda x, weight: x), r"function of \(out, x, weight"),
        (lambda: kernels.register("linear", samples.conv), "missing .*'stride'"),
        (lambda: kernels.register("linear", plain, name=""), "name must be a string"),
        (lambda: check("linear", plain, precision="int8"), "no precision 'int8'"),
        (lambda: check("linear", plain, device="cuda:99"), "no device 'cuda:99'"),
        (lambda: check("linear", plain, weight_shape=(3, 0)), r"must be \(columns, depth\)"),
        (lambda: check("conv", samples.conv, weight_shape=(3, 4)), r"must be \(filters"),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(CrosslaneError, match=error):
        call()


def test_without_pytorch_one_can_register_but_not_check():
    script = (
        "import sys; sys.modules['torch'] = None; from crosslane import kernels; "
        "kernels.register('linear', lambda *_: None); kernels.check('linear', lambda *_: None)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceError: checking a kernel needs torch" in done.stderr
