"""Matrices that are read, padded and quantized a few rows at a time."""

import os
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from crosslane.architectures import build_encoder
from crosslane.architectures.matrices import Padding
from crosslane.backends.reference import ReferenceBackend
from crosslane.checkpoints import Weights, open_checkpoint
from crosslane.errors import CheckpointError
from crosslane.program import Batch, Format, Linear, Rows, Stored
from tests.architectures.test_decoder import logits_of, program_of
from tests.tiny_checkpoints import cosines
from tests.tiny_decoders import save_decoder, save_embedder, tensors_of

DOWN = "model.layers.1.mlp.down_proj.weight"


def matrices(program):
    return [op.weight for op in program.ops if isinstance(op, Linear)]


def formats(matrix):
    return {slab.format for slab in matrix.slabs}


def poke(folder, name, value):
    tensors = tensors_of(folder)
    tensors[name][5, 40] = value
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(("format_", "least"), [(Format.Q8_0, 0.999), (Format.Q4_0, 0.85)])
def test_layers_take_the_format_and_the_tied_table_keeps_8_bits(tmp_path, format_, least):
    plain = program_of(save_decoder(tmp_path, tie_word_embeddings=True, vocab_size=5000))
    program = program_of(tmp_path, format_)
    *layers, output = matrices(program)
    assert set().union(*map(formats, layers)) == {format_}
    assert output.slabs == program.ops[0].words.slabs
    for ours, theirs in zip(matrices(program), matrices(plain), strict=True):
        slab, kind = ours.slabs[0], gguf.GGMLQuantizationType[ours.slabs[0].format.name]
        expected = gguf.quantize(theirs.slabs[0].read(3, slab.rows), kind)
        np.testing.assert_array_equal(slab.read(3, slab.rows), expected)
    assert formats(output) == {Format.Q8_0}
    assert cosines(logits_of(program), logits_of(plain)).mean() >= least


def test_rows_that_are_not_whole_blocks_stay_as_they_are(tmp_path):
    program = program_of(save_decoder(tmp_path, intermediate_size=50), Format.Q8_0)
    found = {(matrix.shape[1], matrix.is_quantized) for matrix in matrices(program)}
    assert found == {(64, True), (128, True), (50, False)}


@pytest.mark.parametrize("format_", [Format.Q8_0, Format.Q4_0])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e9])
def test_a_weight_that_cannot_be_coded_is_refused(tmp_path, format_, value):
    poke(save_decoder(tmp_path), DOWN, value)
    with pytest.raises(CheckpointError, match="NaN, infinite or too large"):
        logits_of(program_of(tmp_path, format_))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_an_encoder_is_quantized_up_to_its_head(tiny, family):
    checkpoint = open_checkpoint(tiny(family, "classifier"), None)
    plain, program = (build_encoder(checkpoint, each)[0] for each in (None, Format.Q8_0))
    assert not plain.is_quantized
    for op in program.ops:
        if isinstance(op, Linear):
            assert isinstance(op.weight, Stored) == (op.out.rows is Rows.TOKENS)
    batch = Batch.of([range(5, 40), [7, 8]])
    actual, expected = (ReferenceBackend().compile(each).run(batch) for each in (program, plain))
    assert 0 < np.abs(actual - expected).max() < 0.1


def test_the_digest_sees_one_weight_and_the_format(tmp_path):
    def digest(quantize=None):
        return build_encoder(open_checkpoint(tmp_path, None), quantize)[1].weights_digest

    save_embedder(tmp_path)
    found = [digest(), digest(), digest(Format.Q8_0), digest(Format.Q4_0)]
    poke(tmp_path, DOWN.removeprefix("model."), 0.123)
    assert len({*found, digest()}) == 4


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_matrix_is_summed_in_pieces_as_it_would_be_whole(tmp_path, dtype):
    name, shape = "model.embed_tokens.weight", (70_001, 64)
    save_decoder(tmp_path, vocab_size=shape[0], tie_word_embeddings=True, dtype=dtype)
    lazy, eager = (Weights(open_checkpoint(tmp_path, None).folder) for _ in range(2))
    tracemalloc.start()
    (slab,) = lazy.matrix(name, *shape).slabs
    sums, (_, peak) = lazy.checksums(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    whole = eager.read(name, *shape)
    assert peak < whole.nbytes
    assert sums == eager.checksums()
    np.testing.assert_array_equal(slab.read(69_990, 70_001), whole[69_990:])


def test_a_file_that_shrinks_after_it_is_opened_is_an_error(tmp_path):
    program = program_of(save_decoder(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(CheckpointError, match="cut off"):
        logits_of(program)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 40), st.sampled_from([1, 2]), st.sampled_from(["F32", "Q4_0"]), st.data())
def test_any_span_of_padded_rows_is_that_of_the_padded_whole(half, parts, name, data):
    padding, rows = Padding(2 * half, parts), np.random.default_rng(0).normal(size=(6 * half, 32))
    coded = gguf.quantize(rows.astype(np.float32), gguf.GGMLQuantizationType[name])
    matrix = Stored.of(coded, Format[name])
    (slab,) = padding.rows(matrix).slabs
    start = data.draw(st.integers(0, slab.rows - 1))
    stop = data.draw(st.integers(start + 1, slab.rows))
    assert (slab.format, slab.rows) == (Format[name], 3 * padding.head_width)
    expected = padding.last_axis(matrix.floats().T).T
    np.testing.assert_array_equal(slab.floats(start, stop), expected[start:stop])
