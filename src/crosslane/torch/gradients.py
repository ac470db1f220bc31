"""The backward of the sum and of Mish, and the other ops' refusal to give one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crosslane.errors import CrosslaneError
from crosslane.torch.results import summed


class Rule(NamedTuple):
    remember: Callable[..., None]
    backward: Callable[[Any, Tensor], object]


def _remember_x(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _remember_dims(ctx: Any, inputs: tuple[Tensor, list[int], bool], output: Tensor) -> None:
    x, dims, _ = inputs
    gone = summed(x.ndim, dims)
    ctx.shape, ctx.kept = x.shape, [1 if i in gone else size for i, size in enumerate(x.shape)]


def _remember_shapes(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.shapes = [each.shape if isinstance(each, Tensor) else None for each in inputs]


MISH = Rule(
    _remember_x, lambda ctx, grad: torch.ops.crosslane.mish_backward(grad, *ctx.saved_tensors)
)
SUM = Rule(_remember_dims, lambda ctx, grad: (grad.reshape(ctx.kept).expand(ctx.shape), None, None))


def refusal(op: str) -> Rule:
    """The error comes from an op, so it is raised when a backward runs, not when one is traced.

    `torch.compile` traces one for any model whose parameters require gradients.
    """

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        return tuple(_refuse(grad, shape, op) if needed else None for shape, needed in wanted)

    return Rule(_remember_shapes, backward)


@torch.library.custom_op("crosslane::_refuse", mutates_args=())
def _refuse(grad: Tensor, shape: Sequence[int], op: str) -> Tensor:
    raise CrosslaneError(
        f"crosslane's {op} has no backward; detach its inputs, or use PyTorch's own op to train"
    )


_refuse.register_fake(lambda grad, shape, op: grad.new_empty(shape))
