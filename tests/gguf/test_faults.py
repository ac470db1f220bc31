"""A file that is cut off, lies, or holds what we do not run gets an error that says so."""

import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.architectures import build_decoder, build_encoder, generates
from crosslane.checkpoints import open_checkpoint
from crosslane.errors import CheckpointError
from crosslane.program import Linear
from tests.gguf.writer import save

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
ROW = np.ones(64, np.float32), "F32"


def read_all(path):
    checkpoint = open_checkpoint(path, None)
    checkpoint.read_dialect().tokenizer.encode("the cat 猫")
    program = build_decoder(checkpoint) if generates(checkpoint) else build_encoder(checkpoint)[0]
    with np.errstate(all="ignore"):
        [op for op in program.ops if isinstance(op, Linear)][-1].weight.floats()


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        read_all(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def header_size(sample):
    return min(tensor.start for tensor in open_checkpoint(sample, None).file.tensors.values())


# Each is written so many bytes past the end of a mark.
@pytest.mark.parametrize(
    ("mark", "skip", "patch", "message"),
    [
        (b"", 0, b"PK\3\4", "is not a GGUF file"),
        (b"", 0, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**62), "tensors, and the limit is"),
        (b"GGUF", 12, struct.pack("<Q", 2**62), "keys, and the limit is"),
        (b"GGUF", 20, struct.pack("<Q", 2**64 - 1), "header runs past"),
        (b"GGUF", 28, b"\xff", "not UTF-8"),
        (b"general.architecture", 0, struct.pack("<I", 99), "99 is not a valid"),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "list of lists"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**40), "items in a list"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**20), "header runs past"),
        (b"ggml.tokens", 24, b"\xff", "item 0 of tokenizer.ggml.tokens is not UTF-8"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**20), "header runs past"),
        (b"attention.key_length", -10, b"head_count", "Duplicate"),
        (b"blk.1.attn_q.weight", -15, b"0", "two tensors called"),
        (b"blk.1.attn_q.weight", 0, struct.pack("<I", 2**32 - 1), "header runs past"),
        (b"blk.1.attn_q.weight", 4, struct.pack("<Q", 0), "has the sizes"),
        (b"blk.1.attn_q.weight", 4, struct.pack("<Q", 63), "Q8_0 cannot hold"),
        (b"blk.1.attn_q.weight", 4, struct.pack("<QQ", 2**32, 2**32), "overlap"),
        (b"blk.1.attn_q.weight", 4, struct.pack("<QQ", 128, 64), "keys imply [128, 64]"),
        (b"blk.1.attn_q.weight", 20, struct.pack("<I", 200), "type 200"),
        (b"blk.1.attn_q.weight", 20, struct.pack("<I", 24), "type I8 is not supported"),
        (b"blk.1.attn_q.weight", 24, struct.pack("<Q", 0), "overlap"),
        (b"blk.1.attn_q.weight", 24, struct.pack("<Q", 1), "multiple of 32"),
        (b"blk.1.attn_q.weight", 24, struct.pack("<Q", 2**64 - 32), "its tensors need"),
    ],
)
def test_a_header_that_lies(sample, path, mark, skip, patch, message):
    data = bytearray(sample.read_bytes())
    at = data.index(mark) + len(mark) + skip
    data[at : at + len(patch)] = patch
    path.write_bytes(data)
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "gemma3", "architecture 'gemma3' is not supported"),
        ("general.type", "adapter", "type 'adapter' is not supported"),
        ("general.alignment", 48, "power of two"),
        ("split.count", 3, "llama-gguf-split --merge"),
        ("llama.block_count", None, "llama.block_count is missing"),
        ("llama.block_count", "2", "wrong type"),
        ("llama.block_count", 1, "'blk.1.attn_k.weight' in a model of 1 layers"),
        ("llama.block_count", 2**32 - 1, "blk.4294967294.attn_q.weight is missing"),
        ("llama.context_length", 2**31, "a context of 2,147,483,648"),
        ("llama.embedding_length", 2**31, "keys imply"),
        ("llama.feed_forward_length", [96, 96], "a list of 2, which is of the wrong type"),
        ("llama.attention.head_count", 0, "head_count is 0"),
        ("llama.attention.head_count_kv", 4, "keys imply"),
        ("llama.attention.causal", False, "causal False is not supported"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("llama.expert_count", 8, "expert_count 8 is not supported"),
        ("llama.pooling_type", 4, "reranker is not supported"),
        ("llama.rope.dimension_count", 16, "dimension_count 16 is not supported"),
        ("llama.rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("tokenizer.ggml.model", "t5", "tokenizer 't5' is not supported"),
        ("tokenizer.ggml.pre", "falcon", "pre-tokenizer 'falcon' is not supported"),
        ("tokenizer.ggml.tokens", ["a"] * 9999, "9999 tokens, and weights for"),
        ("tokenizer.ggml.tokens", ["a" * 9999], "a token of more than"),
        ("tokenizer.ggml.token_type", [1], "token_type is not a list of"),
        ("tokenizer.ggml.merges", ["q q"], "the merge 'q q'"),
        ("tokenizer.ggml.bos_token_id", 9999, "bos_token_id is 9999"),
        ("tokenizer.ggml.bos_token_id", None, "needs a bos token"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_key_that_lies_or_is_not_supported(decoder, path, key, value, message):
    assert message in refusal(save(decoder(), path, keys={key: value}))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.1.ffn_gate.weight", None, "blk.1.ffn_gate.weight is missing"),
        ("blk.0.attn_q_norm.weight", ROW, "'blk.0.attn_q_norm.weight' in a model"),
        ("blk.1.attn_output.bias", ROW, "blk.0.attn_q.bias is missing"),
        ("rope_freqs.weight", (np.zeros(16, np.float32), "F32"), "positive numbers"),
    ],
)
def test_a_tensor_too_few_or_too_many(decoder, path, name, tensor, message):
    assert message in refusal(save(decoder(), path, tensors={name: tensor}))


def test_a_file_cut_anywhere(sample, path):
    data = sample.read_bytes()

    @SEEDED
    @given(st.integers(0, header_size(sample)) | st.integers(0, len(data) - 32))
    def check(size):
        path.write_bytes(data[:size])
        assert "cut off" in refusal(path)

    check()


def test_a_changed_header_is_read_or_refused_in_little_memory(sample, path):
    data, size = sample.read_bytes(), header_size(sample)
    # Most of a header is its vocabulary, so the keys and the tensors get draws of their own.
    ends = data.index(b"ggml.tokens") + 32, data.index(b"ggml.bos_token_id")
    places = st.integers(0, ends[0]) | st.integers(*ends) | st.integers(ends[1], size)
    numbers = st.sampled_from([0, 1, 9, 255, 2**16, 2**24, 2**31, 2**32 - 1, 2**63, 2**64 - 1])
    patches = st.binary(min_size=1, max_size=2) | numbers.map(lambda n: n.to_bytes(8, "little"))

    @SEEDED
    @given(st.lists(st.tuples(places, patches), min_size=1, max_size=2))
    def check(changes):
        changed = bytearray(data)
        for at, patch in changes:
            changed[at : at + len(patch)] = patch
        path.write_bytes(changed)
        tracemalloc.start()
        try:
            read_all(path)
        except CheckpointError as error:
            assert len(str(error)) < 1000  # noqa: PT017 (a change may be harmless)
        finally:
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert peak < 2**23

    read_all(sample)
    check()
