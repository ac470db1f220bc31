"""The commands. Each turns its flags into a task, and hands it on."""

from functools import partial
from typing import Annotated

import typer

from crosslane import __version__
from crosslane.backends import list_devices
from crosslane.cli import job
from crosslane.cli import options as o
from crosslane.cli.devices import as_json, as_text
from crosslane.engine import DEFAULT_OVERLAP, load
from crosslane.errors import InputError
from crosslane.jobs.reading import ReadOptions
from crosslane.jobs.tasks import Classify, Embed, EmbedChunks, Rerank, Task
from crosslane.jobs.writing.destination import open_destination, reporting

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print(text: str) -> None:
    with open_destination(None, None) as file, reporting(None):
        file.write(f"{text}\n".encode())


def _show_version(asked: bool) -> None:
    if asked:
        _print(f"crosslane {__version__}")
        raise typer.Exit


@app.callback()
def crosslane(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Embed, rerank and classify texts on the CPU's matrix units and the GPU's Tensor Cores."""


@app.command()
def embed(
    model: o.ModelName,
    input_: o.Input = None,
    texts: o.Texts = None,
    output: o.Output = None,
    prompt: o.Prompt = None,
    prefix: o.Prefix = None,
    dimensions: o.Dimensions = None,
    normalize: o.Normalize = None,
    long_text: o.LongTextOrSplitOption = "truncate",
    overlap: o.Overlap = None,
    column: o.Column = None,
    id_column: o.IdColumn = None,
    format_: o.InputFormat = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header_line: o.HeaderLine = None,
    quoting: o.Quoting = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    threads: o.Threads = None,
    revision: o.Revision = None,
) -> None:
    """Turn each text into a vector."""
    if prefix is not None:
        if prompt is not None:
            raise InputError("both --prompt and --prefix were given; leave one out")
        prefix = job.from_shell(prefix, "--prefix")
    task: Task
    if long_text == "split":
        overlap = DEFAULT_OVERLAP if overlap is None else overlap
        task = EmbedChunks(prompt, prefix, dimensions, normalize, overlap)
    elif overlap is None:
        task = Embed(prompt, prefix, dimensions, normalize, long_text)
    else:
        raise InputError("--overlap is for chunks; add --long-text split, or leave it out")
    reading = ReadOptions(column, id_column, format_, encoding, delimiter, header_line, quoting)
    load_model = partial(load, model, device, precision, threads, revision=revision)
    job.run("Embedded", task, load_model, job.choose_input(input_, texts, reading), output)


@app.command()
def rerank(
    model: o.ModelName,
    query: o.Query,
    input_: o.Input = None,
    texts: o.Texts = None,
    output: o.Output = None,
    raw: o.Raw = False,
    long_text: o.LongTextOption = "truncate",
    column: o.Column = None,
    id_column: o.IdColumn = None,
    format_: o.InputFormat = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header_line: o.HeaderLine = None,
    quoting: o.Quoting = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    threads: o.Threads = None,
    revision: o.Revision = None,
) -> None:
    """Score how well each text answers a query. The scores stay in input order."""
    task = Rerank(job.from_shell(query, "--query"), raw, long_text)
    reading = ReadOptions(column, id_column, format_, encoding, delimiter, header_line, quoting)
    load_model = partial(load, model, device, precision, threads, revision=revision)
    job.run("Scored", task, load_model, job.choose_input(input_, texts, reading), output)


@app.command()
def classify(
    model: o.ModelName,
    input_: o.Input = None,
    texts: o.Texts = None,
    output: o.Output = None,
    long_text: o.LongTextOption = "truncate",
    column: o.Column = None,
    id_column: o.IdColumn = None,
    format_: o.InputFormat = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    header_line: o.HeaderLine = None,
    quoting: o.Quoting = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    threads: o.Threads = None,
    revision: o.Revision = None,
) -> None:
    """Give each text a probability for each of the model's labels."""
    task = Classify(long_text)
    reading = ReadOptions(column, id_column, format_, encoding, delimiter, header_line, quoting)
    load_model = partial(load, model, device, precision, threads, revision=revision)
    job.run("Classified", task, load_model, job.choose_input(input_, texts, reading), output)


@app.command()
def devices(
    json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List the devices, and say why one is unusable."""
    _print((as_json if json else as_text)(list_devices()))
