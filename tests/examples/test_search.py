import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "search.py"
MODELS = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FILLER = "The committee met on Tuesday, read the minutes, and put off the vote once more.\n"


def search(*arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.hub
def test_it_finds_the_passage_and_answers_during_the_reindex(hub_model, tmp_path):
    for name in MODELS:
        hub_model(name)
    (tmp_path / "house").mkdir()
    (tmp_path / "house" / "heating.MD").write_text("The boiler is serviced every October.")
    # Past the model's length, so that only chunking finds it.
    recipe = "Boil an egg for six minutes for a soft yolk, or ten for a hard one.\n"
    (tmp_path / "diary.txt").write_text(FILLER * 26 + recipe * 3)
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8")
    for number in range(600):  # short, so that a search is quick beside the re-index
        (tmp_path / f"minutes-{number}.txt").write_text(FILLER)

    done = search(tmp_path, "When is the heating checked?", "How long do you boil an egg?")
    assert done.returncode == 0, done.stderr
    assert "Indexed 602 files" in done.stdout
    heating, egg = re.findall(r"\?\n +[\d.]+ +(\S+):(\d+)", done.stdout)
    assert heating == ("house/heating.MD", "1")
    assert egg[0] == "diary.txt"
    assert int(egg[1]) > 1
    # A second search starts only if the first has ended with the re-index still running.
    assert int(re.search(r"during the re-index: (\d+) searches, median", done.stdout)[1]) >= 2


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda path: None, "has no text to index"),
        (lambda path: path.write_text(" \n"), "has no text to index"),
        (lambda path: path.parent.rmdir(), "is not a folder"),
        (lambda path: path.write_bytes(b"caf\xe9"), "cannot read .*notes.md as UTF-8"),
        (lambda path: path.symlink_to("gone"), "cannot read .*notes.md.*No such file"),
        (lambda path: path.with_name(".#notes.md").write_text("An egg."), "has no text to index"),
        (os.mkfifo, "has no text to index"),
    ],
    ids=["empty", "blank", "missing", "latin-1", "broken link", "hidden", "pipe"],
)
def test_a_folder_that_cannot_be_indexed_gets_one_line(tmp_path, fill, message):
    fill(tmp_path / "notes.md")
    done = search(tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)


def test_a_model_that_cannot_be_loaded_gets_one_line(tmp_path):
    (tmp_path / "notes.md").write_text("An egg.")
    done = search(tmp_path, "--embedder", tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{re.escape(str(tmp_path))}.*\n", done.stderr)
