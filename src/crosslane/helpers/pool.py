"""The parent's side: helper processes, each of which is given one errand at a time.

It is not `multiprocessing`, which would run the user's main module again in each helper, and
would pickle and copy results under this process's GIL.
"""

import atexit
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pickle import PickleBuffer
from queue import SimpleQueue
from socket import socketpair
from threading import Lock, Thread
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet, ref

from crosslane.errors import CrosslaneError
from crosslane.helpers import wire
from crosslane.helpers.shared import Shared

T = TypeVar("T")

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from crosslane.helpers.errands import serve; serve(*map(int, sys.argv[1:3]))"
)
_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",
    # Or each large reply is made in fresh pages, whose faults take as long as the work.
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
    "MALLOC_TRIM_THRESHOLD_": str(2**25),
}


class HelperError(CrosslaneError):
    """A helper could not start, or it died. The next errand gets a new one."""


class _Errand(NamedTuple):
    future: Future[Any]
    shared: Shared[Any]
    call: tuple[object, ...]


class _Helper:
    def __init__(self, yielding: bool, threads: int) -> None:
        self._known: dict[int, ref[Shared[Any]]] = {}
        self.link, theirs = socketpair()
        try:
            for end in (self.link, theirs):
                end.setblocking(True)  # whatever the program's default timeout is
            arguments = theirs.fileno(), int(yielding), *sys.path
            # In its own process group it gets no Ctrl-C, and ends only when its parent is done.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=_SETTINGS | {"RAYON_NUM_THREADS": str(threads)} | os.environ,
            )
        except OSError:
            self.link.close()
            raise
        finally:
            theirs.close()
        _helpers.add(self)

    def run(self, shared: Shared[Any], call: tuple[object, ...]) -> Any:
        stale = [key for key, known in self._known.items() if known() is None]
        recipe = None if shared.key in self._known else PickleBuffer(shared.recipe)
        message = wire.pack((stale, shared.key, recipe, *call))
        self._known = {key: known for key, known in self._known.items() if key not in stale}
        self._known[shared.key] = ref(shared)
        wire.send(self.link, message)
        return wire.receive(self.link)

    def end(self) -> None:
        self.link.close()
        self.process.kill()
        self.process.wait()


class Helpers:
    """Up to `size` processes, each started when first needed. Any thread may use them.

    `yielding` ones are in Linux's idle class, so that any other thread takes their core at once.
    """

    _errands: SimpleQueue[_Errand | None]
    _threads: int

    def __init__(self, size: int, yielding: bool) -> None:
        self.size, self._yielding = size, yielding
        self._share = max(len(os.sched_getaffinity(0)) // size, 1)  # of the CPUs, for a tokenizer
        self._begin()
        _pools.add(self)

    def submit(self, shared: Shared[Any], work: Callable[..., T], *args: object) -> Future[T]:
        """`work(shared.local, *args)`, as a helper works it out. `work` must be importable."""
        future: Future[T] = Future()
        with self._lock:
            self._unfinished += 1
            if self._threads < min(self._unfinished, self.size):
                Thread(target=self._attend, name="crosslane helper", daemon=True).start()
                self._threads += 1
        self._errands.put(_Errand(future, shared, (work, *args)))
        return future

    def close(self) -> None:
        """The processes end once the errands so far are done."""
        with self._lock:
            for _ in range(self._threads):
                self._errands.put(None)
            self._threads = 0

    def _begin(self) -> None:
        self._lock, self._errands = Lock(), SimpleQueue()
        self._threads = self._unfinished = 0

    def _attend(self) -> None:
        """A thread for each helper, so that a caller can leave without waiting for either."""
        helper = None
        while errand := self._errands.get():
            result = error = None
            if is_wanted := errand.future.set_running_or_notify_cancel():
                try:
                    helper = helper or _Helper(self._yielding, self._share)
                    result, error = helper.run(errand.shared, errand.call)
                except (EOFError, OSError) as failure:
                    if helper is not None:
                        helper.end()
                    cause = failure if helper is None else "it has died"
                    helper, error = None, HelperError(f"a helper process failed: {cause}")
                except Exception as failure:  # something would not pickle
                    error = failure
            with self._lock:
                self._unfinished -= 1
            if is_wanted:
                errand.future.set_exception(error) if error else errand.future.set_result(result)
            del errand, result, error
        if helper is not None:
            helper.end()


_pools: WeakSet[Helpers] = WeakSet()
_helpers: WeakSet[_Helper] = WeakSet()


def _disown() -> None:
    """A helper ends by itself once no process has its link open."""
    for helper in _helpers:
        helper.process.returncode = 0


def _forget_in_child() -> None:
    _disown()
    for helper in _helpers:
        helper.link.close()
    for pool in _pools:
        pool._begin()


atexit.register(_disown)
os.register_at_fork(after_in_child=_forget_in_child)
