from crosslane.program import Floats, Ints

def first_not_finite(rows: Floats, /) -> int | None:
    """The first row that holds NaN or infinity."""

def normalize(rows: Floats, /) -> None:
    """Scale each row to unit length, in place."""

def first_outside(tokens: Ints, sizes: tuple[int, int, int], /) -> tuple[int, int] | None:
    """The first row with an index outside its table, and that index."""

def survey(offsets: Ints, /) -> tuple[int, int, int, int]:
    """The first and the last offset, and the shortest and the longest length."""
