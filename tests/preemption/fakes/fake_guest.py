"""A program that uses the stand-in driver."""

import ctypes
import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from crosslane.preemption import guest

cuda = ctypes.CDLL("libcuda.so.1")
cuda.fake_launch.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p]
_log = (ctypes.c_char * 65536).in_dll(cuda, "fake_log")
_blocks = []


def put(**values):
    for name, value in values.items():
        if isinstance(value, bytes):
            (ctypes.c_char * len(value)).in_dll(cuda, f"fake_{name}").raw = value
        else:
            ctypes.c_int.in_dll(cuda, f"fake_{name}").value = value


def get(name):
    return ctypes.c_int.in_dll(cuda, f"fake_{name}").value


def launch(stream=7, function="cuLaunchKernel", graph=0):
    """Returns all that the driver was asked to put on streams."""
    _log.value = b""
    assert cuda.cuInit(0) == cuda.fake_launch(function.encode(), stream, graph) == 0
    assert cuda.fake_capture_mode() == 0
    return _log.value.decode().splitlines()


def replay(microseconds, graph=1):
    put(microseconds=microseconds)
    return launch(7, "cuGraphLaunch", graph)


def enter():
    _blocks.append(ExitStack())
    _blocks[-1].enter_context(guest.offline())


def leave(index=-1):
    _blocks.pop(index).close()


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def in_a_child(work):
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.write(writing, repr(work()).encode())
        os._exit(0)
    os.close(writing)
    os.wait()
    return os.read(reading, 4096).decode()


def threads():
    return len(list(Path("/proc/self/task").iterdir()))


def keep_launching():
    def launch_for_ever():
        while True:
            cuda.fake_launch(b"cuLaunchKernel", 7, 0)

    threading.Thread(target=launch_for_ever, daemon=True).start()


def profile():
    subscriber = ctypes.c_void_p()
    return ctypes.CDLL("libcupti.so.13").cuptiSubscribe(ctypes.byref(subscriber), None, None)


def load(path):
    ctypes.CDLL(path)


def loaded_cuptis():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return sorted({line.split()[-1] for line in maps if "libcupti" in line})


put(uuid=bytes.fromhex(sys.argv[1]))
guest.guest_setup.has_gpu = lambda: True
