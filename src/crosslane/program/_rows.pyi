from crosslane.program import Floats, Ints

def deliver(rows: Floats, out: Floats, at: int, normalize: bool, /) -> int | None:
    """Copy the start of each row into `out` from row `at` on, at unit length if asked.

    If a row holds NaN or infinity, stop and return its index in `out`.
    """

def extremes(tokens: Ints, offsets: Ints, /) -> tuple[bool, int, int, int, int, int]:
    """Whether the offsets span the tokens, and the shortest and longest length.

    Then the largest id, type and position, as unsigned: a negative one is huge.
    """

def first_copies(tokens: Ints, offsets: Ints, /) -> list[int] | None:
    """For each sequence, the first that equals it. None if they all differ."""
