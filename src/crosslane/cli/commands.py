"""The commands. Each turns its flags into a task, and hands it on."""

from typing import Annotated

import typer

from crosslane import __version__
from crosslane.backends import list_devices
from crosslane.cli import elsewhere, job
from crosslane.cli import options as o
from crosslane.cli.devices import as_json, as_text
from crosslane.cli.generate import generate
from crosslane.cli.loading import Loader, refuse_graph
from crosslane.cli.offline import run as run_offline
from crosslane.cli.outputs import print_out
from crosslane.cli.plan import run as run_plan
from crosslane.cli.plan.sizes import parse_sizes
from crosslane.cli.queues import queues
from crosslane.cli.serve import EPILOG, ServeCommand, serve
from crosslane.engine import DEFAULT_OVERLAP
from crosslane.errors import InputError
from crosslane.jobs.reading import ReadOptions
from crosslane.jobs.tasks import Classify, Embed, EmbedChunks, Rerank

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print_out(f"crosslane {__version__}")
        raise typer.Exit


@app.callback()
def crosslane(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run text and image models on the CPU's matrix units and the GPU's Tensor Cores."""


@app.command()
def embed(
    model: o.ModelName,
    input_: o.Input = None,
    texts: o.Texts = None,
    output: o.Output = None,
    rejects: o.Rejects = None,
    restart: o.Restart = False,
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
    plan: o.Plan = "auto",
    gpu_memory: o.GpuMemory = None,
    quantize: o.Quantize = None,
    trace: o.Trace = None,
    server: o.Server = None,
    ray: o.Ray = None,
) -> None:
    """Turn each text or image into a vector."""
    refuse_graph(model)
    if prefix is not None:
        if prompt is not None:
            raise InputError("both --prompt and --prefix were given; leave one out")
        prefix = job.from_shell(prefix, "--prefix")
    task: Embed | EmbedChunks
    if long_text == "split":
        overlap = DEFAULT_OVERLAP if overlap is None else overlap
        task = EmbedChunks(prompt, prefix, dimensions, normalize, overlap)
    elif overlap is None:
        task = Embed(prompt, prefix, dimensions, normalize, long_text)
    else:
        raise InputError("--overlap is for chunks; add --long-text split, or leave it out")
    reading = ReadOptions(column, id_column, format_, encoding, delimiter, header_line, quoting)
    loader = Loader(model, device, precision, threads, revision, gpu_memory, plan, quantize)
    ends = job.Ends(input_, texts, reading, output, rejects, restart, trace)
    if ray is not None:
        elsewhere.run_on_ray(ray, server, task, loader, ends)
    elif server is not None:
        job.run("Embedded", task, elsewhere.on_server(server, task, loader, trace), ends)
    else:
        job.run("Embedded", task, job.here(task, loader), ends)


@app.command()
def rerank(
    model: o.ModelName,
    query: o.Query,
    input_: o.Input = None,
    texts: o.Texts = None,
    output: o.Output = None,
    rejects: o.Rejects = None,
    restart: o.Restart = False,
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
    plan: o.Plan = "auto",
    gpu_memory: o.GpuMemory = None,
    quantize: o.Quantize = None,
    trace: o.Trace = None,
) -> None:
    """Score how well each text answers a query. The scores stay in input order."""
    refuse_graph(model)
    task = Rerank(job.from_shell(query, "--query"), raw, long_text)
    reading = ReadOptions(column, id_column, format_, encoding, delimiter, header_line, quoting)
    loader = Loader(model, device, precision, threads, revision, gpu_memory, plan, quantize)
    ends = job.Ends(input_, texts, reading, output, rejects, restart, trace)
    job.run("Scored", task, job.here(task, loader), ends)


@app.command()
def classify(
    model: o.ModelName,
    input_: o.Input = None,
    texts: o.Texts = None,
    output: o.Output = None,
    rejects: o.Rejects = None,
    restart: o.Restart = False,
    top_k: o.TopK = None,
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
    plan: o.Plan = "auto",
    gpu_memory: o.GpuMemory = None,
    quantize: o.Quantize = None,
    trace: o.Trace = None,
) -> None:
    """Give each text or image a probability for each of the model's labels."""
    refuse_graph(model)
    task = Classify(long_text)
    reading = ReadOptions(column, id_column, format_, encoding, delimiter, header_line, quoting)
    loader = Loader(model, device, precision, threads, revision, gpu_memory, plan, quantize)
    ends = job.Ends(input_, texts, reading, output, rejects, restart, trace, top_k)
    job.run("Classified", task, job.here(task, loader), ends)


app.command()(generate)
app.command(cls=ServeCommand, epilog=EPILOG)(serve)


@app.command()
def plan(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A Hub name, a folder, or a GGUF or ONNX file."),
    ],
    json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
    plot: o.Plot = None,
    sizes: o.Sizes = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    threads: o.Threads = None,
    revision: o.Revision = None,
    gpu_memory: o.GpuMemory = None,
    quantize: o.Quantize = None,
    trace: o.Trace = None,
) -> None:
    """Time each way to place a model on the devices, over a range of batch sizes."""
    loader = Loader(model, device, precision, threads, revision, gpu_memory, quantize=quantize)
    run_plan(loader, parse_sizes(sizes), json, plot, trace)


@app.command(context_settings={"allow_interspersed_args": False})
def offline(
    command: Annotated[
        list[str],
        typer.Argument(metavar="PROGRAM", help="With its arguments, as in: -- python train.py"),
    ],
    reserve: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="On AMD GPUs, keep off this share of each, and never be suspended.",
        ),
    ] = None,
) -> None:
    """Run a program so that its GPU work yields to online queries."""
    run_offline(command, reserve)


@app.command()
def devices(
    json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List the devices, and say why one is unusable."""
    print_out((as_json if json else as_text)(list_devices()))


app.command()(queues)
