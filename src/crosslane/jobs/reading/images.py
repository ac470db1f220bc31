"""An image file, or a folder of them. A record is an image's path, which the worker reads."""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from crosslane.engine.images.sources import SUFFIXES
from crosslane.errors import InputError
from crosslane.jobs.reading.folder import is_hidden, list_files, named, open_files
from crosslane.jobs.reading.source import Origin, Source
from crosslane.jobs.signatures import HEAD_BYTES, starts_an_image

_SUFFIXES = SUFFIXES | {".heic", ".heif", ".jp2", ".jxl"}  # which are refused by name


def holds_images(path: Path) -> bool:
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for some errors)
        return any(map(_is_image, list_files(path, (), _is_hidden)))
    return os.path.isfile(path) and _is_image(path)  # noqa: PTH113


@contextmanager
def open_images(path: Path, ours: Collection[Path]) -> Iterator[Source]:
    """A lone image is read as a folder of one, so that its row is named too."""
    folder = path if path.is_dir() else path.parent
    images: list[Path] = []
    others: list[Path] = []
    for file in list_files(path, ours, _is_hidden):
        (images if _is_image(file) else others).append(file)
    if not images:
        raise InputError(f"{path}: it holds no images; check the path")
    with (
        open_files(Origin(str(path)), named(images, folder), _open_image) as source,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module="PIL")  # they name no file
        source.noun = "image"
        if others:
            more = f" and {len(others) - 1:,} more" if others[1:] else ""
            [first] = named(others[:1], folder)
            source.origin.decisions.append(f"Skipped what is not an image: {first}{more}.")
        yield source


def _open_image(path: Path) -> AbstractContextManager[Source]:
    record = str(path), None, 1
    return nullcontext(Source(Origin(str(path), unit=""), iter([record]), lambda: 1))


def _is_hidden(path: Path) -> bool:
    """Cameras start a photo's name with _ if its colours are Adobe RGB, as in _DSC0001.JPG."""
    if path.name.startswith("_") and path.suffix.lower() in _SUFFIXES:
        return not os.path.isfile(path)  # noqa: PTH113
    return is_hidden(path)


def _is_image(path: Path) -> bool:
    """By its name, so that a damaged one is not passed over, or else by its start."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    try:
        with path.open("rb", buffering=0) as file:
            return starts_an_image(file.read(HEAD_BYTES))
    except OSError:
        return False
