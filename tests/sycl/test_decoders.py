"""Decoders: the paged table, quantized weights, splits, and a real model."""

import gc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import crosslane
from crosslane.backends.reference import ReferenceBackend
from crosslane.backends.sycl import matrices
from crosslane.backends.sycl.backend import SyclBackend
from crosslane.errors import DeviceError
from crosslane.program import Batch, Builder, Format, Norm, Step, Stored, Stretch
from crosslane.program.splits import by_layers, by_rows
from tests.backends import op_table, paged_table
from tests.backends.op_table import QUANTIZED, VOCABULARY, Case, stored
from tests.program import test_splits

each_format = pytest.mark.parametrize("format_", QUANTIZED, ids=lambda format_: format_.name)


@pytest.fixture
def exact(device):
    return SyclBackend(device, "fp32")


@pytest.mark.parametrize("case", paged_table.CASES, ids=lambda case: case.name)
def test_steps_match_the_reference(backend, case):
    paged_table.check(case, backend)


@each_format
def test_weights_equal_the_gguf_packages(exact, monkeypatch, format_):
    monkeypatch.setattr(matrices, "_PIECE", 1)  # a panel at a time
    builder, words = Builder(64), stored(np.random.default_rng(0), 37, 512, format_)
    builder.lookup(words)
    got = exact.compile(builder.build()).run(Batch.of([range(37)]))
    np.testing.assert_array_equal(got, words.floats())


@each_format
def test_what_quantized_weights_multiply_is_not_rounded(exact, format_):
    """So the table's looser bound is not needed. The rows cross from one kernel to the next."""
    case = Case("unrounded", partial(op_table.quantized_case, 1280, [(75, format_)]))
    op_table.check(case, exact, [(65,), (1,), (2,), (7,), (32,), (33,)])


@pytest.mark.parametrize(
    ("heads", "width", "behind"), [(3, 64, None), (1, 32, 300), (12, 256, None), (2, 96, 0)]
)
def test_a_long_context_is_shared_out_and_merged(backend, heads, width, behind):
    builder, rng = Builder(1200, paged=True), np.random.default_rng(0)
    paged_table.attention_case(heads, 1, width, behind, builder, rng)
    ids, pages = rng.integers(VOCABULARY, size=1200).tolist(), rng.permutation(39).tolist()
    steps = [
        Step.through([Stretch(ids[:1090], 0, pages[:35], 2)]),
        Step.through([Stretch(ids[1090:1091], 1090, pages[:35], 1)]),
        Step.through([Stretch([5], 0, pages[38:], 1), Stretch(ids[1091:1130], 1091, pages, 39)]),
    ]
    ours, reference = (
        each.compile_paged(builder.build(), 39, 1090) for each in (backend, ReferenceBackend())
    )
    for number, step in enumerate(steps):
        got, want = ours.run(step), reference.run(step)
        op_table.assert_close(got, want, Case("long", None), backend.precision, f"step {number}")


def test_the_nans_that_a_page_was_left_with_are_not_seen(backend):
    builder, words = Builder(64, paged=True), np.ones((2, 96), np.float32)
    words[1] = np.nan
    builder.pick(builder.attention(builder.lookup(Stored.of(words)), 1, 0.1, ahead=0))
    lane = backend.compile_paged(builder.build(), 1)
    assert np.isnan(lane.run(Step.through([Stretch([1] * 32, 0, [0], 1)]))).all()
    np.testing.assert_allclose(lane.run(Step.through([Stretch([0] * 3, 0, [0], 3)])), 1, 1e-6)


def test_a_head_too_wide_for_local_memory_is_refused(exact):
    builder = Builder(64, paged=True)
    paged_table.attention_case(1, 1, 1024, None, builder, np.random.default_rng(0))
    with pytest.raises(DeviceError, match=r"heads of 1024 do not fit.*use the cpu"):
        exact.compile_paged(builder.build(), 1)


def test_rope_is_exact_far_into_a_long_context(exact):
    builder, rng = Builder(1 << 20), np.random.default_rng(0)
    op_table.rope(builder, rng, builder.lookup(stored(rng, 4, 192, scale=1)), 1, 1)
    batch, program = Batch.of([[0, 1, 2, 3] * 8], (1 << 20) - 32), builder.build()
    got, want = (each.compile(program).run(batch) for each in (exact, ReferenceBackend()))
    np.testing.assert_allclose(got, want, atol=5e-6)


@pytest.mark.parametrize("format_", [Format.F32, Format.Q4_K], ids=lambda format_: format_.name)
@pytest.mark.parametrize(
    "split",
    [partial(by_layers, first=1), partial(by_rows, shares=[1, 1.5])],
    ids=["layers", "rows"],
)
def test_a_split_over_two_back_ends_equals_the_whole(device, split, format_):
    program = test_splits.decoder(format_, layers=2)
    stages, backends = split(program), [SyclBackend(device, "fp32") for _ in range(2)]
    assert {index for stage in stages for index, _ in stage} == {0, 1}
    test_splits.assert_equals_whole(program, stages, backends)


def test_a_row_split_may_pass_the_range_of_fp16(device):
    program = test_splits.decoder(layers=1)
    feed_forward_norm = [op for op in program.ops if isinstance(op, Norm)][1]
    feed_forward_norm.weight[:] *= 1000  # so the gated products are about a million
    backends = [SyclBackend(device, "fp16") for _ in range(2)]
    whole = test_splits.logits([[(0, program)]], backends)
    split = test_splits.logits(by_rows(program, [1, 1]), backends)
    np.testing.assert_allclose(split, whole, atol=0.01 * whole.std(), equal_nan=False)


def test_a_cache_of_the_spare_bytes_fits_beside_every_lane_of_a_split(device):
    gc.collect()
    budget = SyclBackend(device).handle.ask("used_bytes") + 2**26
    backend, program = SyclBackend(device, "fp16", budget), test_splits.decoder()
    parts = [stage[0][1] for stage in by_rows(program, [1, 1])]
    together = replace(program, ops=tuple(op for part in parts for op in part.ops))
    pages = int(backend.spare_bytes(together) // backend.page_bytes(together))
    lanes = [backend.compile_paged(part, pages) for part in parts]
    lanes += list(map(backend.compile_offline, parts, lanes))
    assert budget - 2**24 < backend.handle.ask("used_bytes") <= budget


@pytest.mark.hub
def test_a_quantized_smollm2_agrees_with_the_cpu(device, hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = (
        "The ferry left at dawn, and by the time the fog had lifted we could see the lighthouse, "
        "the harbour wall, and a row of small white houses where my grandmother once kept bees."
    )
    question = [{"role": "user", "content": "What is the capital of France?"}]
    logprobs, answers = [], []
    for where in ((device.name, "fp32"), ("cpu",), ("reference",)):
        with crosslane.load(name, *where, quantize="q8_0", cache="32MiB") as model:
            logprobs.append(model.logprobs(text))
            answers.append(model.generate(question, temperature=0, max_tokens=7).text)
    ours, cpus, references = logprobs
    np.testing.assert_allclose(ours, references, atol=1e-3)
    assert np.abs(ours - cpus).mean() < 0.1  # the cpu rounds what the weights multiply to 8 bits
    assert answers == ["The capital of France is Paris."] * 3
