"""`crosslane generate`: answer a prompt, or go on from it, on standard output as it comes."""

import json
import os
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from typer import Option

from crosslane.cli import options as o
from crosslane.cli.job import from_shell
from crosslane.cli.loading import Loader, refuse_graph
from crosslane.cli.outputs import ending_if_the_reader_leaves, keep_apart, tracing
from crosslane.cli.terminal import say
from crosslane.cli.wording import count, listed
from crosslane.engine import Model
from crosslane.engine.generation.options import Generation, Options
from crosslane.errors import InputError
from crosslane.jobs.writing.destination import open_destination, reporting

_MOST_BYTES = 2**26  # of a prompt or a schema
# What a terminal would obey is spelled out. A carriage return, which could hide a line, is dropped.
_CONTROLS = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"]
_HARMLESS = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\r"): ""}


def _flag(metavar: str, help_: str, default: bool | str = True) -> Any:
    return Option(metavar=metavar, help=help_, show_default=default)


def generate(
    model: o.ModelName,
    prompt: Annotated[str | None, _flag("TEXT", "What to answer.", "standard input")] = None,
    system: Annotated[str | None, _flag("TEXT", "A system message, to come before it.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Go on from the prompt, with no chat template.")
    ] = False,
    max_tokens: Annotated[int, _flag("N", "The most tokens to generate.")] = 512,
    temperature: Annotated[float, _flag("T", "0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, _flag("N", "Draw from the N likeliest tokens.")] = None,
    top_p: Annotated[float, _flag("P", "Draw from the likeliest tokens that add up to P.")] = 1.0,
    repetition_penalty: Annotated[
        float, _flag("X", "Above 1, it discourages the tokens of the prompt and the output.")
    ] = 1.0,
    presence_penalty: Annotated[
        float, _flag("X", "Taken off the logit of a token that is in the output.")
    ] = 0.0,
    frequency_penalty: Annotated[
        float, _flag("X", "Taken off a token's logit for each time that it is in the output.")
    ] = 0.0,
    seed: Annotated[int | None, _flag("N", "Makes the draws repeatable.")] = None,
    stop: Annotated[
        list[str] | None, _flag("TEXT", "End just before this text. Repeat it for more.")
    ] = None,
    json_schema: Annotated[
        str | None, _flag("FILE", "Hold the output to the JSON schema in this file.")
    ] = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    threads: o.Threads = None,
    revision: o.Revision = None,
    gpu_memory: o.GpuMemory = None,
    quantize: o.Quantize = None,
    cache: Annotated[str | None, _flag("SIZE", "The size of the KV cache, such as 2GiB.")] = None,
    gpu_layers: Annotated[
        int | None,
        _flag(
            "N", "Put N layers on the GPU, and the rest on a second one or the CPU.", "all that fit"
        ),
    ] = None,
    shares: Annotated[
        str | None, _flag("X,X,...", "Split each layer, with a proportion for each of --device.")
    ] = None,
    trace: o.Trace = None,
) -> None:
    """Answer a prompt, or go on from it."""
    # The model loads last, so that a mistake in a flag or a file is reported at once.
    refuse_graph(model)
    if raw and system is not None:
        raise InputError("--system is for a chat, and --raw turns that off; leave one out")
    system = system and from_shell(system, "--system")
    options = _checked(
        *(max_tokens, temperature, top_k, top_p),
        *(repetition_penalty, presence_penalty, frequency_penalty, seed),
        stop=[from_shell(text, "--stop") for text in stop or ()],
        json_schema=None if json_schema is None else _read_schema(json_schema),
    )
    if trace and json_schema:
        keep_apart(Path(trace), Path(json_schema), "the schema")
    loader = Loader(model, device, precision, threads, revision, gpu_memory, quantize=quantize)
    loader = replace(loader, cache=cache, gpu_layers=gpu_layers, shares=_parse_shares(shares))
    text = _read_prompt() if prompt is None else from_shell(prompt, "--prompt")
    if not text:
        raise InputError("the prompt is empty; give --prompt some text, or pipe some in")

    with (
        ending_if_the_reader_leaves(),
        tracing(trace, None, os.fstat(0) if prompt is None else None),
        open_destination(None, None) as out,
        loader.load() as loaded,
    ):
        generator = loaded._generator_for("generate")
        is_chat = not raw and generator.dialect.chat_template is not None
        if system is not None and not is_chat:
            raise InputError(f"{model} has no chat template, so it takes no --system; leave it out")
        turns = ("system", system), ("user", text)
        chat = [{"role": role, "content": said} for role, said in turns if said is not None]
        with closing(loaded.stream(chat if is_chat else text, **vars(options))) as pieces:
            tally = _write(pieces, out)
        report = _summary(tally, loaded, options)
    say(report)


def _checked(*numbers: object, **others: object) -> Options:
    """A number's error starts with its keyword, which here is a flag."""
    try:
        Options.checked(*numbers)
    except InputError as error:
        keyword, _, rest = str(error).partition(" ")
        raise InputError(f"--{keyword.replace('_', '-')} {rest}") from None
    return Options.checked(*numbers, **others)


@dataclass
class _Tally:
    last: Generation
    tokens: int
    wait: float  # the seconds to the first piece
    rate: float  # tokens a second, after that


def _write(pieces: Iterable[Generation], out: BinaryIO) -> _Tally:
    def send(text: str) -> None:
        with reporting(None):
            out.write((text.translate(_HARMLESS) if out.isatty() else text).encode())
            out.flush()

    started, first = time.monotonic(), None
    tokens, later, ending = 0, 0, ""
    try:
        for piece in pieces:
            now = time.monotonic()
            tokens += len(piece.token_ids)
            later += 0 if first is None else len(piece.token_ids)
            first = first or now
            ending = piece.text[-1:] or ending
            send(piece.text)
    finally:
        if ending not in ("", "\n"):  # so that the next line, be it an error, starts afresh
            send("\n")
    assert first is not None
    return _Tally(piece, tokens, first - started, later / (now - first) if later else 0)


def _summary(tally: _Tally, model: Model, options: Options) -> str:
    devices = listed([f"{lane.device} in {lane.precision}" for lane in model.status().lanes])
    devices += " with quantized weights" * model._generator_for("generate").is_quantized
    rate = f", then {tally.rate:,.1f} tokens/s" if tally.rate else ""
    cut = ""
    if tally.last.finish_reason == "length":
        limit = "--max-tokens" if tally.tokens == options.max_tokens else "the end of the context"
        cut = f"; cut off by {limit}"
    return (
        f"Generated {count(tally.tokens, 'token')} from a prompt of {tally.last.prompt_tokens:,} "
        f"on {devices} ({tally.wait:.2f} s to the first{rate}){cut}."
    )


def _read_prompt() -> str:
    if sys.stdin is None or os.isatty(0):
        raise InputError("there is no prompt; give --prompt, or pipe one in")
    text = _read(0, "standard input")
    return text[:-1].removesuffix("\r") if text.endswith("\n") else text  # echo adds one


def _read_schema(name: str) -> object:
    text = _read(name, name)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}); correct it") from None
    if not isinstance(schema, dict):
        raise InputError(f'{name} must hold a JSON schema, such as {{"type": "object"}}')
    return schema


def _read(source: str | int, name: str) -> str:
    try:
        with open(source, "rb", closefd=isinstance(source, str)) as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise InputError(f"{name} has over {_MOST_BYTES >> 20} MiB; shorten it")
        return data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a mark
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}; check its name") from None
    except UnicodeError:
        raise InputError(f"{name} is not valid UTF-8; save it in that encoding") from None


def _parse_shares(shares: str | None) -> tuple[float, ...] | None:
    try:
        return None if shares is None else tuple(map(float, shares.split(",")))
    except ValueError:
        raise InputError(
            f"--shares must be numbers with commas between, such as 3,1, not {shares!r}"
        ) from None
