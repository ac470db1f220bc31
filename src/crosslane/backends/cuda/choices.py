"""Which kernel won for each shape, kept on disk so that only the first start measures.

The file is a cache: one that is missing, damaged, unwritable or of another version is ignored.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

FORMAT_VERSION = 1


class Choices:
    def __init__(self, setting: str) -> None:
        """`setting` names the hardware and the libraries that the choices hold for."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        self._path = cache / "crosslane" / "kernels" / (re.sub(r"[^\w.]+", "-", setting) + ".json")
        self._winners = self._read()

    def get(self, shape: str) -> object:
        return self._winners.get(shape)

    def set(self, shape: str, winner: str) -> None:
        self._winners = self._read() | self._winners | {shape: winner}
        text = json.dumps({"version": FORMAT_VERSION, "winners": self._winners}, indent=1)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                written = Path(file.name)
            try:
                written.write_text(text)
                written.replace(self._path)
            finally:
                written.unlink(missing_ok=True)

    def _read(self) -> dict[str, object]:
        with suppress(OSError, ValueError):
            match json.loads(self._path.read_text()):
                case {"version": version, "winners": dict(winners)} if version == FORMAT_VERSION:
                    return winners
        return {}
