"""Turns a block of texts into requests that give the vectors of a local run."""

import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

import msgspec
import numpy as np

from crosslane.engine import Usage, arguments
from crosslane.errors import InputError, TextError
from crosslane.jobs.remote.client import Client, ServerError, message_of
from crosslane.jobs.remote.particulars import Particulars
from crosslane.jobs.results import Results
from crosslane.jobs.tasks import Embed
from crosslane.jobs.workers import About, T
from crosslane.program import Floats

_IN_FLIGHT = 4  # so that the server tokenizes, runs and writes at once
_IMAGE_BYTES = 4 << 20  # that a request gathers, so that a block's files are never all in memory
_ABOUT_A_TEXT = re.compile(r"(?:text|image) (\d+) (.*)", re.DOTALL)


class _Info(msgspec.Struct):
    model_type: dict[str, Any]
    max_input_length: int
    max_client_batch_size: int
    crosslane: Particulars


class _Vector(msgspec.Struct):
    embedding: str


class _Tokens(msgspec.Struct):
    total_tokens: int


class _Reply(msgspec.Struct):
    data: list[_Vector]
    usage: _Tokens


class Remote:
    in_flight = _IN_FLIGHT

    def __init__(self, url: str, model: str, key: str | None, task: Embed) -> None:
        self._client, self._model = Client(url, model, key, _IN_FLIGHT), model
        self.url = self._client.url
        self._info = info = self._ask_info()
        if "embedding" not in info.model_type and info.crosslane.input == "text":
            does = "generates text" if "generator" in info.model_type else "scores or classifies"
            raise InputError(f"{model} cannot embed: it {does}; name another model")
        served = info.crosslane
        self.overrides = served.overrides
        self.about = About(
            served.digest,
            served.precision,
            info.max_input_length,
            served.prompts,
            noun=served.input,
        )
        self._width = arguments.whole_number(
            "dimensions", task.dimensions or served.dimensions, 1, served.dimensions
        )
        self._prefix = task.prefix or ""
        self._fields = {
            "encoding_format": "base64",
            "dimensions": self._width,
            "normalize": served.normalize if task.normalize is None else task.normalize,
            "truncate": task.long_text == "truncate",
            "prompt_name": self._prompt_name(task, served),
        }

    def __call__(self, texts: list[str], usage: Usage) -> Results:
        vectors, used = np.empty((len(texts), self._width), np.float32), Usage()
        (self._send_images if self.about.noun == "image" else self._send_texts)(
            vectors, texts, used
        )
        if texts:
            self._check_model()
        usage.tokens += used.tokens
        usage.truncated += used.truncated
        return Results("embedding", vectors, np.arange(len(texts)))

    def launch(self, work: Callable[[], T]) -> Future[T]:
        """Not in a pool, whose threads would keep a stopped job waiting for the server."""
        future: Future[T] = Future()

        def settle() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        Thread(target=settle, name="crosslane-request", daemon=True).start()
        return future

    def places(self) -> dict[str, str]:
        return {self.url: self.about.precision}

    def failures(self) -> dict[str, str]:
        return {}

    def close(self) -> None:
        self._client.close()

    def _send_texts(self, vectors: Floats, texts: list[str], used: Usage) -> None:
        if self._prefix:
            texts = [self._prefix + text for text in texts]
        # The server refuses an empty text, but takes its tokens. Those would slow the others.
        rows = [row for row, text in enumerate(texts) if text]
        self._fill(vectors, rows, [texts[row] for row in rows], used)
        if empty := [row for row, text in enumerate(texts) if not text]:
            self._fill(vectors, empty[:1], [self._info.crosslane.empty_text_ids], used)
            vectors[empty] = vectors[empty[0]]

    def _send_images(self, vectors: Floats, paths: list[str], used: Usage) -> None:
        inputs, size = [], 0
        for row, path in enumerate(paths):
            try:
                with Path(path).open("rb") as file:  # more than a body would be refused anyway
                    data = file.read(self._info.crosslane.max_body_bytes)
            except OSError as error:
                raise TextError(row, f"cannot be read ({error.strerror})") from None
            inputs.append({"image": b2a_base64(data, newline=False).decode()})
            size += len(data)
            if size >= _IMAGE_BYTES or row == len(paths) - 1:
                self._fill(vectors, [*range(row + 1 - len(inputs), row + 1)], inputs, used)
                inputs, size = [], 0

    def _fill(self, vectors: Floats, rows: list[int], inputs: Sequence[Any], used: Usage) -> None:
        """In as many requests as the server's limits call for."""
        if not rows:
            return
        if len(rows) <= self._info.max_client_batch_size:
            body = self._body(rows, inputs)
            if len(body) <= self._info.crosslane.max_body_bytes:
                reply = self._client.ask("/v1/embeddings", body)
                if reply.status == 200:
                    vectors[rows] = self._vectors(reply.data, len(rows), used)
                    used.truncated += int(reply.headers.get("x-truncated", 0))
                    return
                if reply.status != 413:
                    if bad := _ABOUT_A_TEXT.fullmatch(message_of(reply)):
                        raise TextError(rows[int(bad[1])], bad[2])
                    raise self._client.refusal(reply)
        if len(rows) == 1:
            raise TextError(rows[0], "is too large for the server; raise its --max-body")
        half = len(rows) // 2
        self._fill(vectors, rows[:half], inputs[:half], used)
        self._fill(vectors, rows[half:], inputs[half:], used)

    def _body(self, rows: list[int], inputs: Sequence[Any]) -> bytes:
        try:
            return msgspec.json.encode({**self._fields, "input": inputs})
        except UnicodeEncodeError as error:
            row = rows[inputs.index(error.object)]
            raise TextError(row, "holds half of a surrogate pair; mend it") from None

    def _vectors(self, data: bytes, count: int, used: Usage) -> Floats:
        try:
            reply = msgspec.json.decode(data, type=_Reply)
            numbers = b"".join([a2b_base64(vector.embedding) for vector in reply.data])
            vectors = np.frombuffer(numbers, np.float32).reshape(count, self._width)
        except (ValueError, msgspec.DecodeError):
            raise self._stranger() from None
        used.tokens += reply.usage.total_tokens
        return vectors

    def _ask_info(self) -> _Info:
        reply = self._client.ask("/info")
        if reply.status == 404 and "no such model" in (message := message_of(reply)):
            way_out = message.partition("; ")[2]
            raise ServerError(f"the server {self.url} does not serve {self._model}; {way_out}")
        if reply.status not in (200, 404):
            raise self._client.refusal(reply)
        try:
            return msgspec.json.decode(reply.data, type=_Info)
        except msgspec.DecodeError:
            raise self._stranger() from None

    def _check_model(self) -> None:
        """After each block, since a restart may fall between two requests and go unseen."""
        self._info = self._ask_info()
        served = self._info.crosslane
        if (served.digest, served.precision) != (self.about.digest, self.about.precision):
            raise ServerError(
                f"the server {self.url} came back with another model or precision as "
                f"{self._model}; start it as it was, and run the command again"
            )

    def _prompt_name(self, task: Embed, served: Particulars) -> str | None:
        if task.prefix is None:
            if task.prompt is not None and task.prompt not in served.prompts:
                names = ", ".join(served.prompts)
                raise InputError(
                    f"{self._model} has no prompt named {task.prompt!r}; use one of {names}"
                )
            return task.prompt
        # A prefix is sent as part of the text, under a prompt that adds nothing.
        prompts = [(None, served.default_prompt), *served.prompts.items()]
        blank = [name for name, text in prompts if not text]
        if not blank or (task.prefix and not served.pools_prompt):
            why = "leaves its prompt out of pooling" if blank else "always gets a prompt there"
            raise InputError(
                f"--prefix cannot be used with --server, as {self._model} {why}; "
                "use --prompt, or leave out --server"
            )
        return blank[0]

    def _stranger(self) -> ServerError:
        return ServerError(
            f"{self.url} does not answer as this version of crosslane serve does; "
            "check --server, or upgrade the server"
        )
