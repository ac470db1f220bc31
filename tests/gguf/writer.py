"""GGUF files for the tests, and what llama.cpp makes of them."""

from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import numpy as np

from benchmarks.generation.converting import read_checkpoint, write
from crosslane.architectures import build_decoder
from crosslane.backends.reference import ReferenceBackend
from crosslane.checkpoints import open_checkpoint
from crosslane.program import PAGE_TOKENS, Step, Stretch

TEXTS = [
    "",
    " ",
    "Hello, world!",
    "  two spaces lead, and three trail   ",
    "line one\r\n\r\n\tline two\n\n\n   indented\n",
    "I'm sure they'LL say it's O'Brien's, won't they?",
    "1 12 123 1234 12345678 3.14159 x2y ²½ ٣٤",
    "café naïve ŁÓDŹ Ελληνικά русский 猫が座った 한국어 🙂👩\u200d👩\u200d👧",
    "def f(x):\n    return {'a': x**2, \"b\": [1, 2]}  # a/b\n",
    "camelCaseWord HTTPServer snake_case $5+6<=11|~^",
    "no\u00a0break\u2003em\u3000wide" + " " * 40 + "end",
]


def save(folder, path, kind="F32", *, pre="qwen2", keys=(), tensors=()):
    """`keys` and `tensors` replace the checkpoint's own. None removes one."""
    own_keys, own_tensors = read_checkpoint(folder, pre, kind)
    kept = {name: each for name, each in (own_tensors | dict(tensors)).items() if each is not None}
    return write(path, own_keys | dict(keys), kept)


def our_logits(model, ids):
    """After each of the ids, in NumPy."""
    pages = len(ids) // PAGE_TOKENS + 1
    program = build_decoder(open_checkpoint(model, None))
    lane = ReferenceBackend("fp32").compile_paged(program, pages, len(ids))
    return lane.run(Step.through([Stretch(ids, 0, range(pages), len(ids))]))


def their_logits(path, ids):
    options = {"n_ctx": len(ids) + 1, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    model = llama_cpp.Llama(str(path), logits_all=True, **options)
    # llama.cpp configures a thread's AMX tiles only once, and crosslane and PyTorch release them.
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(model.eval, ids).result()
    logits = np.array(model.scores[: len(ids)])
    model.close()
    return logits


def their_tokenizer(path):
    """From a text to its ids."""
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return lambda text: model.tokenize(text.encode(), add_bos=True, special=True)


def distance(actual, expected):
    """Between two sets of logits, as a share of their spread."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean())
