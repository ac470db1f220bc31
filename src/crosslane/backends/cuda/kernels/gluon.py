"""The way to the kernels in Gluon. It is experimental, so a new Triton may not import them."""

import logging
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crosslane.backends.cuda.kernels.linear import Operands
    from crosslane.backends.cuda.kernels.operands import Candidate

# Of the fused kernels in whole_rows.py: the rows that they can norm, and an MLP's hidden columns.
WIDTHS, HIDDEN_STEP = (128, 256, 384), 64


@cache
def is_usable() -> bool:
    try:
        for name in ("team_linear", "whole_rows"):
            import_module(f"{__package__}.{name}")
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger("crosslane").info("this Triton has no Gluon that we know: %s", error)
        return False
    return True


def teams(o: "Operands") -> "list[Candidate]":
    from crosslane.backends.cuda.kernels import team_linear

    return team_linear.teams(o)
