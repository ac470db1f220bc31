"""A device's memory: blocks from its pool, and the weights and caches that lanes share."""

import weakref
from collections.abc import Callable, Hashable
from ctypes import byref, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.backends.sycl import library


class Handle:
    """An open device."""

    def __init__(self, name: str, traits: library.Traits) -> None:
        self.name, self.traits, self._library = name, traits, library.load()
        self._address = self.call("open", traits.index)

    def call(self, function: str, *arguments: object) -> int:
        return self._library.call(self.name, function, *arguments)

    def ask(self, function: str, *arguments: object) -> int:
        """`call`, with the device first."""
        return self.call(function, self._address, *arguments)

    def undo_with(self, owner: object, function: Callable[..., int], *arguments: object) -> None:
        """When `owner` goes. At exit a daemon thread may still be running, so nothing is freed."""

        def undo() -> None:
            if not self._library.is_inherited:
                function(*arguments)

        weakref.finalize(owner, undo).atexit = False


class Block:
    """It goes back to the pool with its last reference. A kernel sees rows of `width`."""

    def __init__(self, handle: Handle, size: int, width: int = 0, is_half: bool = False) -> None:
        address = c_void_p()
        handle.ask("take", size, byref(address))
        self.address, self.width, self.is_half = address.value or 0, width, is_half
        handle.undo_with(self, handle.ask, "give_back", self.address)

    @classmethod
    def of(cls, handle: Handle, array: NDArray[Any]) -> "Block":
        array = np.ascontiguousarray(array)
        block = cls(handle, array.nbytes, array.shape[-1], array.dtype == np.float16)
        handle.ask("write", block.address, array.ctypes.data, array.nbytes)
        return block

    @classmethod
    def zeros(cls, handle: Handle, size: int, width: int = 0, is_half: bool = False) -> "Block":
        block = cls(handle, size, width, is_half)
        handle.ask("write", block.address, None, size)
        return block


class Held:
    """What the lanes of one model share on one device. A block lasts while any lane has it."""

    def __init__(self, handle: Handle, precision: str, pages: int) -> None:
        self.handle, self.pages = handle, pages
        self.dtype = np.float16 if precision == "fp16" else np.float32  # of dense weights
        self._blocks: weakref.WeakValueDictionary[Hashable, Block] = weakref.WeakValueDictionary()

    def upload(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> Block:
        """`make` is called only if `key` is new."""
        return self._blocks.get(key) or self._keep(key, Block.of(self.handle, make()))

    def zeros(self, key: Hashable, rows: int, width: int, is_half: bool) -> Block:
        size = rows * width * (2 if is_half else 4)
        return self._blocks.get(key) or self._keep(
            key, Block.zeros(self.handle, size, width, is_half)
        )

    def _keep(self, key: Hashable, block: Block) -> Block:
        self._blocks[key] = block
        return block
