"""One commit of a model on the Hugging Face hub, seen through the hub's own cache.

The hub client takes longer to import than a small model takes to load. So the cache, whose
layout is public, is read directly, and the client is imported only for what the cache lacks:

    models--owner--name/refs/main                 the commit that main was at
                        snapshots/COMMIT/FILE     a file of that commit
                        .no_exist/COMMIT/FILE     a file that the commit is known to lack
                        trees/COMMIT.json         all of the commit's files, if it was ever listed
"""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants

from crosslane.errors import CheckpointError

_COMMIT = re.compile(r"[0-9a-f]{40}")
# A model may lack these, so it loads without them, but then gives other results.
_OPTIONAL_SETTINGS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
    "added_tokens.json",
)


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII) is not None


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def refuse_gguf_only(name: str, files: list[str]) -> None:
    """Which quantization to run is the user's choice, even where there is only one today."""
    if any(map(is_gguf_name, files)) and not any(".safetensors" in file for file in files):
        raise CheckpointError(f"{name} holds its weights only as GGUF; {_offer(name, files)}")


def _offer(name: str, files: list[str]) -> str:
    first, *others = sorted(filter(is_gguf_name, files))
    offer = f"name the file, as in {name.rstrip('/')}/{first}"
    more = f" and {len(others) - 30} more" if len(others) > 30 else ""
    return f"{offer} (it also has {', '.join(others[:30])}{more})" if others else offer


class Snapshot:
    """With no revision, the cached commit of main is used. A named branch or tag is looked up."""

    def __init__(self, name: str, revision: str | None, gguf: str = "") -> None:
        """`gguf` is the one file that is wanted, if the model is such a file."""
        self._name, self._gguf = name, gguf
        self._revision = revision or "main"
        self._cache = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        known = revision or self._cached_main()
        cached = _COMMIT.fullmatch(known) and (self._cache / "snapshots" / known).is_dir()
        self._commit = known if cached else self._look_up_commit()

    def find(self, file: str) -> Path | None:
        path = self._cache / "snapshots" / self._commit / file
        absent = self._cache / ".no_exist" / self._commit / file
        with suppress(OSError):
            if path.is_file():
                return path
            if absent.exists():
                return None
        if constants.HF_HUB_OFFLINE:
            if path.name in _OPTIONAL_SETTINGS and self.is_uncached(file):
                warnings.warn(
                    f"the cache lacks {file} of {self._name}; if the model has one, results may "
                    "differ without it, so load the model once without HF_HUB_OFFLINE",
                    stacklevel=1,
                )
            return None
        if file in self._files:
            return self._download(file, self._commit)
        with suppress(OSError):  # a read-only cache costs only a request on the next load
            absent.parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
        return None

    def require_gguf(self) -> Path:
        if path := self.find(self._gguf):
            return path
        if constants.HF_HUB_OFFLINE:
            raise CheckpointError(
                f"{self._gguf} of {self._name} is not in the cache, and HF_HUB_OFFLINE is set; "
                "load the model once without it"
            )
        raise self._no_gguf(self._files)

    def is_uncached(self, file: str) -> bool:
        """Whether a file that was not found may yet be on the hub."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (self._cache / ".no_exist" / self._commit / file).exists():
                return False
            tree = (self._cache / "trees" / f"{self._commit}.json").read_bytes()
            return file in json.loads(tree)["files"]
        return constants.HF_HUB_OFFLINE

    def _cached_main(self) -> str:
        try:
            return (self._cache / "refs" / "main").read_text().strip()
        except (OSError, ValueError):
            return ""

    def _look_up_commit(self) -> str:
        """Fetching a file by its revision also records the commit in the cache."""
        file = self._gguf or "config.json"
        try:
            return self._download(file, self._revision).parents[file.count("/")].name
        except CheckpointError as error:
            if not self._gguf:
                with suppress(CheckpointError):  # the transformer may be in a subfolder
                    return self._download("modules.json", self._revision).parent.name
            files = self._files_if_missing(error)
            if self._gguf and files:
                raise self._no_gguf(files) from error
            refuse_gguf_only(self._name, files)
            raise

    def _files_if_missing(self, error: CheckpointError) -> list[str]:
        """What the model does have, if the hub's answer was that a file is not there."""
        from huggingface_hub import errors

        cause = error.__cause__
        if isinstance(cause, errors.LocalEntryNotFoundError):
            cause = cause.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            with suppress(CheckpointError):
                return self._list(self._revision)
        return []

    def _no_gguf(self, files: list[str]) -> CheckpointError:
        name = self._name
        way_out = _offer(name, files) if any(map(is_gguf_name, files)) else f"try {name} itself"
        return CheckpointError(
            f"{name} has no {self._gguf}; {way_out}, or give the revision main if the file is new"
        )

    @cached_property
    def _files(self) -> list[str]:
        from huggingface_hub import errors

        try:
            files = self._list(self._commit)
        except CheckpointError as error:
            # Some mirrors serve a commit's files, but list only branches. The hub itself would
            # say what it lacks, which gives a subclass.
            cause = error.__cause__
            if type(cause) is not errors.HfHubHTTPError or cause.response.status_code != 404:
                raise
            files = self._list(self._revision)
        if not self._gguf:
            refuse_gguf_only(self._name, files)
        return files

    def _list(self, revision: str) -> list[str]:
        from huggingface_hub import list_repo_files

        with self._explaining("the list of files"):
            return list_repo_files(self._name, revision=revision)

    def _download(self, file: str, revision: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._explaining(file):
            return Path(hf_hub_download(self._name, file, revision=revision))

    @contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client lets its HTTP library's own errors through
            raise CheckpointError(self._explain(error, file)) from error

    def _explain(self, error: Exception, file: str) -> str:
        from huggingface_hub import errors

        name = self._name
        if constants.HF_HUB_OFFLINE:
            return (
                f"{name} at revision {self._revision} is not in the cache, and HF_HUB_OFFLINE is "
                "set; unset it, or give a model's folder"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self._revision!r}; give a branch, a tag or a commit"
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated; accept its terms on the hub, then run `hf auth login`"
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        refused = isinstance(cause, errors.HfHubHTTPError) and (
            cause.response.status_code in (401, 403, 404)
        )
        if refused and "/" not in name:
            return (
                f"{name} is not a folder, and the hub does not offer {file} for it; give the name "
                "as owner/name, such as sentence-transformers/all-MiniLM-L6-v2"
            )
        if refused or isinstance(error, errors.HFValidationError):
            return (
                f"{name} is not a folder, and the hub does not offer {file} for it at revision "
                f"{self._revision}; check the spelling, or run `hf auth login` if it is private"
            )
        if isinstance(error, OSError) and error.filename:
            return (
                f"cannot store {file} of {name} in {self._cache}: {error.strerror}; "
                "set HF_HUB_CACHE to a folder that can take it"
            )
        reason = str(cause or error).strip().partition("\n")[0]
        return (
            f"cannot download {file} of {name}: {reason}; check the network and the free disk "
            "space, or set HF_HUB_OFFLINE=1 to use only what is in the cache"
        )
