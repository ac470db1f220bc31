"""The counts of a job."""

from dataclasses import dataclass, field

from crosslane.engine import Usage


@dataclass
class Tally:
    """A job so far, with what earlier runs of it did."""

    texts: int = 0  # read, so also the next `row`
    empty_texts: int = 0
    rows: int = 0  # of results: more than `texts` if long ones are split
    seconds: float = 0.0  # of this run
    usage: Usage = field(default_factory=Usage)
    rejected: int = 0
    resumed: int = 0  # of `texts`, those that earlier runs did
