"""One POST, from its first byte to its last: read, admit, prepare, run, finish, send."""

import asyncio
from time import monotonic
from typing import Any

from starlette.types import Receive, Scope, Send

from crosslane.preemption.guest import is_guest
from crosslane.server import replies, triage
from crosslane.server.admission import Claim
from crosslane.server.apis import Endpoint
from crosslane.server.faults import Fault, Refusal, as_refusal, dialect_of
from crosslane.server.front import PREFIXES
from crosslane.server.intake import Envelope, Misjudged, NeedsDecoding, too_large
from crosslane.server.job import Job
from crosslane.server.record import Record
from crosslane.server.service import Loaded, Service
from crosslane.server.triage import Desk

_PIECE = 2**18  # bytes of a reply, which the event loop writes in about 0.1 ms


class Exchange:
    def __init__(
        self, service: Service, endpoint: Endpoint, scope: Scope, receive: Receive
    ) -> None:
        self._service, self._endpoint, self._scope, self._receive = (
            service,
            endpoint,
            scope,
            receive,
        )
        self._record = Record(replies.new_id(), endpoint.path, monotonic(), scope[PREFIXES].offline)
        self._claim = Claim(service.admission)
        self._task = asyncio.current_task()
        self._watcher: asyncio.Future[Any] | None = None
        self._interruption: Refusal | None = None
        self.waiting_since: float | None = self._record.began

    async def serve(self, send: Send) -> None:
        service, record = self._service, self._record
        service.running[record] = self
        try:
            status, headers, body = await self._outcome()
            record.status, record.stage = status, "replying"
            await self._send(send, replies.start(status, record.id, len(body), headers), body)
        except asyncio.CancelledError:
            record.status, record.fault = Fault.LEFT.status, self._why_cancelled().fault.code
        finally:
            self._claim.release()
            del service.running[record]
            service.account(record)

    def interrupt(self, fault: Fault, message: str) -> None:
        if self._interruption is None and self._task is not None:
            self._interruption = Refusal(fault, message)
            self._task.cancel()

    async def _outcome(self) -> tuple[int, replies.Headers, bytes | memoryview]:
        record = self._record
        try:
            body = await self._answer()
            record.total = monotonic() - record.began
            return 200, replies.result_headers(record), body
        except asyncio.CancelledError:
            refusal = self._why_cancelled()
        except Exception as error:
            if (refusal := as_refusal(error)).fault is Fault.BUG:
                self._service.log.crash(record.id, error)
        finally:
            if (watcher := self._watcher) is not None:
                self._watcher = None
                watcher.cancel()
        record.fault, record.total = refusal.fault.code, monotonic() - record.began
        try:
            return replies.refusal_reply(refusal, dialect_of(record.route), record.id)
        finally:
            del refusal  # its traceback leads back to this frame, and holds the body

    async def _answer(self) -> bytes | memoryview:
        record, loaded = self._record, self._service.ready()
        job = await self._prepare(loaded, await self._read())
        parts = []
        if job.batch is not None:
            record.stage, record.tokens, queued = "running", job.batch.token_count, monotonic()
            most = loaded.fleet.models[job.model].slice_tokens
            held = 4 * job.numbers + (0 if job.batch.items is None else job.batch.items.nbytes)
            waiting = self._claim.queue(job.model, record.tokens, held, record.tokens <= most)
            if job.offline or waiting > most:
                self._watch_client()
            parts = await loaded.fleet.run(job, record, self._advance, self._service.is_alone())
            record.queueing = max(monotonic() - queued - record.computing, 0.0)
        record.stage = "replying"
        return await loaded.clerks.finish(job, parts)

    async def _read(self) -> list[bytes]:
        record, most, chunks = self._record, self._service.settings.limits.body, []
        for name, value in self._scope["headers"]:
            if name == b"content-length" and int(value) > most:
                raise too_large(int(value), most, "bytes")
        while True:
            message = await self._receive()
            if message["type"] != "http.request":
                raise Refusal(Fault.LEFT, "the client has left")
            chunks.append(chunk := message.get("body", b""))
            record.size += len(chunk)
            if record.size > most:
                raise too_large(record.size, most, "bytes or more")
            self._claim.arrive(len(chunk))
            if not message.get("more_body"):
                self.waiting_since = None
                return chunks

    async def _prepare(self, loaded: Loaded, chunks: list[bytes]) -> Job:
        record, endpoint, began = self._record, self._endpoint, monotonic()
        offline_url, model = self._scope[PREFIXES]
        record.stage, envelope = (
            "tokenizing",
            Envelope(model, offline_url, record.size, (), None, False),
        )
        if triage.is_tiny(chunks, record.size):
            job = await self._prepare_at(Desk.LOOP, loaded, envelope, chunks)
        else:
            guess = triage.looks_offline(loaded.catalog, endpoint, offline_url, chunks, record.size)
            try:
                job = await self._prepare_as(guess, loaded, envelope, chunks)
            except Misjudged:
                job = await self._prepare_as(not guess, loaded, envelope, chunks)
        record.offline = job.offline = job.offline or is_guest()
        record.model, record.inputs, record.characters = job.model, job.inputs, job.characters
        record.truncated, record.tokenizing = job.truncated, monotonic() - began
        self._claim.enter(job.offline)
        return job

    async def _prepare_as(
        self, offline: bool, loaded: Loaded, envelope: Envelope, chunks: list[bytes]
    ) -> Job:
        self._record.offline = offline
        self._claim.enter(offline)
        desk = triage.desk_to_read(self._endpoint, offline, chunks, envelope.size)
        return await self._prepare_at(desk, loaded, envelope._replace(guess=offline), chunks)

    async def _prepare_at(
        self, desk: Desk, loaded: Loaded, envelope: Envelope, chunks: list[bytes]
    ) -> Job:
        # What may be a short query is not refused early: those have a queue of their own.
        if desk in (Desk.LONG, Desk.OFFLINE):
            envelope = envelope._replace(
                full=self._service.admission.full_queues(), may_decode=True
            )
        if desk is not Desk.LOOP:
            self._watch_client()
        try:
            return await loaded.clerks.prepare(desk, self._endpoint.path, envelope, chunks)
        except NeedsDecoding as need:
            offline = self._record.offline = need.offline
        self._claim.enter(offline)
        return await self._prepare_at(
            Desk.OFFLINE if offline else Desk.LONG, loaded, envelope, chunks
        )

    async def _send(self, send: Send, start: dict[str, object], body: bytes | memoryview) -> None:
        self.waiting_since = monotonic()
        await send(start)
        for at in range(0, len(body), _PIECE):
            piece, is_last = bytes(body[at : at + _PIECE]), at + _PIECE >= len(body)
            await send({"type": "http.response.body", "body": piece, "more_body": not is_last})
            if not is_last:
                await asyncio.sleep(0)
                self.waiting_since = monotonic()

    def _advance(self, tokens: int) -> None:
        self._record.tokens_done += tokens
        self._claim.advance(tokens)

    def _watch_client(self) -> None:
        """With the body read, the next message is that the client has left."""
        if self._watcher is None:
            self._watcher = asyncio.ensure_future(self._receive())
            self._watcher.add_done_callback(self._on_leaving)

    def _on_leaving(self, watcher: asyncio.Future[Any]) -> None:
        if watcher is self._watcher:
            self.interrupt(Fault.LEFT, "the client has left")

    def _why_cancelled(self) -> Refusal:
        assert self._task is not None
        self._task.uncancel()
        why, self._interruption = self._interruption, None
        return why or Refusal(Fault.UNAVAILABLE, "the server is stopping; try again")
