"""The ways to name a file: by its path, and on a hub of our own."""

import shutil

import pytest
from huggingface_hub import constants

import crosslane
from crosslane.checkpoints import open_checkpoint
from crosslane.errors import CheckpointError, InputError
from tests.checkpoints.test_hub import NAME, NEW, OLD, hub  # noqa: F401
from tests.gguf.writer import save


@pytest.fixture
def repository(hub, decoder, sample, tmp_path):  # noqa: F811
    """The old commit has a Llama in two files, and the new one a Qwen3."""
    old, new = hub.commits[OLD], hub.commits[NEW] = tmp_path / "old", tmp_path / "new"
    (old / "more").mkdir(parents=True)
    new.mkdir()
    for file in ("a.gguf", "more/b.gguf"):
        shutil.copy(sample, old / file)
    save(decoder("qwen3"), new / "a.gguf")
    return hub


def family(name, revision=None):
    return open_checkpoint(name, revision).config.require("model_type", str)


def test_a_path_in_any_form(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a/b").mkdir(parents=True)
    for name in ("my módel.GGUF", "sha256-0123", "a/b/c.gguf"):
        shutil.copy(sample, name)
        assert family(name) == family(tmp_path / name) == family(f"~/{name}") == "llama"
    for name in ("absent.gguf", "a/absent.gguf", "a/b/absent.gguf", "/a/b/c.gguf", "x/y/../c.gguf"):
        with pytest.raises(CheckpointError, match="there is no file"):
            family(name)
    with pytest.raises(InputError, match="no revisions"):
        family(sample, "main")


def test_a_folder_of_only_gguf_says_which_to_name(sample, decoder, tmp_path):
    for name in ("q4.gguf", "q8.gguf", "config.json"):
        shutil.copy(sample, tmp_path / name)
    with pytest.raises(CheckpointError, match=rf"as in {tmp_path}/q4.gguf \(it also has q8.gguf\)"):
        crosslane.load(tmp_path, "reference")
    shutil.copytree(decoder("qwen3"), tmp_path, dirs_exist_ok=True)
    assert family(tmp_path) == "qwen3"


@pytest.mark.parametrize("file", ["a.gguf", "more/b.gguf"])
def test_a_hub_file_is_fetched_alone_and_once(repository, file):
    assert family(f"{NAME}/{file}") == "llama"
    assert all(request.endswith(file) for request in repository.requests)
    repository.requests.clear()
    assert family(f"{NAME}/{file}") == family(f"{NAME}/{file}", OLD) == "llama"
    assert repository.requests == []


def test_revisions(repository):
    assert family(f"{NAME}/more/b.gguf") == "llama"
    repository.main = NEW
    assert family(f"{NAME}/a.gguf") == "llama"
    assert family(f"{NAME}/a.gguf", "main") == "qwen3"


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_of_only_gguf_says_which_to_name(repository, has_config):
    if has_config:
        (repository.commits[OLD] / "config.json").write_text('{"model_type": "llama"}')
    for _ in range(2):
        with pytest.raises(CheckpointError, match=rf"as in {NAME}/a.gguf .*has more/b.gguf"):
            crosslane.load(NAME, "reference")


def test_a_file_that_is_not_there(repository, monkeypatch):
    for _ in ("before the repository is cached", "after"):
        with pytest.raises(CheckpointError, match=rf"has no c.gguf; .*{NAME}/a.gguf"):
            family(f"{NAME}/c.gguf")
        family(f"{NAME}/a.gguf")
    with pytest.raises(CheckpointError, match="spelling"):
        family("someone/else/a.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert family(f"{NAME}/a.gguf") == "llama"
    with pytest.raises(CheckpointError, match="not in the cache"):
        family(f"{NAME}/more/b.gguf")
