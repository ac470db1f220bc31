"""The reference is the others' specification, so its ops on items are held to PyTorch's."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from crosslane.backends.reference import ReferenceBackend
from crosslane.backends.reference.activations import ACTIVATIONS
from crosslane.errors import InputError
from crosslane.program import Activation, Batch, Conv, ItemBuilder, Pooling, Window
from tests.backends.item_table import CASES, expected

SLIDING = [case for case in CASES if case.name.startswith(("conv-", "window-"))]


@pytest.mark.parametrize("case", SLIDING, ids=lambda case: case.name)
def test_a_window_slides_as_in_pytorch(case):
    feed, op = case.program().ops
    pixels = case.batch(3).items.reshape(3, *feed.out.grid, -1) + feed.shift
    x, window = torch.from_numpy(pixels).permute(0, 3, 1, 2), op.window
    top, left, bottom, right = window.padding
    if isinstance(op, Conv):
        weight, bias = torch.from_numpy(op.weight).permute(0, 3, 1, 2), torch.from_numpy(op.bias)
        padded = functional.pad(x, (left, right, top, bottom))
        y = functional.conv2d(padded, weight, bias, window.stride, 0, window.dilation, op.groups)
        y = y if op.residual is None else (y + x).relu()
    elif op.mode is Pooling.MAX:
        padded = functional.pad(x, (left, right, top, bottom), value=-torch.inf)
        y = functional.max_pool2d(padded, window.size, window.stride, 0, window.dilation)
    else:
        shape = window.size, window.stride, (top, left)
        y = functional.avg_pool2d(x, *shape, count_include_pad=op.counts_padding)
    np.testing.assert_allclose(expected(case, 3), y.permute(0, 2, 3, 1).flatten(1), atol=2e-5)


@pytest.mark.parametrize(
    ("activation", "oracle"),
    [
        (Activation.SIGMOID, torch.sigmoid),
        (Activation.RELU6, functional.relu6),
        (Activation.HARD_SWISH, functional.hardswish),
        (Activation.MISH, functional.mish),
        (Activation.MISH_SLOPE, torch.func.grad(lambda x: functional.mish(x).sum())),
    ],
)
def test_an_activation_is_pytorchs(activation, oracle):
    x = torch.linspace(-30, 30, 601)
    np.testing.assert_allclose(ACTIVATIONS[activation](x.numpy()), oracle(x), atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_items_keep_their_results_when_a_batch_is_cut_and_joined(case):
    lane, batch = ReferenceBackend().compile(case.program(), 1 << 16), case.batch(3)
    turned, _ = Batch.joined(batch.split(1 << 16, max_sequences=1)[::-1]).distinct()
    np.testing.assert_allclose(lane.run(turned)[::-1], expected(case, 3), atol=1e-4)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda items: None,
        lambda items: items[:, 1:].copy(),
        lambda items: items[1:],
        lambda items: items.astype(np.float64),
        np.asfortranarray,
    ],
)
def test_items_of_another_form_are_refused(spoil):
    case = SLIDING[0]
    batch = case.batch(3)
    batch.items = spoil(batch.items)
    with pytest.raises(InputError, match="contiguous items"):
        ReferenceBackend().compile(case.program()).run(batch)


def test_padding_that_a_kernel_could_not_index_is_refused():
    builder, far = ItemBuilder(np.float32), 2**16
    window = Window((3, 3), padding=(far,) * 4, dilation=(far, far))
    with pytest.raises(ValueError, match="with its padding"):
        builder.conv(builder.feed((4, 4), 1), np.ones((1, 3, 3, 1), np.float32), None, window)
