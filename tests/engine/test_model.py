"""The Model's own behaviour: options, bad input, long input, threads and memory."""

import gc
import subprocess
import sys
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import crosslane
from crosslane.backends.reference import ReferenceBackend
from crosslane.engine.chunking import MAX_CHARACTERS
from crosslane.errors import InputError, NumericalError, TextError
from tests.tiny_checkpoints import (
    MAX_LENGTH,
    TEXTS,
    WIDTH,
    WORDS,
    assert_close,
    cosines,
    edit_json,
    make_tokenizer,
)

LONG = " ".join(WORDS * 10)


@pytest.fixture
def model(tiny):
    return crosslane.load(tiny(), "reference")


@pytest.fixture
def reranker(tiny):
    return crosslane.load(tiny("bert", "reranker"), "reference")


def edit_tensor(folder, name, index, value):
    tensors = {
        name: array.copy() for name, array in load_file(folder / "model.safetensors").items()
    }
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors")


def test_the_public_names():
    names = ["Chunks", "CrosslaneError", "DeadlineError", "Generation", "Model", "OverloadError"]
    names += ["Ranking", "Status", "Usage", "__version__", "configure", "load", "offline", "trace"]
    assert crosslane.__all__ == names
    assert all(hasattr(crosslane, name) for name in names)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert crosslane.__version__ == project["project"]["version"]


def test_start_up_imports_nothing_slow(tiny):
    script = (
        "import sys; sys.path[:] = sys.argv[2:]; import crosslane\n"
        "assert 'numpy' not in sys.modules\n"
        "crosslane.load(sys.argv[1], 'reference').embed(['a']); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, tiny(), *sys.path], text=True)
    slow = {"torch", "transformers", "ml_dtypes", "huggingface_hub.file_download", "pyarrow"}
    assert not slow & set(modules.split())


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1]], ids=len)
def test_dimensions_cut_before_normalizing(model, texts):
    raw = model.embed(texts, normalize=False)
    assert abs(np.linalg.norm(raw[0]) - 1) > 0.5
    cut = model.embed(texts, dimensions=np.int64(10))
    assert (cut.dtype, cut.flags.c_contiguous) == (np.float32, True)
    assert_close(cut, raw[:, :10] / np.linalg.norm(raw[:, :10], axis=1, keepdims=True))
    assert_close(model.embed(texts, dimensions=10, normalize=False), raw[:, :10])


@pytest.mark.parametrize("kind", [tuple, iter, np.array])
def test_any_ordered_collection_of_strings(model, kind):
    assert_close(model.embed(kind(TEXTS)), model.embed(TEXTS))


def test_pitfall_empty_input(model, reranker):
    assert model.embed([]).shape == model.embed_chunks([]).vectors.shape == (0, WIDTH)
    assert model.embed([], dimensions=3).shape == (0, 3)
    assert_close(model.embed(["a", ""])[1], model.embed([""])[0])
    assert reranker.rerank("", []).shape == (0,)
    assert reranker.rerank("", [""]).shape == (1,)
    assert reranker.classify([]) == []


@pytest.mark.parametrize(
    "texts", ["", "cat", b"cat", {}, {"a": "b"}, {"a"}, None, 3, np.array("a")]
)
def test_pitfall_what_is_not_a_list_is_refused(model, reranker, texts):
    for call in (model.embed, model.embed_chunks, reranker.classify):
        with pytest.raises(InputError, match="texts must be a list of strings"):
            call(texts)
    with pytest.raises(InputError, match="documents must be a list of strings"):
        reranker.rerank("cat", texts)


@pytest.mark.parametrize(
    "text",
    [None, 1.5, b"cat", ("a", "b"), [999999], "a\ud800", "\udc80" + LONG],
    ids=lambda t: ascii(t)[:12],
)
def test_a_faulty_text_is_named_by_its_index(model, reranker, text):
    calls = model.embed, model.embed_chunks, reranker.classify, lambda t: reranker.rerank("a", t)
    for call in calls:
        with pytest.raises(TextError) as caught:
            call(["a", LONG, text])
        assert caught.value.index == 2


@pytest.mark.parametrize(
    "query", [None, ["cat"], "\ud800", "a " * 200_000], ids=lambda q: ascii(q)[:9]
)
def test_a_faulty_query(reranker, query):
    with pytest.raises(InputError, match="query"):
        reranker.rerank(query, ["a"])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("dimensions", value) for value in (0, WIDTH + 1, 2.0, True, "8")),
        ("prompt", "query: "),
        ("prompt", ["query"]),
        ("normalize", "no"),
        ("long_text", "chunk"),
        ("usage", {}),
    ],
)
def test_a_faulty_option(model, option, value):
    with pytest.raises(InputError, match=option):
        model.embed(["a"], **{option: value})


def test_a_task_that_the_model_has_no_head_for(tiny, model, reranker):
    classifier = crosslane.load(tiny("bert", "classifier"), "reference")
    for call, message in [
        (lambda: model.rerank("a", []), "cannot rerank.*use it to embed"),
        (lambda: model.classify([]), "cannot classify.*use it to embed"),
        (lambda: reranker.embed([]), "cannot embed.*use it to rerank"),
        (lambda: reranker.embed_chunks([]), "cannot embed.*use it to rerank"),
        (lambda: classifier.rerank("a", []), "cannot rerank.*3 labels; use it to classify"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_usage_and_refusal_at_the_limit(model):
    fits, over = "cat " * (MAX_LENGTH - 2), "cat " * (MAX_LENGTH - 1)
    usage = crosslane.Usage()
    model.embed([fits], long_text="refuse", usage=usage)
    model.embed(["a", over, fits], usage=usage)
    assert usage == crosslane.Usage(tokens=3 * MAX_LENGTH + 3, truncated=1)
    with pytest.raises(TextError, match=f"text 1 has more than the model's {MAX_LENGTH} tokens"):
        model.embed([fits, over], long_text="refuse", usage=usage)
    assert usage == crosslane.Usage(tokens=3 * MAX_LENGTH + 3, truncated=1)


def test_a_pair_counts_as_one_text(reranker):
    usage = crosslane.Usage()
    reranker.rerank("cat", ["dog", LONG], usage=usage)
    assert usage == crosslane.Usage(tokens=5 + MAX_LENGTH, truncated=1)
    with pytest.raises(TextError, match="text 1 has more than"):
        reranker.rerank("cat", ["dog", LONG], long_text="refuse")


def test_a_chunk_is_the_embedding_of_its_span(editable):
    folder = editable()
    edit_json(folder / "config_sentence_transformers.json", prompts={"document": "passage: "})
    edit_json(folder / "1_Pooling/config.json", include_prompt=False)
    model = crosslane.load(folder, "reference")
    texts, options = ["", "猫 " + LONG, " cat "], {"prompt": "document", "dimensions": 20}
    ours, theirs = crosslane.Usage(), crosslane.Usage()
    chunks = model.embed_chunks(texts, overlap=5, usage=ours, **options)

    assert chunks.index.tolist() == [0, *[1] * 6, 2]
    assert chunks.index.dtype == chunks.start.dtype == chunks.end.dtype == np.int64
    spans = zip(chunks.index, chunks.start, chunks.end, strict=True)
    pieces = [texts[index][start:end] for index, start, end in spans]
    assert_close(chunks.vectors, model.embed(pieces, long_text="refuse", usage=theirs, **options))
    assert ours == theirs
    for first, second in pairwise(pieces[1:-1]):
        assert first.split()[-5:] == second.split()[:5]


def test_the_limits_of_chunking(model):
    for overlap in (-1, MAX_LENGTH - 2, 0.5):
        with pytest.raises(InputError, match="overlap must be"):
            model.embed_chunks(["a"], overlap=overlap)
    with pytest.raises(TextError, match="text 1 has more than 2,000,000 characters"):
        model.embed_chunks(["a", "." * (MAX_CHARACTERS + 1)])


def test_pitfall_a_vector_does_not_depend_on_its_company(tiny, target):
    with target.load(tiny()) as model:
        batches = (["hi"], ["hi", "hi"], [LONG, "hi"], [LONG] * 700 + ["hi"])
        alone, *others = (model.embed(texts)[-1] for texts in batches)
    assert cosines([alone] * 3, others).min() >= target.least_cosine


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_pitfall_a_non_finite_weight_is_an_error(editable, target, value):
    folder = editable()
    dog = make_tokenizer("bert").convert_tokens_to_ids("dog")
    edit_tensor(folder, "embeddings.word_embeddings.weight", (dog, 0), value)
    with target.load(folder) as model:
        for call in (model.embed, model.embed_chunks):
            with pytest.raises(NumericalError, match="text 1 gets NaN or infinity"):
                call(["cat", "dog"])
        assert np.isfinite(model.embed(["cat"])).all()


def test_pitfall_a_huge_weight_gives_a_finite_result_or_an_error(editable, target):
    folder = editable()
    edit_tensor(folder, "encoder.layer.1.output.LayerNorm.weight", 0, 1e30)
    try:
        with target.load(folder) as model:
            vectors = model.embed(TEXTS)
    except NumericalError:
        assert target.precision == "fp16"
    else:
        assert_close(np.linalg.norm(vectors, axis=1), 1)


def test_pitfall_high_scores_do_not_tie(editable, target):
    folder = editable("bert", "reranker")
    edit_tensor(folder, "classifier.bias", 0, 9)
    with target.load(folder) as model:
        scores = model.rerank("cat", TEXTS)
    assert scores.min() > 0.999
    assert scores.max() < 1
    assert len(set(scores)) >= len(TEXTS) - 1


def test_pitfall_ids_from_another_vocabulary(editable):
    folder = editable("bert", "plain", vocab_size=40)
    model = crosslane.load(folder, "reference")
    with pytest.raises(InputError, match="another model's tokenizer"):
        model.embed(["?"])
    assert model.embed(["cat"]).shape == (1, WIDTH)


def test_threads_share_a_model_and_a_usage(tiny, target):
    usage, once = crosslane.Usage(), crosslane.Usage()
    with target.load(tiny()) as model, ThreadPoolExecutor(4) as pool:
        expected = model.embed(TEXTS, usage=once)
        results = list(pool.map(lambda text: model.embed([text], usage=usage)[0], TEXTS * 8))
    assert cosines(results, np.tile(expected, (8, 1))).min() >= target.least_cosine
    assert usage == crosslane.Usage(8 * once.tokens, 8 * once.truncated)


def test_a_closed_model(model):
    with model:
        model.embed(["a"])
    model.close()
    for texts in (["a"], []):
        with pytest.raises(crosslane.CrosslaneError, match="closed"):
            model.embed(texts)
    assert model.dimensions == WIDTH


def test_only_the_lane_holds_the_weights(tiny, monkeypatch):
    weights = []
    compile_program = ReferenceBackend.compile

    def watch(backend, program):
        weights.append(weakref.ref(program.ops[0].words))
        lane = compile_program(backend, program)
        lane.close()
        return lane

    monkeypatch.setattr(ReferenceBackend, "compile", watch)
    monkeypatch.setattr(ReferenceBackend, "compile_offline", lambda _, program, whole: whole)
    folder = tiny()
    gc.disable()  # they must go at once, not when the collector next runs
    try:
        model = crosslane.load(folder, "reference")
        assert (model.dimensions, weights[0]()) == (WIDTH, None)
    finally:
        gc.enable()


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_prefix_is_a_prompt_given_as_text(editable, include_prompt):
    folder = editable()
    edit_json(folder / "1_Pooling/config.json", include_prompt=include_prompt)
    settings = folder / "config_sentence_transformers.json"
    edit_json(settings, prompts={"query": "query: ", "other": "cat "}, default_prompt_name="other")
    model = crosslane.load(folder, "reference")
    assert model.prompts == {"query": "query: ", "other": "cat ", "document": ""}
    assert_close(model.embed(TEXTS, prefix="query: "), model.embed(TEXTS, prompt="query"))
    assert_close(model.embed(TEXTS, prefix=""), model.embed(TEXTS, prompt="document"))
    given = model.embed_chunks([LONG], overlap=4, prefix="query: ")
    named = model.embed_chunks([LONG], overlap=4, prompt="query")
    assert_close(given.vectors, named.vectors)
    assert (given.start[0], given.end[-1]) == (0, len(LONG))


@pytest.mark.parametrize(
    "options",
    [{"prefix": "a", "prompt": "query"}, {"prefix": 1}, {"prefix": "\ud800"}, {"prefix": LONG}],
    ids=["both", "number", "surrogate", "long"],
)
def test_a_faulty_prefix(model, options):
    for call in (model.embed, model.embed_chunks):
        with pytest.raises(InputError, match="prefix"):
            call(["a"], **options)


def test_regression_is_refused_only_with_several_outputs(tiny, reranker):
    several = crosslane.load(tiny("bert", "classifier", problem_type="regression"), "reference")
    with pytest.raises(InputError, match="regression model with 3 outputs"):
        several.classify(["a"])
    one = crosslane.load(tiny("bert", "reranker", problem_type="regression"), "reference")
    assert_close(one.rerank("cat", TEXTS), reranker.rerank("cat", TEXTS))


def test_token_classification_is_named(editable):
    folder = editable("bert", "plain")
    edit_json(folder / "config.json", architectures=["BertForTokenClassification"])
    with pytest.raises(InputError, match="token classification, which is not supported"):
        crosslane.load(folder, "reference").classify(["a"])
