"""A POST that generates. It is read and prepared as any other, and its reply may be a stream."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic

from starlette.types import Send

from crosslane.engine.generation.options import Generation
from crosslane.server import replies
from crosslane.server.exchange import Exchange
from crosslane.server.faults import Fault
from crosslane.server.generation.forms import Form, Place
from crosslane.server.generation.order import Order, Transcript
from crosslane.server.generation.pieces import pieces_of
from crosslane.server.job import Job
from crosslane.server.service import Loaded
from crosslane.server.triage import desk_to_write

_Pieces = AsyncIterator[tuple[int, Generation]]
_SHORT = 512  # tokens. Long prompts that fill the queue do not shut these out.


class GenerationExchange(Exchange):
    _is_streaming = False  # the head of the reply has gone

    async def serve(self, send: Send) -> None:
        self._sender = send
        await super().serve(send)

    def interrupt(self, fault: Fault, message: str) -> None:
        if fault is Fault.SLOW and self._is_streaming:
            fault, message = Fault.LEFT, "the client has stopped reading"
        super().interrupt(fault, message)

    async def _answer(self) -> bytes | memoryview:
        """The whole of the reply, or the last events of a stream."""
        record, loaded = self._record, self._service.ready()
        job = await self._prepare(loaded, await self._read())
        order, form, hosted = job.order, job.finish, loaded.fleet.generators[job.model]
        assert order is not None
        assert isinstance(form, Form)
        record.stage, record.tokens, record.generated = "running", order.prompt_tokens, 0
        record.lane = hosted.lane
        self._claim.queue(job.model, record.tokens, 4 * record.tokens, record.tokens <= _SHORT)
        self._watch_client()
        transcripts, queued = [Transcript() for _ in range(order.choice_count)], monotonic()
        # Bulk work does not wake the queries' event loop for each token.
        whole = job.offline and not form.is_streamed
        with self._claim.seated(job.model, order.choice_count):
            async with pieces_of(hosted.generator, order, job.offline, whole) as pieces:
                counted = self._counted(pieces, order, queued, whole)
                if form.is_streamed:
                    return await self._stream(loaded, job, form, counted, order.choice_count)
                async for choice, piece in counted:
                    transcripts[choice].add(piece)
        record.stage = "replying"
        desk = desk_to_write(job.offline, sum(each.weight for each in transcripts))
        return await loaded.clerks.write(desk, form, transcripts)

    async def _counted(self, pieces: _Pieces, order: Order, queued: float, whole: bool) -> _Pieces:
        record, unread, first = self._record, dict(enumerate(order.prompts)), None
        async for choice, piece in pieces:
            if first is None:
                first = queued if whole else monotonic()
                record.stage, record.queueing = "generating", first - queued
            if (prompt := unread.pop(choice // order.n, None)) is not None:
                self._advance(len(prompt))
            record.generated = (record.generated or 0) + len(piece.token_ids)
            record.computing = monotonic() - first
            yield choice, piece

    async def _stream(
        self, loaded: Loaded, job: Job, form: Form, pieces: _Pieces, choices: int
    ) -> bytes:
        """The head waits for the first piece, so that a refusal still has its own status."""
        record = self._record
        places: dict[int, Place] = {}
        async for choice, piece in pieces:
            if not self._is_streaming:
                record.total, self._is_streaming = monotonic() - record.began, True
                await self._sender(replies.stream_start(record))
                if form.is_chat:
                    await self._send_events(form.opening(choices))
            if piece.text or piece.logprobs or piece.finish_reason:
                said, place = Transcript(piece), places.get(choice, Place(choice))
                desk = desk_to_write(job.offline, said.weight)
                data, places[choice] = await loaded.clerks.do(desk, form.chunk, place, said)
                await self._send_events(data)
                await asyncio.sleep(0)
        return form.ending(record.generated or 0)

    async def _send_events(self, data: bytes) -> None:
        self.waiting_since = monotonic()
        await self._sender({"type": "http.response.body", "body": data, "more_body": True})
        self.waiting_since = None

    async def _send(self, send: Send, start: dict[str, object], body: bytes | memoryview) -> None:
        if not self._is_streaming:
            await super()._send(send, start, body)
            return
        self.waiting_since = monotonic()
        last = body if self._record.status == 200 else b"data: %b\n\n" % bytes(body)
        await send({"type": "http.response.body", "body": last})
