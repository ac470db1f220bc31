"""The shapes of the Files and Batches APIs."""

import json
from typing import Annotated, Any, Literal, TypedDict, cast

from msgspec import Meta, Struct

from crosslane.jobs.store import BatchRow, FileRow
from crosslane.server.apis import ENDPOINTS

DAY = 86400
KEEP = 30 * DAY  # for which a file is kept, unless its client says
MAX_SECONDS = 3650 * DAY
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY}

_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class ExpiresAfter(Struct):
    seconds: Annotated[int, Meta(ge=1, le=MAX_SECONDS)]
    anchor: Literal["created_at"] = "created_at"


class BatchRequest(Struct):
    input_file_id: str
    endpoint: Literal[
        "/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v1/chat/completions", "/v1/completions"
    ]
    completion_window: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,3}[smhd]$")] = "24h"
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None

    @property
    def seconds(self) -> int:
        window = self.completion_window.strip()
        return int(window[:-1]) * _UNITS[window[-1]]


class FileObject(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]


class DeletedFile(TypedDict):
    id: str
    object: Literal["file"]
    deleted: bool


class RequestCounts(TypedDict):
    total: int
    completed: int
    failed: int


class BatchObject(TypedDict):
    id: str
    object: Literal["batch"]
    endpoint: str
    input_file_id: str
    completion_window: str
    status: str
    model: str | None
    metadata: dict[str, str] | None
    output_file_id: str | None
    error_file_id: str | None
    errors: dict[str, Any] | None
    request_counts: RequestCounts
    usage: dict[str, Any] | None
    created_at: int
    in_progress_at: int | None
    expires_at: int
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None


class _Page(TypedDict):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(_Page):
    data: list[FileObject]


class BatchList(_Page):
    data: list[BatchObject]


def file_object(row: FileRow) -> FileObject:
    return cast(FileObject, vars(row) | {"object": "file", "status": "processed"})


def batch_object(row: BatchRow, held_up_by: str | None = None) -> BatchObject:
    def ended(status: str) -> int | None:
        return row.finished_at if row.status == status else None

    problems = json.loads(row.problems)
    if held_up_by is not None and not row.is_finished:
        problems.insert(0, {"code": "held_up", "message": held_up_by, "line": None, "param": None})
    return BatchObject(
        id=row.id,
        object="batch",
        endpoint=row.endpoint,
        input_file_id=row.input_file_id,
        completion_window=row.completion_window,
        status=row.status,
        model=row.model,
        metadata=json.loads(row.metadata),
        output_file_id=row.output_file_id if row.is_finished and row.output_bytes else None,
        error_file_id=row.error_file_id if row.is_finished and row.error_bytes else None,
        errors={"object": "list", "data": problems} if problems else None,
        request_counts=RequestCounts(total=row.total, completed=row.completed, failed=row.failed),
        usage=_usage(row),
        created_at=row.created_at,
        in_progress_at=row.in_progress_at,
        expires_at=row.expires_at,
        finalizing_at=ended("completed"),
        completed_at=ended("completed"),
        failed_at=ended("failed"),
        expired_at=ended("expired"),
        cancelling_at=row.cancelling_at,
        cancelled_at=ended("cancelled"),
    )


def _usage(row: BatchRow) -> dict[str, Any] | None:
    """The store has one count of tokens, which cannot be told apart into prompts and answers."""
    if ENDPOINTS[row.endpoint].generates:
        return None
    return {
        "input_tokens": row.tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": row.tokens,
    }


def page(objects: list[Any], limit: int) -> dict[str, object]:
    """It is given one more than `limit`, if there are more."""
    data = objects[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": len(objects) > limit,
    }
