"""The routes of /v1/files and /v1/batches."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response

from crosslane.errors import InputError
from crosslane.jobs.store import BatchRow, FileRow, Store
from crosslane.server.apis.endpoint import parse
from crosslane.server.batches import objects as o
from crosslane.server.batches import uploads
from crosslane.server.batches.keeper import now
from crosslane.server.batches.runner import Runner
from crosslane.server.faults import Fault, Refusal
from crosslane.server.intake import too_large

_MAX_BODY = 2**16  # bytes, to create a batch
_MAX_WAITING = 1000  # batches that have not finished
_PATIENCE = 60.0  # seconds


class Download(FileResponse):
    chunk_size = 2**18


async def _upload(runner: Runner, request: Request) -> object:
    store, id_ = runner.keeper.store, Store.new_id()
    try:
        with store.reporting():
            upload = await uploads.receive(request, store.path(id_))
        if (purpose := upload.fields.get("purpose")) != "batch":
            raise InputError(f"purpose must be 'batch', not {purpose!r}")
        seconds = upload.fields.get("expires_after[seconds]", str(o.KEEP))
        until = (created := now()) + _whole("expires_after's seconds", seconds, o.MAX_SECONDS)
    except BaseException:
        store.path(id_).unlink(missing_ok=True)
        raise
    row = FileRow(id_, upload.filename or "", purpose, upload.size, created, until)
    try:
        await runner.keeper.do(Store.add_file, row)
    except Exception:
        store.path(id_).unlink()
        raise
    runner.log.event("file", id=id_, bytes=row.bytes)
    return o.file_object(row)


async def _files(runner: Runner, request: Request) -> object:
    query = request.query_params
    limit, order = _whole("limit", query.get("limit", "10000"), 10_000), query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise InputError("order must be asc or desc")
    chosen = query.get("purpose"), query.get("after"), limit + 1, order == "desc"
    rows = await runner.keeper.do(Store.files, now(), *chosen)
    return o.page(list(map(o.file_object, rows)), limit)


async def _file(runner: Runner, request: Request) -> object:
    return o.file_object(await _find_file(runner, request))


async def _content(runner: Runner, request: Request) -> object:
    store, row = runner.keeper.store, await _find_file(runner, request)
    with store.reporting():
        status = (path := store.path(row.id)).stat()
    headers = {"x-content-type-options": "nosniff"}
    return Download(path, 200, headers, "application/octet-stream", stat_result=status)


async def _delete(runner: Runner, request: Request) -> object:
    row = await _find_file(runner, request)
    await runner.keeper.do(Store.delete_file, row.id, now())
    return o.DeletedFile(id=row.id, object="file", deleted=True)


async def _create(runner: Runner, request: Request) -> object:
    asked, created = parse(await _read(request), o.BatchRequest), now()
    if runner.unfinished >= _MAX_WAITING:
        raise Refusal(Fault.FULL, f"{_MAX_WAITING:,} batches are waiting; try again later")
    row = BatchRow(
        id=Store.new_id("batch_"),
        endpoint=asked.endpoint,
        input_file_id=asked.input_file_id,
        completion_window=asked.completion_window,
        metadata=json.dumps(asked.metadata),
        created_at=created,
        expires_at=created + asked.seconds,
        keep_seconds=asked.output_expires_after.seconds if asked.output_expires_after else o.KEEP,
        output_file_id=Store.new_id(),
        error_file_id=Store.new_id(),
    )
    if not await runner.keeper.do(Store.add_batch, row):
        raise InputError(
            f"there is no file {row.input_file_id!r} with the purpose 'batch'; upload one"
        )
    runner.add(row.id)
    return o.batch_object(row)


async def _batches(runner: Runner, request: Request) -> object:
    limit = _whole("limit", request.query_params.get("limit", "20"), 100)
    rows = await runner.keeper.do(Store.batches, request.query_params.get("after"), limit + 1)
    return o.page([o.batch_object(row, runner.problems.get(row.id)) for row in rows], limit)


async def _batch(runner: Runner, request: Request) -> object:
    row = await _find_batch(runner, request)
    return o.batch_object(row, runner.problems.get(row.id))


async def _cancel(runner: Runner, request: Request) -> object:
    row = await runner.keeper.do(Store.cancel, (await _find_batch(runner, request)).id, now())
    if row.status not in ("cancelling", "cancelled"):
        raise InputError(f"the batch cannot be cancelled, as it has already {row.status}")
    runner.stop(row.id)
    return o.batch_object(row)


async def _find_file(runner: Runner, request: Request) -> FileRow:
    if row := await runner.keeper.do(Store.file, id_ := request.path_params["id"], now()):
        return row
    raise Refusal(Fault.NO_OBJECT, f"there is no file {id_!r}; it may have expired")


async def _find_batch(runner: Runner, request: Request) -> BatchRow:
    if row := await runner.keeper.do(Store.batch, id_ := request.path_params["id"]):
        return row
    raise Refusal(Fault.NO_OBJECT, f"there is no batch {id_!r}; see GET /v1/batches")


async def _read(request: Request) -> bytes:
    body = b""
    try:
        async with asyncio.timeout(_PATIENCE):
            async for piece in request.stream():
                if len(body := body + piece) > _MAX_BODY:
                    raise too_large(len(body), _MAX_BODY, "bytes or more")
    except (TimeoutError, ClientDisconnect):
        raise Refusal(Fault.SLOW, "the body did not arrive") from None
    return body


def _whole(name: str, text: str, most: int) -> int:
    if re.fullmatch("[0-9]{1,12}", text) and 1 <= int(text) <= most:
        return int(text)
    raise InputError(f"{name} must be a whole number from 1 to {most}, not {text!r}")


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    reply: object  # its shape, or else its media type
    view: Callable[[Runner, Request], Awaitable[object]]

    async def answer(self, runner: Runner, request: Request) -> Response:
        reply = await self.view(runner, request)
        if isinstance(reply, Response):
            return reply
        return Response(orjson.dumps(reply), media_type="application/json")


OPERATIONS = [
    Operation("POST", "/v1/files", "Upload a batch's input", o.FileObject, _upload),
    Operation("GET", "/v1/files", "List the files", o.FileList, _files),
    Operation("GET", "/v1/files/{id}", "One file", o.FileObject, _file),
    Operation("DELETE", "/v1/files/{id}", "Delete a file", o.DeletedFile, _delete),
    Operation(
        "GET", "/v1/files/{id}/content", "Download a file", "application/octet-stream", _content
    ),
    Operation("POST", "/v1/batches", "Create a batch", o.BatchObject, _create),
    Operation("GET", "/v1/batches", "List the batches", o.BatchList, _batches),
    Operation("GET", "/v1/batches/{id}", "One batch", o.BatchObject, _batch),
    Operation("POST", "/v1/batches/{id}/cancel", "Cancel a batch", o.BatchObject, _cancel),
]
