"""Reranking behind a prefilter, fusing the two scores, and keeping the best."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crosslane
from crosslane.engine.scores import best
from crosslane.errors import InputError, TextError
from tests.engine.watching import BOTH, QUERIES, assert_close

QUERY, DOCUMENTS, KEEP = "the river bank", QUERIES[::13], 8


@pytest.fixture
def reranker(deploy):
    return deploy("reranker")


@pytest.fixture
def embedder(deploy):
    return deploy()


@pytest.fixture
def similarities(embedder):
    return embedder.embed(DOCUMENTS) @ embedder.embed([QUERY])[0]


@pytest.mark.parametrize("raw", [False, True])
def test_the_kept_are_reranked_and_the_rest_follow_in_order(reranker, embedder, similarities, raw):
    kept, rest = np.split(np.argsort(-similarities), [KEEP])
    scores = reranker.rerank(QUERY, DOCUMENTS, raw, prefilter=embedder, keep=KEEP)
    assert scores.dtype == np.float32
    assert_close(scores[kept], reranker.rerank(QUERY, DOCUMENTS, raw)[kept])
    assert scores[rest].max() < min(0, scores[kept].min())
    assert (np.diff(scores[rest]) <= 1e-6).all()
    assert scores[rest[0]] > scores[rest[-1]]


@pytest.mark.parametrize("keep", [KEEP, 1000])
@pytest.mark.parametrize("fusion", [0.25, 1])
def test_fusion_mixes_the_two_scores(reranker, embedder, similarities, fusion, keep):
    kept = np.argsort(-similarities)[:keep]
    wanted = (1 - fusion) * reranker.rerank(QUERY, DOCUMENTS) + fusion * (1 + similarities) / 2
    scores = reranker.rerank(QUERY, DOCUMENTS, prefilter=embedder, keep=keep, fusion=fusion)
    assert_close(scores[kept], wanted[kept])
    assert (scores >= 0).sum() == len(kept)


@pytest.mark.parametrize("plan", ["gpu", "gpu+cpu", "auto"])
def test_the_prefilter_runs_on_the_cpu_and_only_the_kept_go_up(deploy, lanes, plan):
    reranker, embedder = deploy("reranker", BOTH, plan="gpu"), deploy(device=BOTH, plan=plan)
    usage = crosslane.Usage()
    lanes.ran.clear()
    reranker.rerank(QUERY, DOCUMENTS, prefilter=embedder, keep=KEEP, usage=usage)
    assert (sum(lanes.sequences("cpu")), lanes.sequences("gpu")) == (1 + len(DOCUMENTS), [KEEP])
    assert usage.tokens == lanes.ran["gpu"][0].token_count


def test_a_prefilter_with_no_cpu_runs_where_it_can(deploy, reranker, embedder):
    got, wanted = (
        reranker.rerank(QUERY, DOCUMENTS, prefilter=prefilter, keep=KEEP)
        for prefilter in (deploy(device="reference"), embedder)
    )
    assert_close(got, wanted)


def test_a_prefilter_that_would_keep_everything_is_not_run(reranker, embedder):
    scores = reranker.rerank(QUERY, DOCUMENTS, prefilter=embedder, keep=len(DOCUMENTS))
    assert_close(scores, reranker.rerank(QUERY, DOCUMENTS))
    assert not any(embedder.status().batches.values())


def test_an_error_names_the_document_by_its_place_in_the_input(reranker, embedder):
    long = "blue house " * 40  # as the query too, so that it is certain to be kept
    with pytest.raises(TextError, match="more than") as caught:
        reranker.rerank(long, [*DOCUMENTS, long], prefilter=embedder, keep=1, long_text="refuse")
    assert caught.value.index == len(DOCUMENTS)
    with pytest.raises(TextError) as caught:
        reranker.rerank(QUERY, [*DOCUMENTS, "\ud800"], prefilter=embedder, keep=1)
    assert caught.value.index == len(DOCUMENTS)


def test_a_timeout_covers_the_prefilter(reranker, embedder, lanes):
    with lanes.held(), pytest.raises(crosslane.DeadlineError):
        reranker.rank(QUERY, DOCUMENTS, prefilter=embedder, keep=KEEP, timeout=0.05)


@pytest.mark.parametrize("top_k", [1, KEEP + 3, 1000])
def test_rank_is_the_top_of_rerank(reranker, embedder, top_k):
    for options in ({}, {"raw": True}, {"prefilter": embedder, "keep": KEEP, "fusion": 0.5}):
        scores = reranker.rerank(QUERY, DOCUMENTS, **options)
        ranking = reranker.rank(QUERY, DOCUMENTS, top_k, **options)
        assert ranking.index.tolist() == np.argsort(-scores, kind="stable")[:top_k].tolist()
        assert_close(ranking.scores, scores[ranking.index])


def test_pitfall_no_documents(reranker, embedder):
    ranking = reranker.rank(QUERY, [], prefilter=embedder, fusion=0.5)
    assert ranking.index.shape == ranking.scores.shape == (0,)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(-3, 3), max_size=30), st.integers(1, 35))
def test_the_best_come_first_and_the_earlier_wins_a_tie(scores, count):
    wanted = sorted(range(len(scores)), key=lambda index: -scores[index])[:count]
    assert best(np.array(scores, np.float32), count).tolist() == wanted


def test_faulty_options(deploy, reranker, embedder):
    closed = deploy()
    closed.close()
    for message, options in [
        ("top_k", {"top_k": 0}),
        ("keep", {"prefilter": embedder, "keep": 0}),
        ("fusion must be", {"prefilter": embedder, "fusion": 1.5}),
        ("fusion must be", {"prefilter": embedder, "fusion": float("nan")}),
        ("give one", {"fusion": 0.5}),
        ("no raw", {"prefilter": embedder, "fusion": 0.5, "raw": True}),
        ("must be a Model", {"prefilter": "a name"}),
        ("cannot prefilter", {"prefilter": reranker}),
    ]:
        with pytest.raises(InputError, match=message):
            reranker.rank(QUERY, DOCUMENTS, **options)
    with pytest.raises(crosslane.CrosslaneError, match="is closed"):
        reranker.rank(QUERY, DOCUMENTS, prefilter=closed)
