"""What the back end promises beyond the op table: graphs, memory, the gate, errors and forks."""

import gc
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from crosslane.backends.sycl import discovery
from crosslane.backends.sycl.backend import SyclBackend
from crosslane.backends.sycl.memory import Block
from crosslane.errors import DeviceError
from crosslane.program import Batch, Linear
from crosslane.program.cuts import cut, front_cut, tail_cut
from tests.backends import op_table
from tests.backends.test_cpu_offline import LEASE
from tests.engine.watching import until

ENCODER = op_table.CASES[-1]


def test_a_replayed_graph_reads_each_new_batch(backend):
    lane = backend.compile(ENCODER.program())
    for lengths in [(9, 5, 2), (2, 9, 5), (5, 2, 9), (9, 4, 3), (3, 4, 9)]:  # of one shape
        got = lane.run(ENCODER.batch(lengths))
        op_table.assert_rows_match(got, ENCODER, lengths, backend.precision)
    graphs = backend.handle.call("graph_count", lane.forward.address)
    assert graphs == discovery.all_facts()[0].has_graphs


@pytest.mark.parametrize("where", [front_cut, tail_cut])
def test_parts_give_the_result_of_the_whole(backend, where):
    program, lengths = ENCODER.program(), (17, 15, 3)
    whole, batch = backend.compile(program), ENCODER.batch(lengths)
    first, second = (backend.compile_part(p, whole, 256) for p in cut(program, where(program)))
    got = second.run(batch, first.run(batch))
    op_table.assert_rows_match(got, ENCODER, lengths, backend.precision)


def test_closing_gives_all_the_memory_back(backend):
    program = ENCODER.program()
    before = backend.handle.ask("used_bytes")
    whole = backend.compile(program)
    offline = backend.compile_offline(program, whole)
    assert backend.handle.ask("used_bytes") > before
    offline.close()
    whole.close()
    assert backend.handle.ask("used_bytes") <= before


def test_a_lanes_memory_is_written_before_its_first_batch(device):
    """On a CPU, a short query is many times slower beside pages that never were."""
    if not discovery.all_facts()[0].is_cpu:
        pytest.skip("needs a device whose memory is the process's")
    backend = SyclBackend(device)
    with pytest.raises(DeviceError):  # which empties the pool
        Block(backend.handle, 1 << 50)
    used, resident = backend.handle.ask("used_bytes"), _resident_bytes()
    lane = backend.compile(ENCODER.program(), 1 << 16)
    assert _resident_bytes() - resident > (backend.handle.ask("used_bytes") - used) / 2 > 2**24
    lane.close()


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_a_block_is_used_again(device):
    handle = SyclBackend(device).handle
    gc.collect()
    with pytest.raises(DeviceError):  # which empties the pool of what other tests left in it
        Block(handle, 1 << 50)
    address = Block(handle, 12_345_678).address
    other = Block(handle, 11_000_000)  # with no pool, this would take the freed space
    assert Block(handle, 12_345_000).address == address != other.address


def test_too_much_memory_is_a_device_error(device):
    with pytest.raises(DeviceError, match="sycl:0 is out of memory"):
        Block(SyclBackend(device).handle, 1 << 50)


def test_a_nan_weight_reaches_the_result(backend):
    program = ENCODER.program()
    next(op for op in program.ops if isinstance(op, Linear)).weight[5, 5] = np.nan
    assert np.isnan(backend.compile(program).run(ENCODER.batch((9, 20)))).all()


def test_offline_work_does_not_start_while_the_gate_is_up(backend):
    program, lengths, page = ENCODER.program(), (9, 5), backend.gate.page
    offline = backend.compile_offline(program, backend.compile(program))
    offline.run(ENCODER.batch(lengths))
    page.raise_(raised := time.monotonic())  # and never lowered
    got, timing = offline.run_timed(ENCODER.batch(lengths))
    assert timing.started >= raised + LEASE
    op_table.assert_rows_match(got, ENCODER, lengths, backend.precision)


def test_queries_stop_an_offline_batch_part_way_and_both_are_right(backend, monkeypatch):
    program, lengths = ENCODER.program(), op_table.SHAPES[0]
    online = backend.compile(program)
    offline = backend.compile_offline(program, online)
    call, stops = backend.handle.call, set()

    def noting_stops(function, *arguments):
        result = call(function, *arguments)
        if function == "run_offline" and not result:
            stops.add(arguments[1]._obj.next)
        return result

    def stopped_at_three_steps():
        bulk = pool.submit(offline.run, ENCODER.batch(lengths))
        while not bulk.done():
            query = online.run(ENCODER.batch((16,)))
            op_table.assert_rows_match(query, ENCODER, (16,), backend.precision)
            time.sleep(0.001)
        op_table.assert_rows_match(bulk.result(), ENCODER, lengths, backend.precision)
        return len(stops - {0}) >= 3

    monkeypatch.setattr(backend.handle, "call", noting_stops)
    with ThreadPoolExecutor(1) as pool:
        until(stopped_at_three_steps)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_does_not_hang(device):
    lane = SyclBackend(device).compile(ENCODER.program())
    lane.run(Batch.of([[1]]))
    if (child := os.fork()) == 0:
        try:
            lane.run(Batch.of([[1]]))
        except DeviceError as error:
            lane.close()
            os._exit("forked" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
