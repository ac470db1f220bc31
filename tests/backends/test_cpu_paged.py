"""The paged cache and quantized weights on every instruction set."""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from crosslane.backends.cpu.backend import CpuBackend
from crosslane.backends.reference import ReferenceBackend
from crosslane.errors import InputError
from crosslane.preemption._gate import Gate
from crosslane.program import Batch, Builder, Format, Pooling, Step, Stored, Stretch
from tests.backends import op_table, paged_table
from tests.backends.op_table import MAX_LENGTH, QUANTIZED, VOCABULARY
from tests.backends.paged_table import CASES, PAGES, SCRIPT
from tests.backends.test_cpu_offline import LEASE

DECODERS = CASES[-3:]
by_case = {"ids": lambda case: case.name}
by_format = {"ids": lambda format_: format_.name}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("case", CASES, **by_case)
def test_steps_match_the_reference(kernels, case, precision):
    paged_table.check(case, CpuBackend(precision, 3, kernels))


@pytest.mark.parametrize("case", CASES, **by_case)
def test_the_reference_gives_the_same_in_steps_as_in_one_piece(case):
    paged_table.check(case, ReferenceBackend())


def test_the_reference_gives_the_same_with_a_cache_as_without():
    def hidden(paged):
        builder, rng = Builder(MAX_LENGTH, paged), np.random.default_rng(0)
        words = op_table.stored(rng, VOCABULARY, 64, scale=1)
        op_table.decoder_layers(builder, rng, words, Format.F32, behind=50)
        return builder.build()

    ids, pages = paged_table.sequences(1)[0]
    lane = ReferenceBackend().compile_paged(hidden(True), PAGES)
    halves = [lane.run(Step.through([Stretch(ids[a : a + 80], a, pages, 0)])) for a in (0, 80)]
    want = ReferenceBackend().compile(hidden(False)).run(Batch.of([ids]))
    np.testing.assert_allclose(np.concatenate(halves), want, atol=1e-4)


@pytest.mark.parametrize("case", DECODERS, **by_case)
def test_logits_depend_on_neither_the_steps_nor_the_threads_nor_the_lane(kernels, case):
    program = case.program()
    if kernels.name.startswith("amx") and program.is_quantized:
        pytest.skip("many rows go through tiles, in bf16, and few through VNNI")
    alone = CpuBackend("fp32", 1, kernels).compile_paged(program, PAGES)
    want = np.zeros((4, MAX_LENGTH, VOCABULARY), np.float32)
    for index, (ids, pages) in enumerate(paged_table.sequences(4)):
        for start in (0, 80):
            stretch = Stretch(ids[start : start + 80], start, pages, 80)
            want[index, start : start + 80] = alone.run(Step.through([stretch]))

    backend = CpuBackend("fp32", 5, kernels)
    online = backend.compile_paged(program, PAGES)
    lanes = online, backend.compile_offline(program, online)
    for number, (step, places) in enumerate(paged_table.steps(SCRIPT)):
        np.testing.assert_array_equal(lanes[number % 2].run(step), want[places])


def test_a_quantized_encoders_row_does_not_depend_on_its_batch(kernels):
    (case,) = (case for case in op_table.CASES if case.name == "linear-mixed")
    lane, batch = CpuBackend("fp32", 2, kernels).compile(case.program()), case.batch((3, 40))
    np.testing.assert_array_equal(lane.run(batch.slice(0, 1)), lane.run(batch)[:3])


def test_a_step_may_pick_more_rows_than_it_has():
    lane = CpuBackend("fp32", 2).compile_paged(CASES[-1].program(), PAGES)
    once = lane.run(step := Step.through([Stretch([4, 5, 6], 0, [0], 3)]))
    step.picks = np.tile(step.picks, 20)
    np.testing.assert_array_equal(lane.run(step), np.tile(once, (20, 1)))


def test_threads_do_not_keep_the_memory_of_a_long_sequence():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    builder, backend = Builder(8192), CpuBackend("fp32", 4)
    words = op_table.stored(np.random.default_rng(0), 1, 2048)
    builder.pool(builder.lookup(words), Pooling.LAST)
    lane = backend.compile_offline(builder.build(), backend.compile(builder.build()))
    before = resident()
    for _ in range(3):  # each fills 64 MiB
        np.testing.assert_array_equal(lane.run(Batch.of([[0] * 8192])), words.floats())
    assert resident() - before < 32 << 20


def test_an_offline_step_waits_at_the_gate_while_online_steps_use_the_cache():
    backend, program = CpuBackend("fp32", 2), CASES[-1].program()
    backend.gate = Gate("")
    online = backend.compile_paged(program, PAGES)
    offline = backend.compile_offline(program, online)
    theirs, ours = (
        Step.through([Stretch(ids, 0, pages, 1)]) for ids, pages in paged_table.sequences(2)
    )
    want = paged_table.expected(CASES[-1], 2)[:, -1:]
    with ThreadPoolExecutor(1) as thread:
        ticket = backend.gate.page.raise_(raised := time.monotonic())
        suspended = thread.submit(offline.run_timed, theirs)
        logits = online.run(ours)
        time.sleep(LEASE / 2)
        backend.gate.page.lower(ticket, lowered := time.monotonic(), 0)
        resumed, timing = suspended.result()
    assert timing.ended >= min(lowered, raised + LEASE)
    np.testing.assert_allclose([resumed, logits], want, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_an_earlier_sequence_left_in_a_page_is_not_seen(kernels, precision):
    words = op_table.normal(np.random.default_rng(0), 3, 96)
    words[2] = np.nan
    builder = Builder(MAX_LENGTH, paged=True)
    builder.pick(builder.attention(builder.lookup(Stored.of(words)), 1, 0.2, ahead=0))
    lane = CpuBackend(precision, 1, kernels).compile_paged(builder.build(), 1)
    clean = lane.run(step := Step.through([Stretch([0, 1, 0], 0, [0], 3)]))
    assert np.isnan(lane.run(Step.through([Stretch([2] * 32, 0, [0], 1)]))).all()
    np.testing.assert_array_equal(lane.run(step), clean)


def test_the_cache_rounds_to_fp16_as_numpy_does(kernels):
    rng = np.random.default_rng(0)
    words = op_table.normal(rng, 64, 96)
    words[:, 64:] *= 2.0 ** rng.integers(-26, 13, (64, 32))  # the values: subnormal ones too
    builder = Builder(MAX_LENGTH, paged=True)
    builder.pick(builder.attention(builder.lookup(Stored.of(words)), 1, 0.2, ahead=0))
    backend = CpuBackend("fp32", 1, kernels)
    backend._caches_in_f16 = lambda _: True
    step = Step.through([Stretch([index], 0, [index], 1) for index in range(64)])
    got = backend.compile_paged(builder.build(), 64).run(step)
    np.testing.assert_array_equal(got, words[:, 64:].astype(np.float16))


@pytest.mark.parametrize("format_", QUANTIZED, **by_format)
def test_dequantizing_equals_the_gguf_package_exactly(kernels, format_):
    words = op_table.stored(np.random.default_rng(1), VOCABULARY, 768, format_, scale=0.01)
    builder = Builder(MAX_LENGTH)
    builder.lookup(words)
    lane = CpuBackend("fp32", 1, kernels).compile(builder.build())
    np.testing.assert_array_equal(lane.run(Batch.of([range(VOCABULARY)])), words.floats())


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("format_", QUANTIZED, **by_format)
def test_the_largest_codes_do_not_saturate_a_sum(kernels, format_, rows):
    weight = op_table.stored(np.random.default_rng(0), 32, 256, format_)
    blocks = weight.slabs[0].read(0, 32).reshape(32, -1, format_.block_bytes)
    first = {Format.Q4_K: 16, Format.Q5_K: 16, Format.Q6_K: 0}.get(format_, 2)
    codes = blocks[..., first : 192 if format_ is Format.Q6_K else None]
    codes[::2], codes[1::2] = (127, 128) if format_ is Format.Q8_0 else (255, 0)
    builder = Builder(MAX_LENGTH)
    builder.linear(builder.lookup(Stored.of(np.outer([1, -1], np.ones(256)))), weight)
    batch = Batch.of([([0, 1] * rows)[:rows]])
    want = ReferenceBackend().compile(builder.build()).run(batch)
    got = CpuBackend("fp32", 1, kernels).compile(builder.build()).run(batch)
    np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("format_", [Format.Q4_0, Format.Q4_K], **by_format)
def test_a_row_that_is_not_finite_stays_so_through_quantized_weights(kernels, format_, bad, rows):
    rng = np.random.default_rng(0)
    words = op_table.normal(rng, 2, 256)
    words[1, 77] = bad
    builder = Builder(MAX_LENGTH)
    builder.linear(builder.lookup(Stored.of(words)), op_table.stored(rng, 32, 256, format_))
    got = CpuBackend("fp32", 1, kernels).compile(builder.build()).run(Batch.of([[1] + [0] * rows]))
    assert not np.isfinite(got[0]).any()
    assert np.isfinite(got[1:]).all()


def test_rope_is_exact_far_into_a_long_context(kernels):
    builder, rng = Builder(1 << 20), np.random.default_rng(0)
    op_table.rope(builder, rng, builder.lookup(op_table.stored(rng, 4, 192, scale=1)), 1, 1)
    batch, program = Batch.of([[0, 1, 2, 3] * 8], (1 << 20) - 32), builder.build()
    got = CpuBackend("fp32", 1, kernels).compile(program).run(batch)
    np.testing.assert_allclose(got, ReferenceBackend().compile(program).run(batch), atol=5e-6)


@pytest.mark.parametrize(
    ("stretch", "complaint"),
    [
        (Stretch([1] * 33, 0, [0], 1), "pages"),
        (Stretch([1], 32, [0, PAGES], 1), "pages"),
        (Stretch([1], 32, [-1, 0], 1), "pages"),
        (Stretch([1], MAX_LENGTH, [0] * 6, 1), "position"),
        (Stretch([1], -1, [0], 1), "position"),
        (Stretch([1], 0, [0], 2), "picks"),
        (Stretch([VOCABULARY], 0, [0], 1), "token id"),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(stretch, complaint):
    lane = CpuBackend("fp32", 1).compile_paged(CASES[0].program(), PAGES)
    with pytest.raises(InputError, match=complaint):
        lane.run(Step.through([stretch]))
