"""The flags and variables of text-embeddings-inference (TEI), rewritten as our own flags."""

import ipaddress
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from crosslane.cli.serve import values
from crosslane.errors import InputError

_MODEL = "MODEL"
_OUR_KEY = "CROSSLANE_API_KEY"
_RENAMED = {
    "--model-id": _MODEL,
    "--served-model-name": "--name",
    "--hostname": "--host",
    "--dtype": "--precision",
    "--max-concurrent-requests": "--max-requests",
    "--max-client-batch-size": "--max-inputs",
    "--payload-limit": "--max-body",
    "--tokenization-workers": "--helpers",
}
_SAME = (
    "--revision",
    "--pooling",
    "--port",
    "--api-key",
    "--auto-truncate",
    "--default-prompt",
    "--default-prompt-name",
    "--cors-allow-origin",
)
_HUB = ("--hf-token", "--huggingface-hub-cache")
_NO_EFFECT = {
    "--max-batch-tokens": "each device sizes its own batches",
    "--max-batch-requests": "each device sizes its own batches",
    "--prometheus-port": "/metrics is on the server's own port",
    "--otlp-endpoint": "no traces are exported",
    "--otlp-service-name": "no traces are exported",
    "--disable-spans": "no traces are exported",
    "--uds-path": "the models run in this process",
}
_VALUED = {*_RENAMED, *_SAME, *_HUB, *_NO_EFFECT, "--dense-path"} - {
    "--auto-truncate",
    "--disable-spans",
}
# The hub's client reads its own two variables, and JSON_OUTPUT would change nothing.
_VARIABLES = {_OUR_KEY: "--api-key"} | {
    flag[2:].upper().replace("-", "_"): flag
    for flag in (*_RENAMED, *_SAME, *_NO_EFFECT, "--dense-path")
}
# Flags that make the same choice, so that either beats the other's variable.
_RIVALS = {"--no-auto-truncate": "--auto-truncate", "--default-prompt-name": "--default-prompt"}

_PRECISIONS = {"float16": "auto", "float32": "fp32", "bfloat16": "bf16"}
_MOST_HELPERS = 8  # TEI's workers are threads, but a helper is a process with its own tokenizer


class _Given(NamedTuple):
    flag: str
    value: str | None
    origin: str  # the flag or the variable, as the user wrote it


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # by our flag
    hub: dict[str, str] = field(default_factory=dict, repr=False)  # by TEI's flag
    notices: list[str] = field(default_factory=list)

    def origin(self, flag: str) -> str:
        return self.origins.get(flag, flag)


def translate(
    arguments: Sequence[str], variables: Mapping[str, str], valued: Container[str]
) -> Translation:
    """`valued` holds those of our own flags that take a value."""
    flags = list(_split(arguments, valued))
    if any(each.flag in ("-h", "--help") for each in flags):
        return Translation(["--help"])
    result, models = Translation(), []
    inherited = list(_inherited(variables, {_choice(each.flag) for each in flags}))
    # A name such as REVISION may have been set for some other program.
    theirs = (each for each in inherited if each.origin != _OUR_KEY)
    if used := [each.origin for each in theirs if each.flag not in _NO_EFFECT]:
        result.notices.append(f"these variables were taken as settings: {', '.join(used)}")
    for flag, value, origin in _last_of_each([*inherited, *flags]):
        ours = _RENAMED.get(flag, flag)
        result.origins[ours] = origin
        if flag in _NO_EFFECT:
            result.notices.append(f"{origin} has no effect here: {_NO_EFFECT[flag]}")
        elif flag == "--dense-path":
            raise InputError(
                f"{origin} is not supported, and to ignore it would change the vectors; serve a "
                "copy of the model whose modules.json names that Dense folder"
            )
        elif flag == "--json-output":
            continue
        elif value is None:
            result.arguments.append(flag)
        elif ours == _MODEL:
            models.append(value)
        elif flag in _HUB:
            result.hub[flag] = value
        elif flag == "--auto-truncate":
            result.arguments.append(flag if _truth(origin, value) else "--no-auto-truncate")
        else:
            result.arguments.append(f"{ours}={_convert(flag, value, origin, result.notices)}")
    result.arguments += ["--", *models]
    return result


def _split(arguments: Sequence[str], valued: Container[str]) -> Iterator[_Given]:
    """As the parser would, so that a value that looks like a flag stays a value."""
    left = list(arguments)
    while left:
        word = left.pop(0)
        if word == "--":
            yield from (_Given(_MODEL, model, _MODEL) for model in left)
            return
        if not word.startswith("-") or word == "-":
            yield _Given(_MODEL, word, _MODEL)
            continue
        if word.startswith("-p"):
            word = f"--port={word[2:].removeprefix('=')}" if word[2:] else "--port"
        flag, equals, value = word.partition("=")
        if equals:
            yield _Given(flag, value, flag)
        elif flag in _VALUED or flag in valued:
            if not left:
                raise InputError(f"{flag} needs a value")
            yield _Given(flag, left.pop(0), flag)
        elif flag == "--auto-truncate" and left and left[0].lower() in ("true", "false"):
            yield _Given(flag, left.pop(0), flag)
        else:
            yield _Given(flag, None, flag)


def _choice(flag: str) -> str:
    return _RIVALS.get(flag) or _RENAMED.get(flag, flag)


def _inherited(variables: Mapping[str, str], chosen: Container[str]) -> Iterator[_Given]:
    """A variable that a flag beats is not even read: it may hold anything."""
    for name, flag in _VARIABLES.items():
        value = variables.get(name)
        if value is None or _choice(flag) in chosen:
            continue
        if not value and flag != "--api-key":  # an empty key must not mean no guard
            continue
        if name == "API_KEY" and _OUR_KEY in variables:
            continue
        if name == "HOSTNAME" and not _is_address(value):  # Docker and shells export the machine's
            continue
        yield _Given(flag, value, name)


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _last_of_each(given: list[_Given]) -> Iterator[_Given]:
    for index, each in enumerate(given):
        is_repeatable = each.flag in (_MODEL, "--name", "--cors-allow-origin")
        if is_repeatable or all(later.flag != each.flag for later in given[index + 1 :]):
            yield each


def _truth(origin: str, text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise InputError(f"{origin} must be true or false, not {text!r}")
    return text.lower() in ("true", "1")


def _convert(flag: str, value: str, origin: str, notices: list[str]) -> str:
    if flag == "--dtype":
        if value not in _PRECISIONS:
            raise InputError(f"{origin} must be float16, float32 or bfloat16, not {value!r}")
        if value == "float16":
            notices.append(f"{origin} float16 is --precision auto: fp16 on a GPU, but not on a CPU")
        return _PRECISIONS[value]
    if flag == "--tokenization-workers":
        most = min(len(os.sched_getaffinity(0)), _MOST_HELPERS)
        if values.whole(origin, value) > most:
            notices.append(f"{origin} is cut to {most} processes; --helpers can ask for more")
            return str(most)
    return value
