"""The small, awkward calls that every kernel is tried on. Their tensors have shapes but no data."""

from collections.abc import Iterator

import torch

from crosslane.backends.cuda.kernels import conv, linear
from crosslane.backends.cuda.own.calls import Operands
from crosslane.program import Activation, Window

Shape = tuple[int, ...]

# Rows, and the weight: round, whole in 16 bytes but in no tile, odd, and a single row.
_LINEARS = ((128, (256, 128)), (131, (136, 72)), (67, (45, 33)), (1, (128, 64)))
_CONVS = (  # x, the weight, the window and the groups
    ((2, 8, 8, 64), (64, 1, 1, 64), Window((1, 1)), 1),
    ((3, 7, 5, 24), (40, 1, 1, 24), Window((1, 1)), 1),
    ((2, 7, 9, 16), (24, 3, 3, 16), Window((3, 3), padding=(1, 1, 1, 1)), 1),
    ((1, 6, 7, 5), (7, 2, 3, 5), Window((2, 3)), 1),
    ((3, 13, 10, 3), (19, 5, 3, 3), Window((5, 3), (2, 1), (2, 0, 1, 1)), 1),
    ((2, 9, 8, 12), (18, 3, 2, 4), Window((3, 2), (1, 2), (1, 1, 2, 0), (2, 3)), 3),
    ((2, 6, 5, 20), (20, 3, 3, 1), Window((3, 3), padding=(1, 1, 1, 1)), 20),
)


def ragged(
    op: str, dtype: torch.dtype, activation: Activation, weight: Shape | None = None
) -> Iterator[Operands]:
    """`weight` is the shape of one more to try."""

    def blank(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    if op == "linear":
        more = [(rows, weight) for rows in (128, 131)] if weight else []
        for rows, (columns, depth) in (*_LINEARS, *more):
            inputs = blank(rows, depth), blank(columns, depth), blank(columns)
            out, wide = blank(rows, columns), blank(rows, columns, dtype=torch.float32)
            yield linear.Operands(out, *inputs, activation)
            yield linear.Operands(out, *inputs, activation, out)
            if dtype != torch.float32:
                yield linear.Operands(wide, *inputs, activation, wide)
        return
    convs: list[tuple[Shape, Shape, Window, int]] = [*_CONVS]
    if weight:
        _, tall, broad, channels = weight
        for padding in dict.fromkeys([(0, 0, 0, 0), (tall // 2, broad // 2) * 2]):
            window = Window((tall, broad), padding=padding)
            convs.append(((2, tall + 6, broad + 4, channels), weight, window, 1))
    for x, filters, window, groups in convs:
        out = blank(x[0], *window.over((x[1], x[2])), filters[0])
        inputs = blank(*x), blank(*filters), blank(filters[0])
        for residual in (None, out):
            yield conv.Operands(out, *inputs, window, groups, activation, residual)
