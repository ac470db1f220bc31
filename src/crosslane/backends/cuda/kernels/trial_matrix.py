"""Matrices for tuning to try its candidates on. The real ones are never written."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from crosslane.backends.cuda.kernels.gather import gather
from crosslane.backends.cuda.kernels.matrix import Matrix

_BYTES = 2**27  # over twice the L2 of an H100, and a quarter of what a full cache leaves free
_MAX_COPIES = 64


def random_like(matrix: Matrix, random: torch.Generator) -> Matrix:
    """With fewer rows, if it is as large as a vocabulary's. Its products are about 1."""
    rows = min(len(matrix), max(1, _BYTES * len(matrix) // _size(matrix) // 256) * 256)
    planes = {name: torch.empty_like(plane[:rows]) for name, plane in _planes(matrix).items()}
    trial, spread = Matrix(matrix.format, matrix.width, **planes), matrix.width**-0.5
    if trial.scales is None:
        trial.low.normal_(std=spread, generator=random)
        return trial
    for plane in planes.values():
        plane.view(torch.uint8).random_(generator=random)
    scales = trial.scales.view(torch.float16).uniform_(0.5, 1, generator=random)
    scales *= spread / float(decoded(trial, torch.arange(1, device=scales.device)).std())
    return trial


def copies_of(matrix: Matrix) -> list[Matrix]:
    """It and enough others that, read in turn, each has left L2 before it is read again."""
    count, planes = min(round(_BYTES / _size(matrix)), _MAX_COPIES), _planes(matrix)
    others = ({name: plane.clone() for name, plane in planes.items()} for _ in range(count - 1))
    return [matrix, *(replace(matrix, **each) for each in others)]


def decoded(matrix: Matrix, rows: Tensor) -> Tensor:
    """The weights of these rows, in fp64."""
    out, rows = rows.new_empty((len(rows), matrix.width), dtype=torch.float32), rows.int()
    gather(out, matrix, rows, rows.new_full((1,), len(rows)))()
    return out.double()


def _planes(matrix: Matrix) -> dict[str, Any]:
    return {name: plane for name, plane in vars(matrix).items() if isinstance(plane, Tensor)}


def _size(matrix: Matrix) -> int:
    return sum(plane.nbytes for plane in matrix.planes if plane is not None)
