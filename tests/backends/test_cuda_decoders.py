"""Decoders on the cuda back end: on a GPU if there is one, or else in Triton's interpreter."""

import gc
import os
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

import torch

import crosslane
from crosslane.backends import open_backends
from crosslane.backends.cuda import matrices
from crosslane.backends.cuda.layout import Layout
from crosslane.backends.cuda.paging import StepBucket
from crosslane.backends.reference import ReferenceBackend
from crosslane.engine import loading
from crosslane.errors import DeviceError
from crosslane.program import Activation, Batch, Builder, Format, Step, Stored, Stretch, splits
from crosslane.program.cuts import cut
from tests.backends.op_table import QUANTIZED, TOLERANCE, VOCABULARY, normal, rope, stored
from tests.backends.pretend_gpu import pretend
from tests.tiny_decoders import save_decoder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PAGES = 9


def decoder(format_=Format.F32, layers=1, heads=2, kv_heads=1, behind=None):
    """Much smaller than the table's, since the interpreter is slow."""
    width, head = 64, 32
    rng, b = np.random.default_rng(0), Builder(512, paged=True)

    def linear(x, *rows, activation=Activation.NONE, **others):
        weight = Stored.stacked(*(stored(rng, count, x.width, format_) for count in rows))
        return b.linear(x, weight, normal(rng, len(weight), scale=0.1), activation, **others)

    def norm(x):
        return b.rms_norm(x, 1 + normal(rng, width, scale=0.2), 1e-5)

    x = b.lookup(words := stored(rng, VOCABULARY, width, format_))
    for _ in range(layers):
        qkv = linear(norm(x), heads * head, kv_heads * head, kv_heads * head)
        qkv = rope(b, rng, qkv, heads, kv_heads, normed=True)
        mixed = b.attention(qkv, heads, head**-0.5, kv_heads=kv_heads, behind=behind, ahead=0)
        y = norm(x := linear(mixed, width, residual=x))
        gated = linear(y, width, gate=linear(y, width, activation=Activation.SILU))
        x = linear(gated, width, residual=x)
    b.linear(norm(b.pick(x)), words)
    return b.build()


def ids(count):
    return np.random.default_rng(count).integers(VOCABULARY, size=count).tolist()


# A prompt in two chunks over scattered pages, then decodes: alone, in a pair, and beside a prompt.
STEPS = [
    Step.through(stretches)
    for stretches in [
        [Stretch(ids(62), 0, [7, 2], 0)],
        [Stretch(ids(3), 0, [4], 3), Stretch(ids(9), 62, [7, 2, 5], 1)],
        [Stretch(ids(1), 71, [7, 2, 5], 1)],
        [Stretch(ids(1), 72, [7, 2, 5, 8], 1), Stretch(ids(1), 3, [4], 1)],
    ]
]


@pytest.fixture
def gpu(monkeypatch):
    def open_(precision, memory=None):
        if INTERPRETED:
            return pretend(monkeypatch, precision, memory)
        return open_backends("cuda", precision, gpu_memory=memory)[0]

    return open_


def assert_close(got, want, precision):
    assert (got.dtype, got.shape) == (np.float32, want.shape)
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert (errors <= TOLERANCE[precision]).all(), errors


@pytest.mark.parametrize("format_", QUANTIZED, ids=lambda format_: format_.name)
def test_dequantizing_equals_the_gguf_package(gpu, format_, monkeypatch):
    monkeypatch.setattr(matrices, "_PIECE", 3 * 768)  # so that it goes up in several pieces
    words, builder = stored(np.random.default_rng(0), 8, 768, format_), Builder(16)
    builder.lookup(words)
    got = gpu("fp32").compile(builder.build(), 16).run(Batch.of([range(8)]))
    np.testing.assert_array_equal(got, words.floats())


@pytest.mark.parametrize("tokens", [2, 5], ids=["matvec", "matmul"])
def test_one_matrix_mixes_every_format(gpu, tokens):
    rng, builder = np.random.default_rng(1), Builder(16, paged=True)
    slabs = [stored(rng, 32, 256, format_) for format_ in (*Format, Format.Q6_K)]
    weight = Stored.stacked(*slabs, stored(rng, 5, 256, Format.Q4_0))
    x = builder.lookup(stored(rng, VOCABULARY, 256))
    builder.linear(x, weight, normal(rng, len(weight)))
    program, step = builder.build(), Step.through([Stretch(ids(tokens), 0, [0], 0)])
    want = ReferenceBackend().compile_paged(program, 1).run(step)
    assert_close(gpu("fp16").compile_paged(program, 1, 16).run(step), want, "fp16")


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("fp32", {"behind": 20}),
        ("fp16", {"format_": Format.Q5_0, "heads": 3}),
        pytest.param("bf16", {"format_": Format.Q8_0, "layers": 3}, marks=pytest.mark.gpu),
    ],
)
def test_online_and_offline_steps_share_one_cache(gpu, precision, options):
    program, backend = decoder(**options), gpu(precision)
    reference = ReferenceBackend().compile_paged(program, PAGES)
    online = backend.compile_paged(program, PAGES, 64)
    offline = backend.compile_offline(program, online)
    for lane in (online, offline):
        lane.warm()
    for lane, step in zip([offline, online, online, offline], STEPS, strict=True):
        assert_close(lane.run(step), reference.run(step), precision)
    assert not INTERPRETED or len(backend.checkpoints) > 4
    offline.close()
    online.close()


def test_a_large_step_walks_its_keys_in_one_program(gpu):
    rng, builder = np.random.default_rng(2), Builder(256, paged=True)
    builder.attention(builder.lookup(stored(rng, VOCABULARY, 128)), 2, 0.1, kv_heads=1, ahead=0)
    program = builder.build()
    step = Step.through([Stretch(ids(130), 0, [3, 1, 0, 5, 2], 0), Stretch(ids(1), 0, [4], 0)])
    want = ReferenceBackend().compile_paged(program, PAGES).run(step)
    assert_close(gpu("fp32").compile_paged(program, PAGES, 256).run(step), want, "fp32")


def test_dead_rows_stay_finite_and_write_to_no_page(gpu):
    whole, step = decoder(), STEPS[1]
    program = cut(cut(whole, len(whole.ops) - 3)[0], 1)[1]  # just the layer
    lane = gpu("fp16").compile_paged(program, PAGES, 16)
    lane.warm()
    lowered, rows = lane.core.lowered, normal(np.random.default_rng(3), 12, program.input.width)
    (cache,) = lowered._caches.values()
    with torch.inference_mode():
        for buffer in (*lowered._buffers.values(), lowered._scratch, cache):
            buffer.fill_(torch.nan)
        cache.view(PAGES, -1)[[7, 2]] = 0
    if not INTERPRETED:
        torch.cuda.synchronize()
    lane.run(step, rows)
    assert lowered._buffers[program.output, torch.float32].isfinite().all()
    written = cache.view(PAGES, 2, 32, -1).isfinite().sum((1, 3)) // 64
    assert written.sum(1).tolist() == [0, 0, 32, 0, 3, 7, 0, 32, 0]


def test_the_parts_of_a_split_add_up(gpu):
    program, backend = decoder(kv_heads=2), gpu("fp32")
    reference = ReferenceBackend().compile_paged(program, PAGES)
    stages = [
        [backend.compile_paged(part, PAGES, 16) for _, part in stage]
        for stage in splits.by_rows(program, [1, 1])
    ]
    for step in [Stretch(ids(5), 0, [3], 2)], [Stretch(ids(1), 5, [3], 1)]:
        rows = None
        for lanes in stages:
            rows = sum(lane.run(Step.through(step), rows) for lane in lanes)
        assert_close(rows, reference.run(Step.through(step)), "fp32")


def test_the_parts_of_a_split_are_weighed_with_a_lane_each(gpu):
    gc.collect()
    program, backend = decoder(kv_heads=2), gpu("fp16", memory=2**25)
    parts = [stage[0][1] for stage in splits.by_rows(program, [1, 1])]
    together = replace(program, ops=tuple(op for part in parts for op in part.ops))
    taken = [2**25 - backend.spare_bytes(each) for each in (together, *parts)]
    assert taken[0] == sum(taken[1:])


def test_the_residual_stream_may_pass_the_range_of_fp16(gpu):
    program, step = decoder(), Step.through([Stretch(ids(3), 0, [0], 3)])
    program.ops[5].bias[7] = 1e5
    want = ReferenceBackend().compile_paged(program, 1).run(step)
    assert_close(gpu("fp16").compile_paged(program, 1, 16).run(step), want, "fp16")


def test_a_tied_table_is_read_once_and_stays_quantized(gpu):
    words, read = stored(np.random.default_rng(4), 4096, 256, Format.Q4_0).slabs[0], []
    counted = replace(words, read=lambda *span: read.append(span) or words.read(*span))
    builder = Builder(32, paged=True)
    builder.linear(builder.pick(builder.lookup(Stored((counted,)))), Stored((counted,)))
    program = builder.build()
    gpu("fp16").compile_paged(program, 1, 1).close()
    layout = Layout(program, "fp16", StepBucket.of(program, 1))
    assert read == [(0, 4096)]
    assert layout.total_bytes - layout.working_bytes == Format.Q4_0.bytes_of(4096 * 256) + 4 * 4096


def test_the_spare_bytes_are_just_what_a_cache_can_have(gpu):
    gc.collect()
    program, backend = decoder(), gpu("fp16", memory=2**23)
    pages = int(backend.spare_bytes(program) // backend.page_bytes(program))
    online = backend.compile_paged(program, pages)
    backend.compile_offline(program, online).close()
    assert backend.spare_bytes(program) < 0
    online.close()
    gc.collect()
    online = backend.compile_paged(program, pages + 1)
    with pytest.raises(DeviceError, match="raise gpu_memory"):
        backend.compile_offline(program, online)
    online.close()


def test_a_loaded_model_generates_what_the_reference_does(gpu, tmp_path, monkeypatch):
    folder = save_decoder(tmp_path, "qwen3", num_hidden_layers=1)

    def generate(device):
        with crosslane.load(folder, device, "fp32", quantize="q8_0", cache="1MiB") as model:
            return model.generate([5, 6, 7], max_tokens=3).token_ids

    want = generate("reference")
    monkeypatch.setattr(loading, "open_backends", lambda *_: [gpu("fp32")])
    assert generate("cuda") == want
