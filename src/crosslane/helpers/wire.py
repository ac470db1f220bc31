"""Pickles over a socket pair. Arrays travel beside the pickle, so copying them holds no GIL.

count of parts | the size of each | the pickle | each array's bytes
"""

import pickle
import struct
from socket import MSG_NOSIGNAL, MSG_WAITALL, socket
from typing import Any

import numpy as np

_SMALL = 2**15  # bytes, which are quicker to copy into the pickle than to send on their own


def pack(message: object) -> list[bytes | memoryview]:
    arrays: list[memoryview] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes > _SMALL:
            arrays.append(view)
        return view.nbytes <= _SMALL

    parts = [memoryview(pickle.dumps(message, 5, buffer_callback=keep_inside)), *arrays]
    return [struct.pack(f"{len(parts) + 1}Q", len(parts), *map(len, parts)), *parts]


def send(link: socket, parts: list[bytes | memoryview]) -> None:
    sent = link.sendmsg(parts[:3], (), MSG_NOSIGNAL)
    for part in parts:
        if sent < len(part):
            link.sendall(memoryview(part)[sent:], MSG_NOSIGNAL)
        sent = max(sent - len(part), 0)


def receive(link: socket) -> Any:
    """Raises EOFError if the other end has gone."""
    (count,) = _read(link, 8).cast("Q")
    first, *arrays = (_read(link, size) for size in _read(link, 8 * count).cast("Q"))
    return pickle.loads(first, buffers=arrays)


def _read(link: socket, size: int) -> memoryview:
    left = whole = np.empty(size, np.uint8).data  # a bytearray would be zeroed first
    while left:
        if not (count := link.recv_into(left, 0, MSG_WAITALL)):
            raise EOFError
        left = left[count:]
    return whole
