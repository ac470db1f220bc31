from enum import Enum

from crosslane.preemption._gate import Gate
from crosslane.program import Ints

LAUNCHES_OFFSET: int  # of the count of online launches, from the marker

class Role(Enum):
    ONLINE = 0
    GATED = 1
    UNGATED = 2
    PACED = 3

class Stream:
    """As a context, it keeps every Port from launching on it."""

    def __init__(
        self, library: str, context: int, handle: int, role: Role, gate: Gate, marker: int, /
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...

class Port:
    def __init__(
        self,
        stream: Stream,
        copies: int,
        host_in: int,
        device_in: int,
        host_out: int,
        device_out: int,
        /,
    ) -> None: ...
    def run(self, graph: int, bytes_in: int, bytes_out: int, /) -> tuple[float, float, float]: ...

class Residence:
    """As a context, it has the resident kernel leave, and takes no orders."""

    def __init__(self, stream: Stream, ring: int, idle: float, stay: float, /) -> None: ...
    def run(self, graph: int, port: int, rows: int, /) -> tuple[float, float, float] | None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    @property
    def launches(self) -> int: ...
    @property
    def orders(self) -> int: ...
    @property
    def is_occupied(self) -> bool: ...

class Stager:
    def __init__(
        self, counts: Ints, tokens: Ints, offsets: Ints, tiles: Ints, tile_rows: int, /
    ) -> None: ...
    def stage(self, tokens: Ints, offsets: Ints, pool_from: int, /) -> None: ...
