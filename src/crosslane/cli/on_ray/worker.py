"""What an engine does with a piece: read it, embed it, write it, and give a receipt."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crosslane.cli.loading import Loader
from crosslane.cli.on_ray.pieces import Piece, Reader
from crosslane.engine import Usage
from crosslane.errors import CrosslaneError, InputError, OutputError, TextError
from crosslane.jobs.tasks import Embed, EmbedChunks
from crosslane.jobs.workers import noun_of
from crosslane.jobs.writing.destination import reporting

# One call, which is also one row group of the output.
_BLOCK_ROWS = 8192
_BLOCK_BYTES = 4 << 20
_ATTEMPTS = 6  # Ray would retry for ever a piece that kills every worker


@dataclass(frozen=True)
class Job:
    task: Embed | EmbedChunks
    loader: Loader
    id_type: Any  # None without ids
    drafts: Path
    output: Path  # for messages


@dataclass
class Receipt:
    piece: int
    file: str  # among the drafts
    engine: str
    max_length: int
    texts: int = 0
    empty_texts: int = 0
    rows: int = 0
    seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    devices: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Worker:
    """Several threads may each give it a piece."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._name = secrets.token_hex(8)
        self._thread = threading.local()
        try:
            self._model = job.loader.load()
        except CrosslaneError as error:
            raise type(error)(f"{error} (on {socket.gethostname()})") from error
        if noun_of(self._model) == "image":
            raise InputError(
                f"{job.loader.name} takes images, and --ray reads only texts; leave --ray out"
            )
        self._no_results = job.task(self._model, [], Usage())  # checks the task's options

    def __call__(self, piece: Piece) -> Receipt:
        job, started = self._job, time.perf_counter()
        if not job.drafts.is_dir():
            raise OutputError(
                f"cannot write {job.output}: {socket.gethostname()} does not see its folder; "
                "write to a file system that every node shares"
            )
        if len(list(job.drafts.glob(f"{piece.number}-*"))) >= _ATTEMPTS:
            raise piece.file.error(
                piece.start,
                f"{_ATTEMPTS} workers died on the {piece.stop - piece.start:,} rows from here; "
                "see that the nodes have enough memory, and see Ray's logs",
            )
        draft = job.drafts / f"{piece.number}-{secrets.token_hex(8)}"
        receipt = Receipt(piece.number, draft.name, self._name, self._model.max_length)
        with reporting(job.output), draft.open("xb") as file:
            self._write(self._tables(piece, receipt), file)
            file.flush()
            os.fsync(file.fileno())
        self._describe(receipt)
        receipt.seconds = time.perf_counter() - started
        return receipt

    def _tables(self, piece: Piece, receipt: Receipt) -> Iterator[Any]:
        file, id_type = piece.file, self._job.id_type
        if piece.start == piece.stop:
            ids = None if id_type is None else pa.array([], id_type)
            yield _table(self._no_results, 0, ids, file.label)
        for block in self._blocks(piece):
            try:
                texts = _texts(block[file.text_column])
                results = self._job.task(self._model, texts, receipt.usage)
            except TextError as error:
                row = piece.start + receipt.texts + error.index
                raise file.error(row, f"the text {error.reason}") from error
            ids = None if id_type is None else block[file.id_column].cast(id_type)
            yield _table(results, piece.first_row + receipt.texts, ids, file.label)
            receipt.texts += len(texts)
            receipt.empty_texts += texts.count("")
            receipt.rows += len(results.values)

    def _blocks(self, piece: Piece) -> Iterator[Any]:
        reader = vars(self._thread).setdefault("reader", Reader())
        batches, rows, size = [], 0, 0
        for batch in reader.read(piece):
            batches.append(batch)
            rows, size = rows + len(batch), size + batch.nbytes
            if rows >= _BLOCK_ROWS or size >= _BLOCK_BYTES:
                yield pa.Table.from_batches(batches)
                batches, rows, size = [], 0, 0
        if batches:
            yield pa.Table.from_batches(batches)

    @staticmethod
    def _write(tables: Iterator[Any], file: BinaryIO) -> None:
        first = next(tables)
        # Vectors hardly compress, and have neither repeats nor a useful least and greatest.
        plain = [name for name in first.column_names if name != "embedding"]
        writer = pq.ParquetWriter(
            file,
            first.schema,
            compression=dict.fromkeys(plain, "snappy"),
            use_dictionary=["file"],
            write_statistics=plain,
        )
        try:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
            writer.close()
        finally:
            with suppress(OSError, pa.ArrowException):  # it must not hide a first failure
                writer.close()
            writer.is_open = False

    def _describe(self, receipt: Receipt) -> None:
        status, prompt = self._model.status(), self._job.task.prompt
        used = {name for plan, count in status.batches.items() if count for name in plan.split("+")}
        for lane in [lane for lane in status.lanes if lane.device in used] or status.lanes[:1]:
            # Every engine knows its GPU as cuda:0.
            receipt.devices.append(f"{lane.device.partition(':')[0]} in {lane.precision}")
        if prompt is not None and not self._model.prompts[prompt]:
            receipt.notes.append(
                f"The model has no {prompt} prompt, so nothing was added; see --prefix."
            )
        receipt.notes += [
            f"A {lane.device} lane on {socket.gethostname()} failed, "
            f"and its work was done elsewhere: {lane.problem}"
            for lane in status.lanes
            if lane.problem is not None
        ]


def _texts(column: Any) -> list[str]:
    try:
        return [text or "" for text in column.cast(pa.large_string()).to_pylist()]
    except (pa.ArrowInvalid, UnicodeDecodeError):
        for index, data in enumerate(column.cast(pa.large_binary()).to_pylist()):
            try:
                (data or b"").decode()
            except UnicodeDecodeError:
                raise TextError(index, "is not valid UTF-8; export it again") from None
        raise


def _table(results: Any, first_row: int, ids: Any, label: str | None) -> Any:
    index, vectors = results.index.astype(np.int64), results.values
    columns = {"row": first_row + index}
    if ids is not None:
        columns["id"] = ids.take(index) if results.spans else ids
    if label is not None:
        columns["file"] = pa.repeat(label, len(index))
    columns |= {name: offsets.astype(np.int64) for name, offsets in results.spans.items()}
    columns["embedding"] = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
    return pa.table(columns)
