"""A first pass over a batch's input, in a helper: its lines, its repeated ids, and its model."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import msgspec

from crosslane.engine.interface import Task
from crosslane.errors import InputError
from crosslane.server.apis.endpoint import parse
from crosslane.server.apis.openai import EmbeddingsRequest
from crosslane.server.catalog import Catalog
from crosslane.server.faults import Refusal
from crosslane.server.images import is_marked
from crosslane.server.intake import Routed, as_items

TASKS: dict[str, Task] = {"/v1/embeddings": "embed", "/v1/rerank": "rerank", "/v2/rerank": "rerank"}
MAX_LINES = 500_000  # and as many blank ones
MAX_ID = 512  # characters

# A stretch ends at a weight: its bytes, and a charge for each string or list, a possible input.
STRETCH_WEIGHT, _ITEM_WEIGHT = 2**15, 64
_IMAGE_WEIGHT = 2**11  # in place of that, since a few bytes may become a whole image
_HEAD = 2**16  # bytes of a line that are searched for its id, if it is not valid
_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.)*")')
_NOT_TEXT = {
    b"\xff\xfe": "UTF-16",
    b"\xfe\xff": "UTF-16",
    b"\x1f\x8b": "compressed",
    b"PK": "compressed",
}


class Line(msgspec.Struct):
    custom_id: str
    body: msgspec.Raw
    method: str = "POST"
    url: str | None = None


class _Named(msgspec.Struct):
    custom_id: str


class Cut(NamedTuple):
    """The start of a line."""

    offset: int
    number: int  # from 1


@dataclass
class Survey:
    cuts: list[Cut] = field(default_factory=list)  # the first is the start, and the last the end
    weights: list[int] = field(default_factory=list)  # of all that is before each cut
    total: int = 0  # lines that are not blank
    # For each stretch, the lines whose id an earlier line has, with that line's number.
    repeats: dict[int, bytes] = field(default_factory=dict)
    model: str | None = None
    problem: tuple[str, str] | None = None  # a code and a message, if no line is to be run


def survey(catalog: Catalog, path: Path, endpoint: str, resume_at: int) -> Survey:
    """It covers what is left from `resume_at`, though the ids before that count."""
    with path.open("rb") as file:
        if kind := _NOT_TEXT.get(file.read(2)):
            return Survey(
                problem=("invalid_file", f"the file is {kind}; upload JSON Lines in UTF-8")
            )
    found, weight, after = Survey(), 0, Cut(0, 1)
    firsts: dict[bytes, int] = {}
    repeats: dict[int, int] = {}

    def cut(at: Cut) -> None:
        if repeats and found.cuts:
            found.repeats[len(found.cuts) - 1] = msgspec.msgpack.encode(repeats)
        repeats.clear()
        found.cuts.append(at)
        found.weights.append(weight)

    for at, line, end in lines(path, Cut(0, 1), path.stat().st_size, catalog.limits.body):
        if at.offset >= resume_at and (
            not found.cuts or weight >= found.weights[-1] + STRETCH_WEIGHT
        ):
            cut(at)
        after = Cut(end, at.number + 1)
        if line and not found.model:
            found.model = _model_of(catalog, line, endpoint)
        charge = _IMAGE_WEIGHT if found.model in catalog.of_images else _ITEM_WEIGHT
        weight += len(line) + charge * (1 + line.count(b'"') // 2 + line.count(b"["))
        found.total += bool(line)
        if max(found.total, at.number - found.total) > MAX_LINES:
            kind = "lines; split it" if line else "blank lines; remove them"
            return Survey(problem=("too_many_lines", f"the file has over {MAX_LINES:,} {kind}"))
        if not line:
            continue
        if (custom_id := identify(line)) is not None:
            key = blake2b(custom_id.encode(), digest_size=16).digest()
            if (first := firsts.setdefault(key, at.number)) != at.number:
                repeats[at.number] = first
    cut(after)
    return found if found.total else Survey(problem=("empty_file", "the file has no requests"))


def lines(path: Path, start: Cut, stop: int, most: int) -> Iterator[tuple[Cut, bytes, int]]:
    """Each with where it starts and ends. One that is longer than `most` is cut just past that."""
    offset, number = start
    with path.open("rb") as file:
        file.seek(offset)
        while offset < stop:
            line = rest = file.readline(most + 2)
            if not line:
                raise OSError(f"{path} is shorter than it was")
            while len(rest) >= most + 2 and not rest.endswith(b"\n"):
                rest = file.readline(most + 2)
            end = file.tell()
            if end - offset == len(line):
                line = line.removeprefix(BOM_UTF8).strip()
            yield Cut(offset, number), line, end
            offset, number = end, number + 1


def identify(line: bytes) -> str | None:
    """Its id, if it has one that can be given back, whatever else is wrong with it."""
    try:
        custom_id = parse(line, _Named).custom_id
    except Refusal:
        if not (found := _ID.search(line[:_HEAD])):
            return None
        try:
            custom_id = parse(found[1], str)
        except Refusal:
            return None
    return custom_id if len(custom_id) <= MAX_ID else None


def _model_of(catalog: Catalog, line: bytes, endpoint: str) -> str | None:
    with suppress(Refusal, InputError):
        body = memoryview(parse(line, Line).body)
        named = parse(body, Routed).model
        if endpoint not in TASKS:
            return catalog.choose_generator(named).name
        may_be_images = catalog.of_images and TASKS[endpoint] == "embed"
        items = as_items(parse(body, EmbeddingsRequest).input) if may_be_images else ()
        return catalog.choose(named, TASKS[endpoint], any(map(is_marked, items[:1]))).name
    return None
