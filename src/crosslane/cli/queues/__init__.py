"""`crosslane queues`: an AMD GPU's software queues, and the hardware slots that they hold."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from crosslane.cli.outputs import print_out
from crosslane.cli.queues.notes import about_gpu, about_sources
from crosslane.cli.queues.text import as_text
from crosslane.preemption.amd.census import Census, take_census
from crosslane.preemption.amd.sources import Sources, read_sources

JSON_VERSION = 1


def queues(
    root: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            readable=False,  # our own message has the way out
            help="A saved folder with mqds, hqds or the topology.",
            show_default="this machine",
        ),
    ] = None,
    mqds: Annotated[
        Path | None, Option(metavar="FILE", readable=False, help="This dump of software queues.")
    ] = None,
    hqds: Annotated[
        Path | None, Option(metavar="FILE", readable=False, help="This dump of hardware slots.")
    ] = None,
    json_: Annotated[bool, Option("--json", help="Print a JSON object.")] = False,
) -> None:
    """Show the queues on AMD GPUs, and the hardware slots that they hold."""
    sources = read_sources(root, mqds, hqds)
    print_out((_as_json if json_ else as_text)(take_census(sources), sources))


def _as_json(census: Census, sources: Sources) -> str:
    report = {
        "version": JSON_VERSION,
        "sources": {part: path and str(path) for part, path in sources.paths.items()},
        "totals": asdict(census.totals),
        "notes": [asdict(note) for note in about_sources(census, sources)],
        "gpus": [
            asdict(gpu) | {"notes": [asdict(note) for note in about_gpu(gpu)]}
            for gpu in census.gpus
        ],
    }
    return json.dumps(report, indent=2)
