"""What embed, rerank and classify share: open both ends, load the model, run, report."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from crosslane.cli.loading import Loader
from crosslane.cli.outputs import ending_if_the_reader_leaves, keep_apart, tracing
from crosslane.cli.terminal import progress_bar, say, summary
from crosslane.cli.wording import listed
from crosslane.errors import InputError, OutputError
from crosslane.jobs.outputs import Targets, open_outputs
from crosslane.jobs.reading import (
    ReadOptions,
    Source,
    holds_images,
    open_images,
    open_input,
    source_of,
)
from crosslane.jobs.resuming import describe
from crosslane.jobs.runner import run_job
from crosslane.jobs.tasks import Classify, Embed, EmbedChunks, Task
from crosslane.jobs.workers import About, Local, Worker

_M_MMAP_THRESHOLD = -3  # from <malloc.h>
_UNLIMITED = 2**40  # queued tokens, so that a job's blocks never get one another refused
_SHOWN_LABELS = 5  # of each image, on a terminal
_LISTED_LABELS = 100  # in the summary


@dataclass
class Ends:
    """The flags that say what a job reads and writes."""

    input: str | None
    texts: list[str] | None
    reading: ReadOptions
    output: str | None
    rejects: str | None
    restart: bool
    trace: str | None
    top_k: int | None = None

    def __post_init__(self) -> None:
        if self.reading.delimiter in ("tab", r"\t"):
            self.reading = replace(self.reading, delimiter="\t")


def from_shell(argument: str, flag: str) -> str:
    """Under an ASCII locale, Python leaves an argument's UTF-8 bytes undecoded."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InputError(f"{flag} is not valid UTF-8; check the terminal's encoding") from None


@contextmanager
def here(task: Task, loader: Loader) -> Iterator[Worker]:
    with loader.load(max_queue=_UNLIMITED) as model:
        if model._generator is not None:
            raise InputError(
                f"{loader.name} generates text, and cannot embed, rerank or classify; "
                "use `crosslane generate`, or name another model"
            )
        with closing(Local(model, task)) as worker:
            yield worker


def run(verb: str, task: Task, working: AbstractContextManager[Worker], ends: Ends) -> None:
    """The model loads last, so that a mistake in a path or a column is reported at once.

    If the input has images, though, only the model can say how it is to be read.
    """
    _keep_memory_level()
    targets = _targets(ends)
    path, options = targets.output, describe(task, ends.reading)
    options |= {"--top-k": ends.top_k} if ends.top_k else {}
    chunked = isinstance(task, EmbedChunks)
    with ending_if_the_reader_leaves(), ExitStack() as stack:
        enter, worker, given = stack.enter_context, None, _path(ends.input or None)
        if given and not ends.texts and holds_images(given):
            worker = enter(working)
        if given and worker and worker.about.noun == "image":
            _refuse_text_options(task, ends.reading)
            source = enter(open_images(given, _written(ends, targets)))
            if len(worker.about.labels) > _SHOWN_LABELS and path is None and os.isatty(1):
                targets = replace(targets, top_k=ends.top_k or _SHOWN_LABELS)
        else:
            source = enter(_input(ends, targets))
        enter(tracing(ends.trace, path, source.file))  # ends after the outputs, so cannot cost them
        outputs = enter(
            open_outputs(targets, source, options, chunked=chunked, restart=ends.restart)
        )
        worker = worker or enter(working)
        if worker.about.noun != source.noun:
            raise InputError(
                f"the model takes images, and {source.origin.name} has none; name an image or a "
                "folder of them as INPUT, or use a model of texts"
            )
        show = enter(progress_bar(source, shares_stdout=path is None))
        tally = run_job(worker, source, outputs, show)
        report = list(_remarks(task, worker.about, targets, source))
        if targets.top_k != ends.top_k:
            report.append(f"Showed each image's {targets.top_k} likeliest labels; see --top-k.")
        report += summary(verb, tally, source, worker, targets)
    for line in report:
        say(line)


def _targets(ends: Ends) -> Targets:
    if ends.rejects in ("", "-"):
        raise OutputError("--rejects needs the name of a file, such as rejects.jsonl")
    targets = Targets(_path(ends.output), _path(ends.rejects), ends.top_k)
    if targets.rejects:
        output = targets.output
        keep_apart(targets.rejects, output, "the output" if output else "standard output")
        for other, role in [(_path(ends.trace), "the trace"), (targets.listing, "for file names")]:
            if other:
                keep_apart(targets.rejects, other, role)
    if targets.listing and (trace := _path(ends.trace)):
        keep_apart(trace, targets.listing, "for file names")
    return targets


def _input(ends: Ends, targets: Targets) -> AbstractContextManager[Source]:
    name, texts = ends.input, ends.texts
    if texts:
        if name is not None:
            raise InputError(f"both {name!r} and --text were given; quote the text, or drop one")
        if ends.reading != ReadOptions():
            raise InputError("--text takes no options for reading a file, such as --column")
        return nullcontext(source_of([from_shell(text, "--text") for text in texts], "--text"))
    if name is None and os.isatty(0):
        raise InputError("there is no input; name a file, pipe one in, or give --text")
    if name == "":  # which Path takes for the current folder
        raise InputError("INPUT is empty; name a file or a folder")
    return open_input(_path(name), ends.reading, bool(targets.rejects), _written(ends, targets))


def _written(ends: Ends, targets: Targets) -> list[Path]:
    return [*filter(None, (targets.output, targets.rejects, targets.listing, _path(ends.trace)))]


def _refuse_text_options(task: Task, reading: ReadOptions) -> None:
    options = describe(task, reading)
    flags = [
        "--query",
        "--prompt",
        "--prefix",
        *(f"--{n.replace('_', '-')}" for n in vars(reading)),
    ]
    given = [flag for flag in flags if options.get(flag) is not None]
    given += ["--long-text"] * (options["--long-text"] != "truncate")
    if given:
        raise InputError(
            f"the model takes images, so {listed(given)} cannot be used; leave that out, or use a "
            "model of texts"
        )


def _remarks(task: Task, about: About, targets: Targets, source: Source) -> Iterator[str]:
    prompt = task.prompt if isinstance(task, Embed | EmbedChunks) else None
    if prompt is not None and not about.prompts[prompt]:
        yield f"The model has no {prompt} prompt, so nothing was added; see --prefix."
    if isinstance(task, Classify) and targets.is_array:
        if len(about.labels) <= _LISTED_LABELS:
            yield f"The columns are {', '.join(about.labels)}."
        else:
            yield f"The columns are the {len(about.labels):,} labels of the model's id2label."
    if source.parts and targets.listing:
        yield f"{targets.listing} says which rows come from which file."
    elif targets.listing and targets.listing.exists():
        yield f"{targets.listing} is from an earlier job, and does not describe these rows."


def _keep_memory_level() -> None:
    """Have large buffers go back to the system when freed, or memory creeps up over a long file.

    Arrow's own allocator keeps them. So does glibc's, once it has raised its threshold for mapping
    them, which it stops doing when one is set.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def _path(name: str | None) -> Path | None:
    return None if name is None or name == "-" else Path(name)
