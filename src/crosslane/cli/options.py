"""The arguments and options of the commands. A released flag keeps its name."""

from typing import Annotated, Literal

from typer import Argument, Option

from crosslane.engine import DEFAULT_OVERLAP, LongText
from crosslane.jobs.reading import Format

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A name on the Hugging Face Hub, a folder or a GGUF file.")
]
Input = Annotated[
    str | None,
    Argument(
        metavar="INPUT",
        help="Text (one a line), CSV, TSV, JSON Lines or Parquet, or a folder of such files. "
        "- or none is standard input. For a model of images, an image or a folder.",
    ),
]
Texts = Annotated[
    list[str] | None,
    Option("--text", metavar="TEXT", help="A text, in place of INPUT. Repeat it for more."),
]
Output = Annotated[
    str | None,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        help="An .npy, .jsonl or .parquet file. Without it, JSON Lines go to standard output.",
    ),
]
Rejects = Annotated[
    str | None,
    Option(metavar="FILE", help="Write bad rows to this JSON Lines file, and go on."),
]
Restart = Annotated[
    bool, Option("--restart", help="Drop what a stopped job saved for this output, and start over.")
]
Server = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="Have a running `crosslane serve` do it, as offline work. "
        "Any key is taken from CROSSLANE_API_KEY.",
    ),
]
Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS", help="Run on a Ray cluster, Parquet to Parquet. Needs the ray extra."
    ),
]

Column = Annotated[
    str | None,
    Option(metavar="NAME", help="The column or key that holds the texts.", show_default="text"),
]
IdColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="A column to copy to the output, as id. For plain text: line."),
]
InputFormat = Annotated[
    Format | None,
    Option(
        "--format",
        case_sensitive=False,
        help="The input's format, if its name and first line mislead.",
    ),
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Such as cp1251. UTF-8, -16, -32 and Windows-1252 are detected."),
]
Delimiter = Annotated[
    str | None,
    Option(metavar="CHAR", help="One character, or tab. Comma, semicolon, tab and | are detected."),
]
HeaderLine = Annotated[
    int | None,
    Option(
        metavar="N",
        min=0,
        help="The line of a table's header. 0: none, and the columns are named 1, 2, ...",
    ),
]
Quoting = Annotated[
    bool | None,
    Option(
        "--quoting/--no-quoting",
        help="Whether double quotes enclose a table's fields, or are just text.",
        show_default=False,
    ),
]

Device = Annotated[
    str,
    Option(
        metavar="NAMES",
        help="auto (the CPU and every CUDA GPU), or cpu, cuda, cuda:N, sycl, sycl:N or "
        "reference. Join several with commas.",
    ),
]
Precision = Annotated[
    str,
    Option(metavar="NAME", help="auto, or one that `crosslane devices` lists."),
]
Threads = Annotated[
    int | None,
    Option(metavar="N", min=1, help="CPU threads.", show_default="all that are allowed"),
]
Revision = Annotated[
    str | None,
    Option(metavar="REF", help="A branch, tag or commit on the Hub."),
]
Plan = Annotated[
    str,
    Option(
        metavar="NAME",
        help="Where batches run: auto (wherever each finishes first), cpu, gpu, cpu+gpu, gpu+cpu, "
        "or a name that `crosslane plan` shows.",
    ),
]
GpuMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The memory to take on each GPU, such as 4GiB.",
        show_default="what the model needs",
    ),
]
Quantize = Annotated[
    Literal["q8_0", "q4_0"] | None,
    Option(case_sensitive=False, help="Quantize the weights to 8 or 4 bits as they load."),
]
Trace = Annotated[
    str | None, Option(metavar="FILE", help="Write a timeline, as JSON that Perfetto opens.")
]

Plot = Annotated[
    str | None,
    Option(metavar="FILE", help="Draw the times in a .png, .svg or .pdf. Needs the plot extra."),
]
Sizes = Annotated[
    str | None,
    Option(
        metavar="N,N,...",
        help="The batch sizes, in tokens, images or samples.",
        show_default="8 to 32768 tokens",
    ),
]

LongTextOption = Annotated[
    LongText, Option(help="What to do with a text beyond the model's length limit.")
]
LongTextOrSplitOption = Annotated[
    Literal[LongText, "split"],
    Option(help="What to do with a text beyond the model's length limit. split: a row a chunk."),
]
Overlap = Annotated[
    int | None,
    Option(
        metavar="TOKENS",
        min=0,
        help="What neighbouring chunks share, with --long-text split.",
        show_default=str(DEFAULT_OVERLAP),
    ),
]
Prompt = Annotated[
    str | None, Option(metavar="NAME", help="query, document, or another of the model's prompts.")
]
Prefix = Annotated[
    str | None,
    Option(metavar="TEXT", help="Put this before each text, in place of a named prompt."),
]
Dimensions = Annotated[
    int | None, Option(metavar="N", min=1, help="Keep the first N numbers of each vector.")
]
Normalize = Annotated[
    bool | None,
    Option(
        "--normalize/--no-normalize",
        help="Scale vectors to length 1, or not.",
        show_default="as the model says",
    ),
]
TopK = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="Write only the N likeliest labels, best first. For JSON Lines.",
        show_default="all, or 5 for images on a terminal",
    ),
]
Query = Annotated[str, Option(metavar="TEXT", help="What each text is scored against.")]
Raw = Annotated[bool, Option("--raw", help="Give logits, not scores from 0 to 1.")]
