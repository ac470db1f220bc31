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


class Snapshot:
    """With no revision, the cached commit of main is used. A named branch or tag is looked up."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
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
        try:
            return self._download("config.json", self._revision).parent.name
        except CheckpointError:
            with suppress(CheckpointError):  # the transformer may be in a subfolder
                return self._download("modules.json", self._revision).parent.name
            raise

    @cached_property
    def _files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        with self._explaining("the list of files"):
            return list_repo_files(self._name, revision=self._commit)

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
