"""What was measured on this machine, as JSON files under $XDG_CACHE_HOME/crosslane.

A file that is missing, damaged, unwritable or of another version is ignored.
"""

import json
import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any


class CacheFile:
    def __init__(self, folder: str, name: str, version: int) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        self._path = cache / "crosslane" / folder / (re.sub(r"[^\w.]+", "-", name) + ".json")
        self._version = version

    def read(self, max_age: float = math.inf) -> dict[str, Any]:
        with suppress(OSError, ValueError, RecursionError):
            if time.time() - self._path.stat().st_mtime > max_age:
                return {}
            match json.loads(self._path.read_text()):
                case {"version": version, **content} if version == self._version:
                    return {str(key): value for key, value in content.items()}
        return {}

    def write(self, content: dict[str, Any]) -> None:
        text = json.dumps({"version": self._version, **content}, indent=1)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                written = Path(file.name)
            try:
                written.write_text(text)
                written.replace(self._path)
            finally:
                written.unlink(missing_ok=True)
