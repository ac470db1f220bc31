"""A batch's input, and the audit of its output."""

import os
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

from benchmarks import BenchmarkError
from benchmarks.pipeline.rig import spread
from benchmarks.prose import Prose
from benchmarks.serving.samples import Vectors

ENDPOINT = "/v1/embeddings"
LINE_BYTES = 4000  # on average
_SPREAD = 2500  # so that some texts fit the model, and their token counts say something
_PHRASES, _PHRASE_TOKENS = 4096, 32


class Input(NamedTuple):
    path: Path
    lines: int
    size: int
    checked: dict[str, str]  # a few texts, by their ids


class _Item(msgspec.Struct):
    embedding: msgspec.Raw  # few are decoded


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Body(msgspec.Struct):
    data: tuple[_Item]
    usage: _Usage


class _Response(msgspec.Struct):
    body: _Body


class _Result(msgspec.Struct):
    custom_id: str
    response: _Response


def compose(tokenizer: Tokenizer, count: int) -> list[str]:
    """Phrases in a random order. Word by word, as `Prose` goes, this would take too long."""
    phrases = Prose(tokenizer, "serving batch").write([_PHRASE_TOKENS] * _PHRASES)
    generator, texts = random.Random(0), []
    mean = LINE_BYTES - len(_line(0, ""))
    offsets = [generator.randint(0, _SPREAD) for _ in range(0, count, 2)]
    for length in [mean + sign * offset for offset in offsets for sign in (1, -1)][:count]:
        text = ""
        while len(text) < length:
            text += " ".join(generator.choices(phrases, k=8)) + " "
        texts.append(text[:length])
    return texts


def write(path: Path, texts: Sequence[str]) -> Input:
    with path.open("wb") as file:
        file.writelines(_line(index, text) for index, text in enumerate(texts))
        file.flush()
        os.fsync(file.fileno())  # or it would be written back while something is timed
    checked = {_id(index): texts[index] for index in spread(len(texts))}
    return Input(path, len(texts), path.stat().st_size, checked)


def audit(given: Input, output: Iterable[bytes], tokens: int, width: int) -> Vectors:
    """Raise unless each id has one whole vector, and they took `tokens` in all. Return a few."""
    decode = msgspec.json.Decoder(_Result).decode
    owed, vectors, counted = {_id(index) for index in range(given.lines)}, {}, 0
    for result in map(decode, output):
        id_, body = result.custom_id, result.response.body
        if id_ not in owed:
            raise BenchmarkError(f"{id_} came back twice, or was never sent")
        owed.remove(id_)
        counted += body.usage.prompt_tokens
        if (numbers := bytes(body.data[0].embedding)).count(b",") != width - 1:
            raise BenchmarkError(f"the vector of {id_} is not a list of {width} numbers")
        if id_ in given.checked:
            vectors[given.checked[id_]] = np.array(msgspec.json.decode(numbers), np.float32)
    if owed:
        raise BenchmarkError(f"{len(owed):,} ids did not come back, such as {min(owed)}")
    if counted != tokens:
        raise BenchmarkError(f"the batch counted {counted:,} tokens, and Model.embed {tokens:,}")
    return vectors


def _id(index: int) -> str:
    return f"text-{index:06}"


def _line(index: int, text: str) -> bytes:
    """With no `encoding_format`, so the vectors come back as decimal numbers."""
    body = {"model": "any", "input": text}
    line = {"custom_id": _id(index), "method": "POST", "url": ENDPOINT, "body": body}
    return msgspec.json.encode(line) + b"\n"
