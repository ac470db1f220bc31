"""The options of `serve`. Most are text, so that an error can name the alias that was used."""

from typing import Annotated, Literal

from typer import Argument, Option

Models = Annotated[
    list[str] | None,
    Argument(metavar="MODEL", help="Names on the Hugging Face Hub, folders, or GGUF files."),
]
Names = Annotated[
    list[str] | None,
    Option(
        "--name",
        metavar="NAME",
        help="What clients call a model. Give one for each, in order.",
        show_default="MODEL",
    ),
]

Host = Annotated[str, Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 is everywhere.")]
Port = Annotated[str, Option("--port", "-p", metavar="N", help="0 takes any that is free.")]
ApiKey = Annotated[
    str | None,
    Option(
        metavar="KEY",
        help="Needed by every route but health. CROSSLANE_API_KEY keeps it out of `ps`.",
    ),
]
DataDir = Annotated[
    str | None,
    Option(metavar="DIR", help="Where files and batches are kept. Their routes need it."),
]
CorsAllowOrigin = Annotated[
    list[str] | None,
    Option(metavar="ORIGIN", help="A site whose pages may call, or *. Repeat it for more."),
]

MaxBody = Annotated[str, Option(metavar="SIZE", help="The largest request.")]
MaxInputs = Annotated[str, Option(metavar="N", help="Inputs in one request.")]
MaxRequests = Annotated[str, Option(metavar="N", help="Requests in progress, at each priority.")]
MaxQueue = Annotated[
    str, Option(metavar="TOKENS", help="What may wait, for each model at each priority.")
]
OfflineAbove = Annotated[
    str, Option(metavar="SIZE", help="A larger request is offline, unless it says otherwise.")
]
AutoTruncate = Annotated[
    bool,
    Option(
        "--auto-truncate/--no-auto-truncate",
        help="Cut a text that is beyond the model's limit, or refuse it.",
    ),
]
Helpers = Annotated[
    str | None,
    Option(
        metavar="N",
        help="Processes that parse and tokenize large offline requests. Online ones get half as "
        "many, and one more.",
    ),
]
StandBy = Annotated[
    str | None,
    Option(
        metavar="SECONDS",
        help="Keep a core awake between queries that come closer together than this.",
        show_default="0.05 with 8 cores or more, or else 0",
    ),
]
Drain = Annotated[
    str, Option(metavar="SECONDS", help="How long requests get to finish, after SIGTERM.")
]
LogRequests = Annotated[
    bool, Option("--log-requests/--no-log-requests", help="Log a line for each request, or not.")
]

Pooling = Annotated[
    str | None,
    Option(metavar="NAME", help="cls, mean or last-token.", show_default="as the model says"),
]
DefaultPrompt = Annotated[
    str | None, Option(metavar="TEXT", help="Put this before a text that names no prompt.")
]
DefaultPromptName = Annotated[
    str | None, Option(metavar="NAME", help="The same, by the model's name for the prompt.")
]

Quantize = Annotated[
    Literal["q8_0", "q4_0"] | None,
    Option(case_sensitive=False, help="Quantize each generator's weights as they are loaded."),
]
Cache = Annotated[
    str | None,
    Option(
        metavar="SIZE", help="Each generator's KV cache.", show_default="by its context and memory"
    ),
]
GpuLayers = Annotated[
    str | None,
    Option(
        metavar="N",
        help="A generator's first N layers on the first GPU, the rest on a second or the CPU.",
        show_default="as many as fit",
    ),
]
Shares = Annotated[
    str | None,
    Option(metavar="N,N,...", help="Split a generator's rows over --device, in these proportions."),
]

OfflineFloor = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="The share of the time that offline work gets under any online load.",
        show_default="0.1",
    ),
]
Reserve = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="Keep offline work off this share of each GPU, in place of suspending it.",
    ),
]
Resident = Annotated[
    bool,
    Option("--resident", help="Keep a kernel waiting for short queries on the reserved share."),
]
