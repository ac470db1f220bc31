"""An offline call's tokenizing, in a helper process."""

import os
import signal
import sys
from functools import partial

import numpy as np
import pytest

from crosslane.engine import offloading
from crosslane.engine.dispatch import ENGINE
from crosslane.engine.tokenizing import Reader
from crosslane.errors import DeadlineError, TextError
from crosslane.helpers import Helpers
from tests.engine.watching import QUICK, assert_close
from tests.helpers.errands import whoami

PLAIN = [f"the cat {index} sat on the mat " * (1 + index % 9) for index in range(200)]
ACCENTED = [text.replace("e", "é") + "— 猫 [SEP]" for text in PLAIN]
DOUBTFUL = ["[SEP] " * 5 + text for text in PLAIN]  # the native tokenizer hands them over whole


@pytest.fixture(autouse=True)
def errands(monkeypatch):
    """Those that the helpers are given."""
    errands, run = [], Helpers.submit
    monkeypatch.setattr(Helpers, "submit", lambda *args: errands.append(args) or run(*args))
    monkeypatch.setattr(offloading, "_helpers", pool := Helpers(1, yielding=False))
    monkeypatch.setattr(offloading, "_retry_at", 0.0)
    yield errands
    pool.close()


def forbid_tokenizing_here(monkeypatch):
    """Of more than a query or a prompt."""
    ids, encodings = Reader.ids, Reader.encodings
    monkeypatch.setattr(Reader, "ids", lambda self, texts: ids(self, [*texts] * (len(texts) == 1)))
    monkeypatch.setattr(Reader, "encodings", lambda *args: pytest.fail(f"{encodings(*args)}"))


@pytest.mark.parametrize(
    ("family", "head", "call"),
    [
        ("bert", "embedder", lambda m, **o: m.embed(DOUBTFUL, prefix="query ", **o)),
        ("roberta", "embedder", lambda m, **o: m.embed(PLAIN, **o)),
        ("xlm-roberta", "embedder", lambda m, **o: m.embed(DOUBTFUL, **o)),
        ("bert", "reranker", lambda m, **o: m.rerank("what is", DOUBTFUL, **o)),
        ("bert", "embedder", lambda m, **o: m.embed_chunks(PLAIN, overlap=4, **o).vectors),
    ],
)
def test_a_helper_gives_what_this_process_would(deploy, tiny, monkeypatch, family, head, call):
    model = deploy(tiny(family, head, **QUICK))
    expected = call(model)
    forbid_tokenizing_here(monkeypatch)
    assert_close(call(model, priority="offline"), expected)


def test_online_small_and_native_calls_need_no_helper(deploy, errands):
    model = deploy()
    model.embed(DOUBTFUL)
    model.embed(DOUBTFUL[:5], priority="offline")
    model.embed(PLAIN, priority="offline")
    assert not errands


@pytest.mark.parametrize("head", ["embedder", "reranker"])
def test_other_scripts_pairs_and_a_few_added_tokens_need_no_helper(deploy, tiny, errands, head):
    model = deploy(tiny("bert", head, **QUICK))
    call = model.embed if head == "embedder" else partial(model.rerank, "où?")
    expected = call(ACCENTED)
    assert_close(call(ACCENTED, priority="offline"), expected)
    assert not errands


def test_a_process_with_no_queries_needs_no_helper(deploy, errands, monkeypatch):
    monkeypatch.setattr(ENGINE, "_stations", {})
    model = deploy()
    model.embed(DOUBTFUL, priority="offline")
    assert not errands
    model.embed(["cat"])
    model.embed(DOUBTFUL, priority="offline")
    assert errands


def test_a_helper_names_a_bad_text(deploy, errands):
    model = deploy()
    model.embed(["cat"])
    with pytest.raises(TextError, match=r"text 200 holds U\+D800"):
        model.embed([*DOUBTFUL, "\ud800"], priority="offline")
    assert errands


def test_a_helper_takes_subclasses_of_str(deploy, errands):
    class Text(str):
        pass

    model = deploy()
    expected = model.embed(DOUBTFUL, prefix="query ")
    assert_close(
        model.embed(map(Text, DOUBTFUL), prefix=Text("query "), priority="offline"), expected
    )
    assert errands


def test_a_stalled_helper_does_not_outlast_a_timeout(deploy):
    model = deploy()
    expected = model.embed(DOUBTFUL)
    pid = offloading._helpers.submit(model._shared, whoami).result()
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(DeadlineError):
            model.embed(DOUBTFUL[::-1], priority="offline", timeout=0.1)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert_close(model.embed(DOUBTFUL, priority="offline"), expected)


def test_without_a_helper_the_work_is_done_here_with_one_warning(deploy, monkeypatch, caplog):
    model = deploy()
    expected = model.embed(DOUBTFUL)
    monkeypatch.setattr(sys, "executable", "/no/python")
    results = [model.embed(DOUBTFUL, priority="offline") for _ in range(2)]
    assert_close(np.stack(results), np.stack([expected] * 2))
    assert caplog.text.count("helper process failed") == 1
