"""The command line."""

import argparse
import os
import shlex
from pathlib import Path

from benchmarks.contestants import Contestant
from benchmarks.models import RERANKER_SHAPES, SHAPES
from benchmarks.suites import DECODERS, DEFAULT_SUITES, GROUPS, GUESTS, MECHANISMS, SUITES


class Options(argparse.Namespace):
    suites: list[str]
    models: list[str]
    only: list[str]
    seconds: float
    rounds: int
    lines: int
    timeout: float
    targets: str | None
    avx2: bool
    accelerator: str
    hog_sleeps: bool
    mechanisms: list[str]
    guests: list[str]
    server_flags: list[str]
    clients: int | None
    rerankers: list[str]
    candidates: int
    questions: int
    decoders: list[str]
    decoder_device: str
    tokens: int
    sequences: int
    threads: int | None
    kernels: str | None
    llama_libs: Path | None
    json: Path | None
    minilm: Path | None
    tokenizer: Path | None
    cross_encoder: Path | None
    python_docs: Path | None
    cache: Path
    logs: Path | None

    def admits(self, contestant: Contestant) -> bool:
        return not self.only or bool({contestant.engine, contestant.name} & {*self.only})


def parse(arguments: list[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Run crosslane and its peers in turn on the same inputs. The exit status is 1 "
        "if a figure could not be measured or was wrong; a missed target leaves it 0.",
    )
    add = parser.add_argument
    names = ", ".join([*SUITES, *GROUPS])
    default = "all but serving-soak and sycl-bulk"
    add("suites", nargs="*", metavar="SUITE", help=f"{names}; default: {default}")
    add("--models", type=_names, default=list(SHAPES), help="small, base or small,base")
    add("--only", type=_names, default=[], help="such as crosslane, or crosslane-int8,openvino")
    add("--seconds", type=_positive, default=1.0, help="of timing for each figure (1)")
    add("--rounds", type=_count, default=3, help="that the timing is split into (3)")
    add("--lines", type=_count, default=10_000, help="in the shorter file of scaling (10000)")
    add("--timeout", type=_positive, default=300, help="seconds for a contestant's step (300)")
    targets = parser.add_mutually_exclusive_group().add_argument
    targets("--targets", choices=["amx", "avx2"], help="whose peers and targets (this CPU's)")
    targets("--avx2", action="store_true", help="hide all that is newer than AVX2 from both sides")
    add(
        "--accelerator",
        choices=["cuda", "reference"],
        default="cuda",
        help="of the pipeline, preemption and serving suites; reference is a dry run with no GPU",
    )
    add("--hog-sleeps", action="store_true", help="the GPU's other user does not spin on a CPU")
    add(
        "--mechanisms",
        type=_names,
        default=list(MECHANISMS),
        help=f"the rows of preemption-gpu ({','.join(MECHANISMS)})",
    )
    add("--guests", type=_names, default=list(GUESTS), help="of preemption-guest (eager,compiled)")
    add(
        "--server-flags",
        type=shlex.split,
        default=[],
        metavar="FLAGS",
        help="for the serving suites' servers, such as '--max-queue 262144'",
    )
    add("--clients", type=_count, help="that send bulk requests (24 of 50 tokens, 8 of 512)")
    add("--rerankers", type=_names, default=["base", "large"], help="to prefilter (base,large)")
    add(
        "--candidates",
        type=_count,
        default=1000,
        help="for a prefilter; at most, in quality (1000)",
    )
    add("--questions", type=_count, default=32, help="that prefilter-quality asks (32)")
    add(
        "--decoders",
        type=_names,
        default=list(DECODERS[:2]),
        help=f"GGUF files, or any of {','.join(DECODERS)} (the first two)",
    )
    add("--decoder-device", default="cpu", metavar="DEVICE", help="where they generate (cpu)")
    add("--tokens", type=_count, default=128, help="to decode; a prefill has 4 times as many (128)")
    add("--sequences", type=_count, default=64, help="that generate at once (64)")
    add("--threads", type=_count, help="of each side in the generation suites (crosslane's choice)")
    add("--kernels", metavar="NAME", help="crosslane's instruction set in them, such as avx2")
    add("--llama-libs", type=_path, metavar="DIR", help="another build of llama.cpp's libraries")
    add("--json", type=Path, metavar="FILE", help="save the figures here as they come")
    add("--minilm", type=_path, metavar="DIR", help="a copy of all-MiniLM-L6-v2; no download")
    add("--tokenizer", type=_path, metavar="DIR", help="holds its tokenizer.json; no download")
    add("--cross-encoder", type=_path, metavar="DIR", help="a copy of ms-marco-MiniLM-L6-v2")
    add(
        "--python-docs", type=_path, metavar="DIR", help="Python's HTML docs (Debian's python3-doc)"
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "crosslane-benchmarks")
    add("--cache", type=_path, default=cache, metavar="DIR", help="for checkpoints and exports")
    add("--logs", type=_path, metavar="DIR", help="for contestants' output (logs in the cache)")

    options = parser.parse_args(arguments, Options())
    named = options.suites or DEFAULT_SUITES
    asked = {suite for name in named for suite in GROUPS.get(name, [name])}
    if unknown := asked - {*SUITES}:
        parser.error(f"there is no suite {min(unknown)}; use {', '.join([*SUITES, *GROUPS])}")
    for kind, given, known in (
        ("model", options.models, SHAPES),
        ("reranker", options.rerankers, RERANKER_SHAPES),
        ("mechanism", options.mechanisms, MECHANISMS),
        ("guest", options.guests, GUESTS),
        ("decoder", [name for name in options.decoders if not Path(name).is_file()], DECODERS),
    ):
        if unknown := {*given} - {*known}:
            parser.error(f"there is no {kind} {min(unknown)}; use {', '.join(known)}")
    options.suites = [suite for suite in SUITES if suite in asked]
    return options


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(text.split(",")))


def _path(text: str) -> Path:
    return Path(text).resolve()


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)
