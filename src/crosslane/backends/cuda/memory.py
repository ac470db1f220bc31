"""A GPU's memory budget. Each lane gets one block, which holds all that it will ever need.

With a limit, the first lane takes the whole of it from the driver, and blocks are cut from that.
So other processes cannot take the room of a model that is loaded later, nor we theirs.
"""

import weakref
from threading import RLock

import torch
from torch import Tensor

from crosslane.errors import DeviceError
from crosslane.program import Floats

_ALIGNMENT = 1024


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Block:
    """Zeroed memory, handed out in order. Dropping the Block returns it to its budget."""

    def __init__(self, budget: "Budget", memory: Tensor) -> None:
        self._budget = budget  # which keeps its memory for as long as it has a block
        self._memory, self._used = memory.zero_(), 0

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        start, size = self._used, count * dtype.itemsize
        self._used += aligned(size)
        assert self._used <= len(self._memory)
        return self._memory[start : start + size].view(dtype)

    def upload(self, array: Floats, dtype: torch.dtype) -> Tensor:
        on_host = torch.tensor(array, dtype=dtype, device="cpu")
        return self.take(array.size, dtype).view(array.shape).copy_(on_host)


class Budget:
    def __init__(self, device: torch.device, limit: int | None) -> None:
        self.device, self.limit = device, limit
        self._lock = RLock()
        self._slab: Tensor | None = None
        self._spans: dict[int, int] = {}  # the start and the end of each block

    def has_room(self, size: int) -> bool:
        return self._place(size) is not None

    def room(self) -> int | None:
        """The largest block that it could give, if it has a limit."""
        if self.limit is None:
            return None
        edges = [0, *(edge for span in sorted(self._spans.copy().items()) for edge in span)]
        return max(
            end - start for start, end in zip(edges[::2], [*edges[1::2], self.limit], strict=True)
        )

    def block(self, size: int) -> Block:
        if self.limit is None:
            return Block(self, self._allocate(size))
        with self._lock:
            start = self._place(size)
            if start is None:
                used = sum(end - start for start, end in self._spans.copy().items())
                raise DeviceError(
                    f"the model needs {_mib(size)} in one piece on {self.device}, where "
                    f"{_mib(used)} of a budget of {_mib(self.limit)} is in use; raise gpu_memory, "
                    "or close another model"
                )
            if self._slab is None:
                self._slab = self._allocate(self.limit)
            block = Block(self, self._slab[start : start + size])
            self._spans[start] = start + aligned(size)
            weakref.finalize(block, self._spans.pop, start)
            return block

    def _place(self, size: int) -> int | None:
        at = 0
        for start, end in sorted(self._spans.copy().items()):
            if start - at >= size:
                break
            at = end
        return at if self.limit is None or at + size <= self.limit else None

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)


_budgets: weakref.WeakValueDictionary[torch.device, Budget] = weakref.WeakValueDictionary()


def budget_of(device: torch.device, limit: int | None) -> Budget:
    """The one that every model on this GPU shares."""
    budget = _budgets.setdefault(device, Budget(device, limit))
    if budget.limit != limit:
        raise DeviceError(
            f"gpu_memory was changed while models are loaded on {device}; close them first"
        )
    return budget


def _mib(size: int) -> str:
    return f"{-(-size // 2**20):,} MiB"
