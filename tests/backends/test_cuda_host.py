"""The parts of the cuda back end that run on the host: discovery, staging, the choice cache."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.backends import open_backends
from crosslane.backends.cuda import discovery
from crosslane.backends.cuda.choices import Choices
from crosslane.backends.cuda.item_buckets import ItemBucket, ItemStager
from crosslane.backends.cuda.paging import StepBucket, StepStager, step_size, step_sizes
from crosslane.backends.cuda.staging import Bucket, bucket_size, stager
from crosslane.errors import DeviceError
from crosslane.program import PAGE_TOKENS, Batch, Form, Step, Stretch


@pytest.mark.parametrize(
    ("capability", "torch_cuda", "problem"),
    [
        ((9, 0), "'13.0'", None),
        ((8, 6), "'13.0'", None),
        ((7, 5), "'13.0'", "compute capability is 7.5"),
        ((9, 0), "None", "built without CUDA"),
        ((9, 0), "'14.1'", "update the driver"),
        ((9, 0), None, "PyTorch is not installed"),
    ],
)
def test_an_unusable_gpu_says_why(monkeypatch, tmp_path, capability, torch_cuda, problem):
    answers = {
        ("cuDriverGetVersion",): 13000,
        ("cuDeviceGetCount",): 1,
        ("cuDeviceGet", 0): 0,
        ("cuDeviceGetAttribute", 75, 0): capability[0],
        ("cuDeviceGetAttribute", 76, 0): capability[1],
    }

    class Driver(discovery.Driver):
        def __init__(self):
            pass

        def _integer(self, *question):
            return answers[question]

        def _text(self, function, _):
            return "Test GPU" if function == "cuDeviceGetName" else "ffff:ff:00.0"

        def _call(self, function, result, _):
            assert function == "cuDeviceTotalMem_v2"
            result._obj.value = 2**30

    (tmp_path / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {torch_cuda}\n")
    spec = torch_cuda and SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(discovery, "Driver", Driver)
    monkeypatch.setattr(discovery, "find_spec", lambda _: spec)
    monkeypatch.setenv("CC", "cc")

    (gpu,) = discovery.find_gpus()
    assert (gpu.name, gpu.model, gpu.memory_bytes) == ("cuda:0", "Test GPU", 2**30)
    assert ("fp8" in gpu.precisions) == (capability == (9, 0))
    if problem is None:
        assert gpu.problem is None
        return
    assert open_backends("auto")[0].device == "cpu"
    with pytest.raises(DeviceError, match=f"cuda:0 is unusable: .*{problem}"):
        open_backends("cuda")


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 70000))
def test_a_bucket_holds_its_batch_with_little_to_spare(tokens):
    size = bucket_size(tokens)
    assert size % 16 == 0
    assert tokens <= size == bucket_size(size) <= max(512, 1.25 * tokens)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200) | st.integers(1, 3), min_size=1, max_size=40))
def test_attention_tiles_cover_every_token_once(lengths):
    batch = Batch.of([[1] * length for length in lengths])
    bucket = Bucket(bucket_size(batch.token_count))
    buffer = np.full(bucket.size, -1, np.int32)
    stager(bucket, buffer).stage(batch.tokens, batch.offsets, 0)
    fields = bucket.fields(buffer)
    covered = [
        (token, begin, end)
        for begin, end, first in fields.tiles[:, : fields.counts[2]].T
        for token in range(first, min(first + bucket.tile_rows, end))
    ]
    spans = zip(batch.offsets, batch.offsets[1:], strict=False)
    assert covered == [(token, begin, end) for begin, end in spans for token in range(begin, end)]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 70) | st.just(1), st.integers(0, 90)), min_size=1, max_size=9)
    | st.just([(1, 159)] * 128),
    st.integers(1, 40),
)
def test_a_staged_step_leads_each_token_to_its_own_pages(stretches, group):
    tables = np.arange(6 * len(stretches))[::-1].reshape(-1, 6).tolist()
    owned = list(zip(stretches, tables, strict=True))
    step = Step.through([Stretch([1] * n, start, pages, 1) for (n, start), pages in owned])
    bucket = StepBucket(step_size(step.token_count), 5, group)
    assert bucket.tokens in step_sizes(step.token_count)
    buffer = np.full(bucket.size, -1, np.int32)
    buffer[StepStager(bucket, buffer).stage(step) :] = -1  # the rest is not sent
    fields = bucket.fields(buffer)
    found = [
        (first + row, fields.pages[table + (position + row) // PAGE_TOKENS], position + row)
        for first, rows, position, table in fields.tiles.reshape(-1, 4)[: fields.counts[2]]
        for row in range(rows)
    ]
    places = [
        (pages[position // PAGE_TOKENS], position)
        for (count, start), pages in owned
        for position in range(start, start + count)
    ]
    assert found == [(token, *place) for token, place in enumerate(places)]
    slots = [page * PAGE_TOKENS + position % PAGE_TOKENS for page, position in places]
    assert fields.slots[: step.token_count].tolist() == slots


def test_choices_last_and_merge_across_processes(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    one, other = Choices("H100 / 1"), Choices("H100 / 1")
    one.set("a", "first")
    other.set("b", "second")
    assert [Choices("H100 / 1").get(shape) for shape in "abc"] == ["first", "second", None]
    assert Choices("A100 / 1").get("a") is None


@pytest.mark.parametrize(
    "content", [b"", b'{"version": 2, "winn', b"\xff", b"[]", b'{"version":3,"winners":{"a":"b"}}']
)
def test_a_damaged_or_newer_cache_is_ignored(monkeypatch, tmp_path, content):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Choices("gpu").set("a", "b")
    (path,) = tmp_path.glob("crosslane/kernels/*")
    path.write_bytes(content)
    assert Choices("gpu").get("a") is None


def test_an_unwritable_cache_still_remembers(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    choices = Choices("gpu")
    choices.set("a", "b")
    assert choices.get("a") == "b"


@pytest.mark.parametrize("size", [5, 2**20, 2**20 + 1, 9 * 2**20 + 3])
def test_items_are_staged_whole_however_many_threads_share_them(size):
    items = np.random.default_rng(0).integers(1, 256, (1, size), np.uint8)
    bucket = ItemBucket(1, 1, Form(np.uint8, size))
    buffer = np.zeros(bucket.size + bucket.item_words + 1, np.int32)
    used = ItemStager(bucket, buffer).stage(Batch.of_items(items, 1))
    assert np.array_equal(buffer.view(np.uint8)[used - size : used], items[0])
    assert not buffer.view(np.uint8)[used:].any()
