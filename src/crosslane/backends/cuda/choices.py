"""Which kernel won for each shape, kept on disk so that only the first start measures."""

from crosslane.caches import CacheFile

FORMAT_VERSION = 2


class Choices:
    def __init__(self, setting: str) -> None:
        """`setting` names the hardware and the libraries that the choices hold for."""
        self._file = CacheFile("kernels", setting, FORMAT_VERSION)
        self._winners = self._read()

    def get(self, shape: str) -> object:
        return self._winners.get(shape)

    def set(self, shape: str, winner: str) -> None:
        self._winners = self._read() | self._winners | {shape: winner}
        self._file.write({"winners": self._winners})

    def _read(self) -> dict[str, object]:
        winners = self._file.read().get("winners")
        return winners if isinstance(winners, dict) else {}
