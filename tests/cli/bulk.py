"""What the tests of long jobs share."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

CPU = ["--device", "cpu", "--precision", "fp32", "--threads", "1"]
SUFFIXES = [".npy", ".jsonl", ".parquet"]
LONG = "the blue cat sat on the green mat " * 20
# For a process: blocks of about 15 texts, and a save after each.
EAGER = """
from crosslane.jobs import blocks
from crosslane.jobs.resuming import journal
blocks._HEAVIEST, journal.SAVE_SECONDS = blocks._LIGHTEST, 0
"""


def texts(count, seed=0):
    words, choose = LONG.split()[:8], random.Random(seed).choices
    return [" ".join(choose(words, k=9)) for _ in range(count)]


def write_corpus(path, count, bad=False, seed=0):
    """JSON Lines. If `bad`, gives the rows that are malformed or too long."""
    lines = [json.dumps({"id": f"d{i}", "text": text}) for i, text in enumerate(texts(count, seed))]
    rows = sorted(random.Random(seed).sample(range(count), count // 10)) if bad else []
    for row in rows:
        lines[row] = '{"id": "cut' if row % 2 else json.dumps({"id": f"d{row}", "text": LONG})
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n")
    return rows


def read_rows(path):
    path = Path(path)
    if path.suffix == ".npy":
        return [{"embedding": row} for row in np.load(path)]
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_same(actual, expected):
    """Two outputs, or lists of rows. Vectors differ in their last bits from batch to batch."""
    both = [each if isinstance(each, list) else read_rows(each) for each in (actual, expected)]
    assert both[1]
    rest = [[{**row, "embedding": None} for row in rows] for rows in both]
    assert rest[0] == rest[1]
    np.testing.assert_allclose(*([row["embedding"] for row in rows] for rows in both), atol=1e-5)


def hidden(folder="."):
    return sorted(path.name for path in Path(folder).glob(".*"))


def state_file(output):
    return Path(output).with_name(f".{Path(output).name}.resume") / "state.json"


def saved_texts(output):
    return json.loads(state_file(output).read_text())["texts"]
