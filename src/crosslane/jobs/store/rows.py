"""What the store holds. A row's fields are its table's columns. Times are Unix seconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Status = Literal[
    "validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"
]
UNFINISHED = ("validating", "in_progress", "cancelling")


@dataclass(frozen=True)
class FileRow:
    id: str  # its name in the files folder too
    filename: str  # the client's, which is only ever given back
    purpose: str
    bytes: int
    created_at: int
    expires_at: int


class Progress(NamedTuple):
    """What a stretch of a batch's input came to."""

    start: int  # in the input's bytes
    end: int
    output: bytes | memoryview
    errors: bytes | memoryview
    completed: int
    failed: int
    tokens: int
    problems: list[dict[str, object]]  # the first few of the errors
    # Of the completed lines. These are for the metrics, and are not stored.
    inputs: int = 0
    truncated: int = 0


@dataclass(frozen=True)
class BatchRow:
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: str  # JSON
    created_at: int
    expires_at: int
    keep_seconds: int  # for its results
    output_file_id: str  # these two are files that clients can see once it has finished
    error_file_id: str
    status: Status = "validating"
    model: str | None = None
    model_digest: str | None = None
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    finished_at: int | None = None
    total: int = 0
    # The checkpoint. What the result files hold beyond these sizes does not count.
    input_done: int = 0
    output_bytes: int = 0
    error_bytes: int = 0
    completed: int = 0
    failed: int = 0
    tokens: int = 0
    problems: str = "[]"  # JSON

    @property
    def is_finished(self) -> bool:
        return self.status not in UNFINISHED
