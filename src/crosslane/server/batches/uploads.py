"""An upload, from a multipart body to a synced file, a piece at a time and off the event loop."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from crosslane.engine.waiting import aside
from crosslane.errors import InputError
from crosslane.scheduling.work import NEVER
from crosslane.server.faults import Fault, Refusal
from crosslane.server.intake import too_large

MAX_FILE = 2**30  # bytes
_MAX_REST = 2**13  # bytes of the other fields, and all the headers
_PATIENCE = 60.0  # seconds, for each piece


class Upload:
    """The part named `file` goes to `path`. The others are kept as text."""

    def __init__(self, boundary: bytes, path: Path) -> None:
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self.size = self._received = 0
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._name, self._is_whole = "", False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_part_data,
                "on_end": self._on_end,
            },
        )
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")

    def write(self, piece: bytes) -> None:
        self._parser.write(piece)
        self._received += len(piece)
        if self.size > MAX_FILE:
            raise too_large(self.size, MAX_FILE, "bytes or more in its file")
        if self._received - self.size > _MAX_REST:
            raise InputError(
                "the form holds too much beside its file; send only purpose and expires_after"
            )

    def finish(self) -> None:
        if not self._is_whole:
            raise InputError("the form ends before its last boundary; send it again")
        if self.filename is None:
            raise InputError("the form has no part named file; add one")
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, which has been reported
            self._file.close()

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._name, self._disposition = options.get(b"name", b"").decode(errors="replace"), b""
        if self._name == "file":
            if self.filename is not None:
                raise InputError("the form has two files; upload one at a time")
            self.filename = options.get(b"filename", b"").decode(errors="replace")

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self.size += self._file.write(memoryview(data)[start:end])
        else:
            self.fields[self._name] = self.fields.get(self._name, "") + data[start:end].decode(
                errors="replace"
            )

    def _on_end(self) -> None:
        self._is_whole = True


async def receive(request: Request, path: Path) -> Upload:
    """If it raises, the caller removes `path`."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError("the body must be multipart/form-data, with the parts file and purpose")
    if (length := int(request.headers.get("content-length", 0))) > MAX_FILE + _MAX_REST:
        raise too_large(length, MAX_FILE, "bytes")
    pieces, upload = request.stream(), None
    try:
        upload = Upload(options[b"boundary"], path)
        while piece := await asyncio.wait_for(anext(pieces), _PATIENCE):
            await aside(NEVER, partial(upload.write, piece), offline=True)
        await aside(NEVER, upload.finish, offline=True)
    except FormParserError as error:
        raise InputError(f"the body is not a valid multipart form: {error}") from None
    except TimeoutError:
        raise Refusal(Fault.SLOW, f"the body stopped for {_PATIENCE:.0f} seconds") from None
    except ClientDisconnect:
        raise Refusal(Fault.LEFT, "the client has left") from None
    finally:
        if upload is not None:
            upload.close()
    return upload
