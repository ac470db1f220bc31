"""The batch sizes to time."""

import re
from collections.abc import Sequence

from crosslane.backends import Lane
from crosslane.errors import InputError

# Calibration times the powers of two from 16, so these test the cost model between its points.
DEFAULT_SIZES = (8, 20, 50, 120, 300, 700, 1500, 3500, 9000, 20000, 32768)
MOST_TOKENS, MOST_SIZES = 2**20, 64
_ITEM_SIZES = (1, 3, 6, 12, 24, 50, 120, 300, 700, 1500, 3500)
_MOST_BYTES = 2**30  # of the items of all the sizes


def parse_sizes(text: str | None) -> tuple[int, ...]:
    """In rising order, each once."""
    if text is None:
        return DEFAULT_SIZES
    sizes = set()
    for part in map(str.strip, text.split(",")):
        # A leading zero is most likely the end of a number like 1,000.
        if not re.fullmatch(r"[1-9][0-9]{0,6}", part) or int(part) > MOST_TOKENS:
            raise InputError(
                f"--sizes takes batch sizes from 1 to {MOST_TOKENS}, not {part[:20]!r}; "
                "put commas only between them, as in 8,64,1000"
            )
        sizes.add(int(part))
    if len(sizes) > MOST_SIZES:
        raise InputError(f"--sizes has {len(sizes):,} sizes; give at most {MOST_SIZES}")
    return tuple(sorted(sizes))


def for_lane(sizes: Sequence[int], lane: Lane, unit: str) -> Sequence[int]:
    """Items are large, so they have other default sizes, and a lower limit."""
    if lane.form is None:
        return sizes
    most = max(min(MOST_TOKENS // lane.max_length, _MOST_BYTES // lane.form.bytes), 1)
    if sizes is DEFAULT_SIZES:
        largest = max(min(DEFAULT_SIZES[-1] // lane.max_length, most // 2), 1)
        return [size for size in _ITEM_SIZES if size <= largest]
    if sum(sizes) > most:
        raise InputError(
            f"--sizes counts {unit}s for this model, and they may add up to {most:,}; "
            "give smaller sizes, or fewer"
        )
    return sizes
