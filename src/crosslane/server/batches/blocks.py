"""A block of a batch's lines, in a helper: from the input to tokens, and from rows to results."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import PickleBuffer
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from crosslane.errors import InputError
from crosslane.jobs.store import Progress
from crosslane.jobs.store.store import MAX_PROBLEMS
from crosslane.program import Batch
from crosslane.server.apis import ENDPOINTS
from crosslane.server.apis.endpoint import parse
from crosslane.server.apis.unsupported import unsupported
from crosslane.server.batches.survey import MAX_ID, Cut, Line, identify, lines
from crosslane.server.catalog import Catalog
from crosslane.server.faults import Fault, Refusal, as_refusal, dialect_of
from crosslane.server.generation.forms import Form
from crosslane.server.generation.order import Order
from crosslane.server.intake import Envelope, Intake, too_large
from crosslane.server.job import Job
from crosslane.server.monitoring.messages import described


@dataclass(frozen=True)
class Block:
    batch_id: str
    endpoint: str
    model: str | None
    path: Path
    start: Cut
    stop: int
    repeats: list[bytes]  # as in a Survey
    verdict: tuple[str, str] | None = None  # a code and a message for every line, in place of a run

    def request_id(self, number: int) -> str:
        return f"batch_req_{self.batch_id.removeprefix('batch_')}_{number}"


class _Entry(NamedTuple):
    number: int
    custom_id: str | None
    outcome: Job | Refusal | tuple[str, str]
    tokens: int = 0
    group: int = 0  # the batch that it is in, or its order


def prepare(catalog: Catalog, block: Block) -> tuple[list[Any], Any, list[dict[str, Any]]]:
    """What to run, sealed bytes for `finish`, and our own faults, for the log.

    What runs is a few Batches, or for a generator each line's Order.
    """
    groups: dict[int, list[Batch]] = {}  # those pooled differently stay apart
    entries, orders = [], list[Order]()
    crashes: list[dict[str, Any]] = []
    for entry in _entries(replace(catalog, default=block.model), block, crashes):
        if isinstance(job := entry.outcome, Job) and (batch := job.batch) is not None:
            groups.setdefault(batch.pool_from, []).append(batch)
            entry = entry._replace(tokens=batch.token_count, group=[*groups].index(batch.pool_from))
            job.batch = None
        elif isinstance(job, Job) and (order := job.order) is not None:
            entry = entry._replace(tokens=order.prompt_tokens, group=len(orders))
            orders.append(order)
            job.order = None
        entries.append(entry)
    batches = [Batch.joined(group) for group in groups.values()]
    return orders or batches, PickleBuffer(pickle.dumps(entries)), crashes


def finish(catalog: Catalog, block: Block, sealed: bytes, groups: Sequence[Any]) -> Progress:
    """`groups` has the rows of each Batch, or each Order's transcripts or refusal."""
    generates = ENDPOINTS[block.endpoint].generates
    rows = [] if generates else [np.concatenate(parts) for parts in groups]
    output, errors = [], []
    tokens = inputs = truncated = 0
    problems: list[dict[str, object]] = []
    for number, custom_id, outcome, count, group in pickle.loads(sealed):
        id_ = block.request_id(number)
        result = {"id": id_, "custom_id": custom_id, "response": None, "error": None}
        if isinstance(outcome, Job) and isinstance(groups[group], Refusal):
            outcome = groups[group]
        if isinstance(outcome, Job):
            if generates:
                own = groups[group]
            else:
                own, rows[group] = [rows[group][: outcome.inputs]], rows[group][outcome.inputs :]
            try:
                body = orjson.Fragment(bytes(outcome.finish(catalog, own)))
            except InputError as error:
                outcome = as_refusal(error)
            else:
                result["response"] = {"status_code": 200, "request_id": id_, "body": body}
                output.append(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
                tokens += count
                inputs += outcome.inputs
                truncated += outcome.truncated
                continue
        if is_refused := isinstance(outcome, Refusal):
            status, body = dialect_of(block.endpoint).error(outcome, id_)
            result["response"] = {"status_code": status, "request_id": id_, "body": body}
            outcome = outcome.fault.code, outcome.message
        problem = {"code": outcome[0], "message": f"line {number}: {outcome[1]}", "line": number}
        errors.append(orjson.dumps(result | {"error": problem}, option=orjson.OPT_APPEND_NEWLINE))
        if is_refused and len(problems) < MAX_PROBLEMS:
            problems.append(problem | {"param": None})
    written: Any = [PickleBuffer(b"".join(each)) for each in (output, errors)]
    counts = len(output), len(errors), tokens
    span = block.start.offset, block.stop
    return Progress(*span, written[0], written[1], *counts, problems, inputs, truncated)


def _entries(catalog: Catalog, block: Block, crashes: list[dict[str, Any]]) -> Iterator[_Entry]:
    repeats = {
        n: first for each in block.repeats for n, first in msgspec.msgpack.decode(each).items()
    }
    for (_, number), line, _ in lines(block.path, block.start, block.stop, catalog.limits.body):
        if not line:
            continue
        custom_id = identify(line)
        if number in repeats:  # it gives the id up, so that the id has one result
            message = f"line {repeats[number]} has the same custom_id, {custom_id!r}; change one"
            yield _Entry(number, None, Refusal(Fault.VALUE, message))
        elif block.verdict is not None:
            yield _Entry(number, custom_id, block.verdict)
        else:
            try:
                yield _Entry(number, custom_id, _job(catalog, block, line))
            except Exception as error:  # even a fault of ours fails only its line
                if (refusal := as_refusal(error)).fault is Fault.BUG:
                    crashes.append({"id": block.request_id(number), **described(error)})
                yield _Entry(number, custom_id, refusal)


def _job(catalog: Catalog, block: Block, text: bytes) -> Job:
    if len(text) > catalog.limits.body:
        raise too_large(len(text), catalog.limits.body, "bytes or more")
    line = parse(text, Line)
    if len(line.custom_id) > MAX_ID:
        raise InputError(f"custom_id has more than {MAX_ID} characters; shorten it")
    if line.method != "POST" or line.url not in (None, block.endpoint):
        raise InputError(f"this batch takes only POST {block.endpoint}; correct method and url")
    intake = Intake(catalog, Envelope(None, True, len(text), ()))
    job = ENDPOINTS[block.endpoint].prepare(intake, memoryview(line.body))
    if isinstance(job.finish, Form) and job.finish.is_streamed:
        raise unsupported("stream", "a batch's results go to a file, so leave it out")
    if job.model != block.model:
        raise InputError(f"this batch is for {block.model}; put {job.model} in a batch of its own")
    return job
