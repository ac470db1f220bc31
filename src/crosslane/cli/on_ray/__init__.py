"""`crosslane embed --ray`: cut Parquet into pieces, and have an engine on each device take them.

Only a piece's description and its receipt pass through Ray. An engine reads and writes for itself,
so there are no read or write tasks for it to starve, and a node that dies takes no results along.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from crosslane.cli.loading import Loader
from crosslane.cli.terminal import say
from crosslane.errors import InputError
from crosslane.jobs.reading import ReadOptions, holds_images
from crosslane.jobs.tasks import Embed, EmbedChunks


def run(
    address: str,
    task: Embed | EmbedChunks,
    loader: Loader,
    input_: str | None,
    reading: ReadOptions,
    output: str | None,
) -> None:
    """The cluster comes last, so that a mistake in a path or a column is reported at once."""
    if missing := next((name for name in ("ray", "pandas") if not find_spec(name)), None):
        raise InputError(
            f'--ray needs {missing}, which is not installed; run: pip install ".[ray]"'
        )
    # These import Ray and pyarrow.
    from crosslane.cli.on_ray.cluster import connected
    from crosslane.cli.on_ray.engines import Engines, check_device
    from crosslane.cli.on_ray.folder import building
    from crosslane.cli.on_ray.pieces import Corpus
    from crosslane.cli.on_ray.progress import Progress
    from crosslane.cli.on_ray.worker import Job

    for name, what in ((input_, "a Parquet file or folder as INPUT"), (output, "a folder for -o")):
        if name is None or name == "-" or "://" in name:
            raise InputError(f"--ray needs {what}; give a path that every node can reach")
    assert input_ is not None
    assert output is not None
    if holds_images(Path(input_)):
        raise InputError(f"{input_} holds images, and --ray reads only texts; leave --ray out")
    check_device(loader.device)
    if Path(loader.name).exists():  # a worker has a working folder of its own
        loader = replace(loader, name=str(Path(loader.name).resolve()))
    corpus = Corpus.find(Path(input_), reading)
    with building(Path(output), Path(input_)) as folder:
        with connected(address):
            engines = Engines.choose(loader.device)
            pieces = corpus.cut(engines.count)
            job = Job(task, loader, corpus.id_type, folder.drafts, folder.name)
            with Progress(corpus.rows, engines.count) as progress:
                for receipt in engines.run(job, pieces):
                    if folder.accept(receipt.piece, len(pieces), receipt.file):
                        progress.add(receipt)
        corpus.check_unchanged()
        folder.publish(len(pieces))
    for line in progress.summary():
        say(line)
