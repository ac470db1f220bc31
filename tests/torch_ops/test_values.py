"""The ops give what PyTorch's own give in fp64, and refuse what they cannot do."""

import ctypes
import math
import mmap
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import crosslane.torch as ct
from crosslane.backends.cpu import _native, eager
from crosslane.errors import InputError
from tests.torch_ops.table import ACTIVATIONS, CASES, PLAIN, TOLERANCES, Case, Draws, each_case

each_type = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.mark.filterwarnings("ignore:Using padding")
@each_type
@each_case(CASES)
def test_case(case, dtype, device):
    case.check(dtype, device)


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("kernels", _native.usable_kernels()[1:], ids=lambda each: each.name)
def test_other_instruction_sets(kernels, monkeypatch):
    monkeypatch.setattr(eager, "kernels", kernels)
    for case in CASES:
        for dtype in TOLERANCES:
            case.check(dtype)


class Fenced(Draws):
    """Each tensor ends where a page that cannot be read begins."""

    def __call__(self, *shape, **options):
        numbers = super().__call__(*shape, **options)
        if not numbers.numel():
            return numbers
        size = numbers.nbytes + -numbers.nbytes % mmap.PAGESIZE
        pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
        fence = ctypes.c_void_p(pages.data_ptr() + size)
        assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
        return pages[size - numbers.nbytes : size].view(numbers.dtype).view(shape).copy_(numbers)


@each_type
def test_the_cpu_reads_nothing_past_a_tensor(dtype):
    for case in CASES:
        assert torch.equal(case.run(ct, Fenced(dtype)), case.run(ct, Draws(dtype))), case.name


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("kernels", _native.usable_kernels(), ids=lambda each: each.name)
def test_what_spare_memory_held_reaches_no_result(kernels, monkeypatch):
    """Tiles multiply whole bands, rows that nothing has written included. Here those are NaN."""
    monkeypatch.setattr(eager, "kernels", kernels)
    mallopt, perturb = ctypes.CDLL(None).mallopt, -6
    assert mallopt(perturb, 0x100)  # glibc now fills what it hands out with the low byte, inverted
    try:
        assert torch.empty(4096).isnan().all()
        for case in CASES:
            case.check(torch.bfloat16)
    finally:
        mallopt(perturb, 0)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name, device):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, -90, 90, 1e4, math.nan])])
    got = ct.scale_add(x.to(device), 1.0, activation=name).cpu()
    want = ACTIVATIONS[name](x.double()).float()
    torch.testing.assert_close(got, want, rtol=2e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("kernels", _native.usable_kernels(), ids=lambda each: each.name)
@pytest.mark.parametrize("name", ["silu", "gelu_tanh", "mish"])
def test_a_masks_least_number_is_activated_to_zero(name, kernels, monkeypatch):
    monkeypatch.setattr(eager, "kernels", kernels)
    x = torch.tensor([torch.finfo().min, -1e35, -89.0, -88.5])
    assert ct.scale_add(x, 1.0, activation=name).abs().max() < 1e-30


@pytest.mark.parametrize("kept", [0, 63])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[4:, 1::2]])
def test_a_tensor_that_has_lost_its_storage_is_refused(view, kept):
    weight = view(torch.ones(8, 8))
    x = torch.ones(2, weight.shape[1])
    ct.linear(x, weight)
    weight.untyped_storage().resize_(4 * kept)
    with pytest.raises(InputError, match="storage freed or shrunk"):
        ct.linear(x, weight)


@quick
@given(st.data())
def test_any_sum(data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 5, 67]), max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    dims = order[: data.draw(st.integers(0, len(shape)))][::-1]
    keep, turn = data.draw(st.booleans()), data.draw(st.permutations(order))
    x = Draws()(*shape[:3], *[2] * len(shape[3:]), size=8).round().permute(turn)
    assert torch.equal(ct.sum(x, dims, keep), x.sum(dims, keep))


@quick
@given(st.data())
def test_any_conv(data):
    def pair(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    groups, span, columns = (data.draw(st.sampled_from(of)) for of in ([1, 3], *[[1, 16, 33]] * 2))
    size, stride, padding, dilation = pair(1, 3), pair(1, 3), pair(0, 4), pair(1, 2)
    x, weight = (2, groups * span, *pair(5, 40)), (groups * columns, span, *size)
    rest = stride, padding, dilation, groups
    Case("", lambda o, r: o.conv2d(r(*x), r(*weight), r(weight[0]), *rest)).check(torch.float32)


def test_a_long_sum_is_not_swamped(device):
    """Added in turn in fp32, the ones would each be rounded away. In fp16 the sum would stall."""
    x = torch.ones(1 << 16, device=device)
    assert ct.sum(x[:8192].half()) == 8192
    x[0] = 2**24
    assert abs(float(ct.sum(x)) - (2**24 + 2**16)) <= 64


def test_threads_change_no_bit(threads):
    r = Draws()
    x, weight, image, taps = r(600, 384), r(200, 384), r(2, 40, 30, 30), r(80, 40, 3, 3)
    calls = [
        lambda: ct.linear(x, weight),
        lambda: ct.attention(x, r.offsets(0, 200, 600), 2),
        lambda: ct.conv2d(image, taps),
        lambda: ct.conv2d(image, taps[:40, :1], groups=40),
        lambda: ct.layer_norm(x, 384),
        lambda: ct.sum(x),
        lambda: ct.sum(x, 0),
        lambda: ct.mish(x),
    ]
    threads(1)
    alone = [call() for call in calls]
    threads(3)
    with ThreadPoolExecutor(2, initializer=threads, initargs=[3]) as callers:
        assert all(map(torch.equal, alone, callers.map(lambda call: call(), calls)))


def test_a_weight_is_read_afresh_and_not_kept():
    r = Draws()
    x, weight = r(1, 4, 1, 1), r(3, 4, 1, 1)
    for _ in range(2):
        want = x.flatten(1) @ weight.flatten(1).T
        torch.testing.assert_close(ct.linear(x.flatten(1), weight.flatten(1)), want)
        torch.testing.assert_close(ct.conv2d(x, weight).flatten(1), want)
        weight.numpy()[:] *= 2  # which PyTorch's version counter does not see
    watched = weakref.ref(weight)
    del weight
    assert watched() is None


@each_case(PLAIN)
def test_an_unknown_type_is_refused(case):
    with pytest.raises(InputError, match="float64; convert it"):
        case.run(ct, Draws(torch.float64))


_REFUSALS = {
    r"need \[..., in\]": lambda r: ct.linear(r(2, 3), r(4, 5)),
    "weight is torch.float16": lambda r: ct.linear(r(2, 3), r(4, 3).half()),
    "weight is on meta": lambda r: ct.linear(r(2, 3), r(4, 3).to("meta")),
    "make it dense": lambda r: ct.linear(r(2, 3), r(4, 3).to_sparse()),
    "bias has shape": lambda r: ct.linear(r(2, 3), r(4, 3), r(3)),
    "no activation 'mish_slope'": lambda r: ct.linear(r(2, 3), r(4, 3), activation="mish_slope"),
    "multiple of kv_heads": lambda r: ct.attention(r(4, 7), r.offsets(0, 4), 3, kv_heads=2),
    r"3 \* head width": lambda r: ct.attention(r(4, 7), r.offsets(0, 4), 1),
    "offsets is torch.float32": lambda r: ct.attention(r(4, 6), r(2), 1),
    "offsets has shape": lambda r: ct.attention(r(4, 6), r.offsets(4), 1),
    "from 0 to 5": lambda r: ct.attention(r(4, 6), r.offsets(0, 5), 1),
    "from -1 to 4": lambda r: ct.attention(r(4, 6), r.offsets(-1, 4), 1),
    "step of -5": lambda r: ct.attention(r(4, 6), r.offsets(0, 9, 4), 1),
    "scale is -1": lambda r: ct.attention(r(4, 6), r.offsets(0, 4), 1, scale=-1),
    "window is -1": lambda r: ct.attention(r(4, 6), r.offsets(0, 4), 1, window=-1),
    "divides in and out": lambda r: ct.conv2d(r(1, 4, 3, 3), r(3, 2, 1, 1), groups=2),
    "does not fit": lambda r: ct.conv2d(r(1, 1, 2, 3), r(1, 1, 3, 3)),
    r"stride is \[0, 0\]": lambda r: ct.conv2d(r(1, 1, 3, 3), r(1, 1, 3, 3), stride=0),
    "a padded image": lambda r: ct.conv2d(
        r(1).expand(1024, 1, 1024), r(1, 1024, 3, 1), None, 1, (2048, 0), (2048, 1)
    ),
    "a filter has": lambda r: ct.conv2d(*[r(1).half().expand(1, 2**24 + 1, 1, 1)] * 2),
    "stride of 1": lambda r: ct.conv2d(r(1, 1, 3, 3), r(1, 1, 3, 3), None, 2, "same"),
    "one number, or two": lambda r: ct.conv2d(r(1, 1, 3, 3), r(1, 1, 3, 3), None, (1, 1, 1)),
    "normalized_shape is": lambda r: ct.layer_norm(r(2, 3), 2),
    "weight has shape": lambda r: ct.rms_norm(r(2, 3), 3, r(2)),
    "eps is nan": lambda r: ct.rms_norm(r(2, 3), 3, eps=math.nan),
    "from -2 to 1": lambda r: ct.sum(r(2, 3), 2),
    "named once": lambda r: ct.sum(r(2, 3), (1, -1)),
    "residual has shape": lambda r: ct.scale_add(r(2, 3), 1.0, r(3, 2)),
    "scale has shape": lambda r: ct.scale_add(r(2, 3), r(2)),
}


@pytest.mark.parametrize("message", _REFUSALS)
def test_refusal(message):
    with pytest.raises(InputError, match=message):
        _REFUSALS[message](Draws())


def test_without_pytorch_only_these_ops_are_missing():
    script = (
        "import sys; sys.modules['torch'] = None; from crosslane import *; import crosslane.torch"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "crosslane.torch needs PyTorch" in done.stderr.splitlines()[-1]
