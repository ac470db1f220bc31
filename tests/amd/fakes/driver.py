"""Python's handle on the fake driver, kfd.c."""

import ctypes
import os

SDMA, COMPUTE = 1, 2


class Queue(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ["gpu", "type", "suspended", "failures", "units"]),
        ("dying", ctypes.c_int),
        *((name, ctypes.c_uint64) for name in ["exceptions", "written", "read"]),
    )


class Driver:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.queues = (Queue * 2048).in_dll(self.library, "fake_queues")

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, f"fake_{name}").value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, f"fake_{name}").value = value

    def open(self, device):
        file = self.library.fake_open(os.fsencode(device))
        assert file >= 0
        return file

    def create(self, gpu, kind=COMPUTE, packets=1):
        return self.library.fake_create(gpu, kind, packets)

    def suspended(self):
        return [number for number, queue in enumerate(self.queues) if queue.suspended]
