"""What embed, rerank and classify share: open both ends, load the model, run, report."""

import ctypes
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from crosslane.cli.loading import Loader
from crosslane.cli.outputs import ending_if_the_reader_leaves, tracing
from crosslane.cli.terminal import progress_bar, say, summary
from crosslane.errors import InputError
from crosslane.jobs.reading import ReadOptions, Source, open_source, source_of
from crosslane.jobs.runner import run_job
from crosslane.jobs.tasks import Classify, Embed, EmbedChunks, Task
from crosslane.jobs.writing import open_sink

_M_MMAP_THRESHOLD = -3  # from <malloc.h>


def choose_input(
    name: str | None, texts: list[str] | None, options: ReadOptions
) -> AbstractContextManager[Source]:
    if texts:
        if name is not None:
            raise InputError(f"both {name!r} and --text were given; quote the text, or drop one")
        if options != ReadOptions():
            raise InputError("--text takes no options for reading a file, such as --column")
        return nullcontext(source_of([from_shell(text, "--text") for text in texts], "--text"))
    if name is None and os.isatty(0):
        raise InputError("there is no input; name a file, pipe one in, or give --text")
    if options.delimiter in ("tab", r"\t"):
        options = replace(options, delimiter="\t")
    return open_source(_path(name), options)


def from_shell(argument: str, flag: str) -> str:
    """Under an ASCII locale, Python leaves an argument's UTF-8 bytes undecoded."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InputError(f"{flag} is not valid UTF-8; check the terminal's encoding") from None


def run(
    verb: str,
    task: Task,
    loader: Loader,
    input_: AbstractContextManager[Source],
    output: str | None,
    trace: str | None,
) -> None:
    """The model loads last, so that a mistake in a path or a column is reported at once."""
    _keep_memory_level()
    path = _path(output)
    with (
        ending_if_the_reader_leaves(),
        input_ as source,
        tracing(trace, path, source.file),  # ends after the sink, so cannot cost the results
        open_sink(path, source, chunked=isinstance(task, EmbedChunks)) as sink,
        loader.load() as model,
        progress_bar(source, shares_stdout=path is None) as show,
    ):
        report = list(summary(verb, run_job(model, task, source, sink, show), source, model))
        if isinstance(task, Classify) and path and path.suffix.lower() == ".npy":
            report.insert(0, f"The columns are {', '.join(model.labels)}.")
        prompt = task.prompt if isinstance(task, Embed | EmbedChunks) else None
        if prompt is not None and not model.prompts[prompt]:
            report.insert(
                0, f"The model has no {prompt} prompt, so nothing was added; see --prefix."
            )
    for line in report:
        say(line)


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
