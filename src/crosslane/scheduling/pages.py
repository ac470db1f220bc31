"""The books of a paged KV cache: who holds each page, and which prefix it is known to hold."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256


def key_after(previous: bytes, ids: Sequence[int]) -> bytes:
    """A page's key stands for its tokens and all before them. Nobody can make two collide."""
    return sha256(previous + array("i", ids).tobytes()).digest()


class Pages:
    """A page that nobody holds keeps its prefix until there is no other page to hand out."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: dict[int, int] = {}
        self._untouched = (
            0  # from this page on. They may cost no memory yet, so the blank go first.
        )
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key; least recently held first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    def take(self) -> int:
        """A page to write to. One must be available."""
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.count:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """Hold the page that was published under this key, if it is still there. Only read it."""
        if (page := self._by_key.get(key)) is not None:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held page that is written to its end. Of two that are alike, the first stays."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's pages. Its last are the first to be reused: they need all before them."""
        for page in reversed(pages):
            if self._holders[page] > 1:
                self._holders[page] -= 1
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def releases_to_free(self, wanted: int, holdings: Iterable[Sequence[int]]) -> int | None:
        """How many of these, from the first, must be released to free so many pages, if any can."""
        released: Counter[int] = Counter()
        for count, pages in enumerate(holdings, 1):
            released.update(pages)
            wanted -= sum(released[page] == self._holders[page] for page in pages)
            if wanted <= 0:
                return count
        return None
