"""A program that uses the fake driver as ROCm would. It imports crosslane only when asked to."""

import ctypes
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.amd.fakes.driver import Driver

HOME = Path(os.environ["FAKE_AMD"])
kfd = Driver(HOME / "libkfd.so")
blocks = ExitStack()


def until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline, kfd.suspended()
        time.sleep(0.002)
    return True


def suspends(*queues):
    return until(lambda: kfd.suspended() == list(queues))


def set_runtime(on):
    """Returns whether it had to wait for a debugger."""
    return bool(kfd.library.fake_set_runtime(on)) and until(kfd.library.fake_take_answer)


def start(*gpus):
    kfd.open(HOME / "kfd")
    set_runtime(True)
    return [kfd.create(gpu) for gpu in gpus]


def enter():
    from crosslane.preemption.guest import offline
    from tests.amd.fakes import machine  # noqa: F401

    blocks.enter_context(offline())


def open_lanes(uuid):
    """As the GPU back end does. Returns the gate's floor."""
    from crosslane.preemption.gates import gate_of

    return gate_of("cuda:0", uuid).floor


def suspends_under_the_gil(gpu):
    """Makes a queue, and waits for its suspension without ever letting go of the GIL."""
    sys.setswitchinterval(1000)
    ctypes.PyDLL(kfd.library._name).fake_create(gpu, 2, 1)
    deadline = time.monotonic() + 60
    while not kfd.suspended() and time.monotonic() < deadline:
        pass
    return kfd.suspended()


def threads():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return sum(name == "crosslane-amd\n" for name in names)


def in_a_child(work):
    """Its exit status. It exits as a C program does."""
    if not (child := os.fork()):
        try:
            ctypes.CDLL(None).exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def measure(*arguments):
    from benchmarks import amd_latency
    from tests.amd.fakes import machine  # noqa: F401

    amd_latency._load = lambda index: ("a fake GPU", lambda: time.sleep(0.001))
    try:
        return amd_latency.main(list(arguments))
    except SystemExit as error:
        return str(error)
