import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.errors import TextError
from crosslane.helpers import HelperError, Helpers, Shared
from tests.engine.watching import PATIENCE, until
from tests.helpers import errands

NOTHING = Shared(None)


@pytest.fixture(scope="module")
def helpers():
    with closing(Helpers(1, yielding=False)) as pool:
        yield pool


def run(pool, *errand):
    return pool.submit(*errand).result(PATIENCE)


def is_gone(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 8191, 8193, 700_000]), max_size=6), st.text(st.characters()))
def test_arrays_of_any_size_and_any_text_come_back_whole(helpers, sizes, text):
    arrays = [np.arange(size, dtype=np.int32) + index for index, size in enumerate(sizes)]
    back, same = run(helpers, NOTHING, errands.echo, (arrays, text))
    assert same == text
    for got, sent in zip(back, arrays, strict=True):
        np.testing.assert_array_equal(got, sent)
        assert got.flags.writeable


def test_threads_each_get_their_own_answer_from_at_most_the_pools_size():
    with closing(Helpers(2, yielding=False)) as helpers, ThreadPoolExecutor(6) as threads:
        echoes = threads.map(lambda n: run(helpers, NOTHING, errands.echo, n), range(200))
        pids = set(threads.map(lambda _: run(helpers, NOTHING, errands.whoami), range(200)))
    assert list(echoes) == list(range(200))
    assert len(pids) <= 2
    assert os.getpid() not in pids


def test_an_error_is_raised_here_and_the_helper_lives(helpers):
    pid = run(helpers, NOTHING, errands.whoami)
    with pytest.raises(TextError) as raised:
        run(helpers, NOTHING, errands.refuse)
    assert (raised.value.index, raised.value.reason) == (3, "is no good")
    assert run(helpers, NOTHING, errands.whoami) == pid


def test_a_helper_that_dies_is_replaced(helpers):
    with pytest.raises(HelperError, match="died"):
        run(helpers, NOTHING, errands.die)
    assert run(helpers, NOTHING, errands.echo, 7) == 7


def test_a_helper_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/python")
    with pytest.raises(HelperError, match="/no/python"):
        run(Helpers(1, yielding=False), NOTHING, errands.whoami)


def test_what_cannot_be_pickled_fails_alone(helpers):
    shared = Shared(None)
    with pytest.raises(TypeError, match="pickle"):
        run(helpers, shared, errands.echo, (n for n in ()))
    assert run(helpers, shared, errands.echo, 7) == 7


def test_a_cancelled_errand_is_not_done(helpers):
    pid = run(helpers, NOTHING, errands.whoami)
    os.kill(pid, signal.SIGSTOP)
    first, second = (helpers.submit(NOTHING, work) for work in (errands.whoami, errands.die))
    assert second.cancel()
    os.kill(pid, signal.SIGCONT)
    assert first.result(PATIENCE) == run(helpers, NOTHING, errands.whoami) == pid


def test_the_programs_socket_timeout_does_not_apply():
    socket.setdefaulttimeout(1e-6)
    try:
        with closing(Helpers(1, yielding=False)) as pool:
            assert run(pool, NOTHING, errands.echo, 7) == 7
    finally:
        socket.setdefaulttimeout(None)


def test_a_shared_object_is_made_once_and_dropped_with_its_original(helpers, tmp_path):
    notes = tmp_path / "notes"
    shared = Shared(errands.Noted(notes))
    (pid,) = {run(helpers, shared, errands.whoami) for _ in range(3)}
    del shared
    run(helpers, NOTHING, errands.whoami)
    me = os.getpid()
    expected = [f"made {me}", f"made {pid}", f"dropped {me}", f"dropped {pid}"]
    assert notes.read_text().splitlines() == expected


def test_a_yielding_helper_is_in_the_idle_class_and_ends_with_its_pool():
    pool = Helpers(1, yielding=True)
    pid = run(pool, NOTHING, errands.whoami)
    assert os.sched_getscheduler(pid) == os.SCHED_IDLE
    pool.close()
    until(lambda: is_gone(pid))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_and_leaves_its_parents_alone(helpers):
    pid = run(helpers, NOTHING, errands.whoami)
    if not (child := os.fork()):
        os._exit(int(run(helpers, NOTHING, errands.whoami) == pid))
    assert os.waitpid(child, 0)[1] == 0
    assert run(helpers, NOTHING, errands.whoami) == pid


def test_a_helper_does_not_outlive_a_killed_parent():
    program = (
        "import os; from crosslane.helpers import *; from tests.helpers import errands\n"
        "pool = Helpers(1, False); "
        "print(pool.submit(Shared(None), errands.whoami).result(), flush=True)\n"
        "errands.die(None)"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True)
    assert done.stderr == b""
    until(lambda: is_gone(int(done.stdout)))
