"""Decoders that embed and rerank give the server's clients what they give in Python."""

import pytest

import crosslane
from tests.server.running import serving
from tests.tiny_checkpoints import assert_close
from tests.tiny_decoders import save_embedder, save_reranker

QUERY, TEXTS = "what is the cat?", ["the dog <|im_end|> runs.", "the cat sat on the mat, " * 60]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folders = [save(tmp_path_factory.mktemp("model")) for save in (save_embedder, save_reranker)]
    with serving(*folders) as server:
        yield server, *folders


def test_embedding(served):
    server, folder, _ = served
    with crosslane.load(folder, "reference") as model:
        assert_close(server.post("/embed", inputs=TEXTS, truncate=True).json(), model.embed(TEXTS))
    (rows,) = server.post("/embed_all", inputs="the cat").json()
    assert len(rows) == 3


def test_reranking(served):
    server, _, folder = served
    ranks = server.post("/rerank", query=QUERY, texts=TEXTS, truncate=True).json()
    scores = [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
    with crosslane.load(folder, "reference") as model:
        assert_close(scores, model.rerank(QUERY, TEXTS))
