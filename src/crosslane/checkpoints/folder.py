"""A checkpoint's files by name, whether they are on disk or on the hub."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from crosslane.checkpoints.hub import Snapshot, is_gguf_name, is_hub_name, refuse_gguf_only
from crosslane.errors import CheckpointError, InputError


@dataclass(frozen=True)
class Folder:
    name: str  # for messages
    find: Callable[[str], Path | None]  # a file's path on disk, if the checkpoint has that file
    is_uncached: Callable[[str], bool] = lambda _: False  # a file that only the hub may have

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            self.refuse_uncached(file)
            raise CheckpointError(
                f"{self.name} has no {file}; download or save the whole model again"
            )
        return path

    def refuse_uncached(self, *files: str) -> None:
        """For files not found: blame the cache, unless the model is known to lack them."""
        if file := next(filter(self.is_uncached, files), None):
            raise CheckpointError(
                f"{file} of {self.name} is not in the cache, and HF_HUB_OFFLINE is set; "
                "load the model once without it"
            )

    def subfolder(self, path: str) -> "Folder":
        if path == ".":
            return self
        return Folder(
            f"{self.name}/{path}",
            lambda file: self.find(f"{path}/{file}"),
            lambda file: self.is_uncached(f"{path}/{file}"),
        )


def _checked_name(name_or_path: str | os.PathLike[str], revision: str | None) -> str:
    name = os.fspath(name_or_path) if isinstance(name_or_path, os.PathLike) else name_or_path
    if not isinstance(name, str) or not name:
        raise InputError(f"a model is a hub name or a folder, not {name_or_path!r}")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision must be a branch, a tag or a commit, not {revision!r}")
    return name


def find_gguf(name_or_path: str | os.PathLike[str], revision: str | None) -> Path | None:
    """The GGUF file that is named, if one is. A file that exists wins over one on the hub."""
    name = _checked_name(name_or_path, revision)
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(path) and (is_gguf_name(name) or _starts_as_gguf(path)):  # noqa: PTH113
        if revision is not None:
            raise InputError(f"{name} is a file, which has no revisions; leave revision out")
        return path
    if not is_gguf_name(name) or os.path.isdir(path):  # noqa: PTH112
        return None
    parts = name.split("/")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    on_hub = file and is_hub_name(repository) and not {"", ".", ".."} & {*parts}
    if on_hub and isinstance(name_or_path, str) and not os.path.isdir(repository):  # noqa: PTH112
        return Snapshot(repository, revision, file).require_gguf()
    raise CheckpointError(
        f"there is no file {name}; give the path of a GGUF file, or owner/repo/file.gguf for one "
        "on the hub"
    )


def _starts_as_gguf(path: Path) -> bool:
    """Stores that name a file by its hash drop the suffix."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def open_folder(name_or_path: str | os.PathLike[str], revision: str | None) -> Folder:
    """A folder that exists wins over a hub model of the same name."""
    name = _checked_name(name_or_path, revision)
    # Unlike their Path counterparts, these answer for a name that is too long or unreadable.
    root = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isdir(root):  # noqa: PTH112
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions; leave revision out")
        return _local_folder(name, root)
    if os.path.exists(root):  # noqa: PTH110
        raise CheckpointError(
            f"{name} is a file; give the folder that holds config.json, or a GGUF file"
        )
    if isinstance(name_or_path, os.PathLike) or not is_hub_name(name):
        raise CheckpointError(
            f"there is no folder {name}; give a model's folder, or a hub name such as "
            "sentence-transformers/all-MiniLM-L6-v2"
        )
    snapshot = Snapshot(name, revision)
    return Folder(name, snapshot.find, snapshot.is_uncached)


def _local_folder(name: str, root: Path) -> Folder:
    folder = Folder(name, lambda file: root / file if os.path.isfile(root / file) else None)  # noqa: PTH113
    if folder.find("modules.json"):
        return folder
    refuse_gguf_only(name, [path.name for path in root.glob("*")])
    if pooling := next(root.glob("*_Pooling"), None):
        raise CheckpointError(
            f"{name} has {pooling.name} but no modules.json, so its pooling would be left out; "
            "download or save the whole model again"
        )
    return folder


def inner_path(path: str, named_by: Path) -> str:
    """Check a path that a checkpoint's own JSON gives: it may not lead out of the checkpoint."""
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or ".." in parsed.parts or set(path) & set("\\:\0"):
        raise CheckpointError(
            f"{named_by} names {path!r}, which is outside the model's folder; "
            "move it inside, and give a relative path"
        )
    return str(parsed)
