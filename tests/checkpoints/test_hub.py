"""Loading by name, with the real hub client and a hub of our own on the loopback interface."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

import crosslane
from crosslane.errors import CheckpointError
from tests.tiny_checkpoints import TEXTS, assert_close, edit_json

NAME = "someone/tiny"
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        owner, name, verb, revision, *file = path.removeprefix("/api/models")[1:].split("/")
        commit = hub.main if revision == "main" else revision
        if f"{owner}/{name}" != NAME:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        if verb == "tree" and revision != "main" and not hub.lists_commits:
            return self.reply(404, {})
        if verb == "tree":
            paths = (str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())
            listing = [{"type": "file", "path": p, "size": 1, "oid": commit} for p in paths]
            return self.reply(200, {}, json.dumps(listing).encode())
        if not folder.joinpath(*file).is_file():
            return self.reply(404, {})
        data = folder.joinpath(*file).read_bytes()
        if hub.moves_to:
            hub.main = hub.moves_to if self.command == "GET" else hub.main
        return self.reply(
            200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data
        )

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, editable, tmp_path, monkeypatch):
    """The old commit is mean-pooled, and the new one takes the first token."""
    new = editable()
    edit_json(new / "1_Pooling/config.json", pooling_mode="cls")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.main, server.moves_to = {OLD: tiny(), NEW: new}, OLD, None
        server.requests, server.lists_commits = [], True
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", api.hf_hub_download)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def embed(name, **options):
    return crosslane.load(name, "reference", **options).embed(TEXTS)


def test_pitfall_a_hub_name_gives_what_its_folder_gives(hub):
    hub.main = NEW
    assert_close(embed(NAME), embed(hub.commits[NEW]))


def test_only_the_files_needed_are_fetched(hub):
    hub.main = NEW
    for name in ("pytorch_model.bin", "vocab.txt", "modeling.py"):
        (hub.commits[NEW] / name).write_text("not needed")
    embed(NAME)
    fetched = {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}
    assert {name for name in fetched if not name.endswith(".json")} == {"model.safetensors"}


@pytest.mark.parametrize("revision", [None, OLD])
@pytest.mark.parametrize("head", ["embedder", "plain"])
def test_a_cached_model_makes_no_request(hub, tiny, head, revision):
    hub.commits[OLD] = tiny("bert", head)
    first = embed(NAME, revision=revision)
    hub.requests.clear()
    assert_close(embed(NAME, revision=revision), first)
    assert hub.requests == []


def test_naming_the_branch_fetches_a_newer_commit(hub):
    old, new = embed(NAME), embed(hub.commits[NEW])
    hub.main = NEW
    assert_close(embed(NAME), old)
    assert_close(embed(NAME, revision="main"), new)
    assert_close(embed(NAME), new)
    assert_close(embed(NAME, revision=OLD), old)


def test_every_file_comes_from_one_commit_though_the_branch_moves(hub):
    hub.moves_to = NEW
    assert_close(embed(NAME), embed(hub.commits[OLD]))
    assert hub.main == NEW


def test_a_mirror_that_lists_only_branches(hub):
    hub.main, hub.lists_commits = NEW, False
    assert_close(embed(NAME), embed(hub.commits[NEW]))


def test_a_commit_that_has_left_the_hub_is_not_completed_from_another(hub):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.main = NEW
    del hub.commits[OLD]
    with pytest.raises(CheckpointError, match="has no revision"):
        embed(NAME)
    assert not any(path.endswith("tree/main") for path in hub.requests)


def test_a_cache_that_holds_only_the_transformer_is_completed(hub):
    hub.main = NEW
    for file in ("config.json", "model.safetensors", "tokenizer.json"):
        huggingface_hub.hf_hub_download(NAME, file)
    assert_close(embed(NAME), embed(hub.commits[NEW]))


def test_a_transformer_in_a_subfolder(hub, tiny):
    hub.main, folder = NEW, hub.commits[NEW]
    expected = embed(folder)
    shutil.copytree(tiny(), folder / "0_Transformer")
    (folder / "config.json").unlink()
    modules = json.loads((folder / "modules.json").read_text())
    modules[0]["path"] = "0_Transformer"
    (folder / "modules.json").write_text(json.dumps(modules))
    assert_close(embed(NAME), expected)


def test_an_unknown_model_or_revision(hub):
    with pytest.raises(CheckpointError, match=r"someone/else is not a folder.*spelling"):
        embed("someone/else")
    with pytest.raises(CheckpointError, match="has no revision 'v9'"):
        embed(NAME, revision="v9")


def test_offline(hub, monkeypatch):
    expected = embed(NAME)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_close(embed(NAME, revision="main"), expected)
    with pytest.raises(CheckpointError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        embed(NAME, revision=NEW)
    assert hub.requests == []


def go_offline_without(name, monkeypatch, cache):
    embed(NAME)
    for path in list(cache.rglob(name)):
        path.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    "name",
    [
        "modules.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "tokenizer_config.json",
    ],
)
def test_offline_warns_of_a_cache_that_lacks_settings(hub, monkeypatch, tmp_path, name):
    go_offline_without(name, monkeypatch, tmp_path / "cache")
    with pytest.warns(UserWarning, match=f"lacks {name}") as caught:
        embed(NAME)
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_offline_blames_the_cache_for_a_needed_file(hub, monkeypatch, tmp_path, name):
    go_offline_without(name, monkeypatch, tmp_path / "cache")
    with pytest.raises(CheckpointError, match=f"{name} of {NAME} is not in the cache"):
        embed(NAME)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("record", ["marks", "listing"])
def test_offline_trusts_a_complete_cache(hub, tiny, monkeypatch, tmp_path, record):
    hub.commits[OLD] = tiny("bert", "plain")
    expected = embed(NAME)
    if record == "listing":
        cache = tmp_path / "cache" / "models--someone--tiny"
        shutil.rmtree(cache / ".no_exist")
        (cache / "trees").mkdir(exist_ok=True)
        files = {path.name: {} for path in hub.commits[OLD].iterdir()}
        (cache / "trees" / f"{OLD}.json").write_text(json.dumps({"files": files}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_close(embed(NAME), expected)


def test_a_name_with_no_owner(hub):
    with pytest.raises(CheckpointError, match="as owner/name"):
        embed("tiny")


def test_no_network(hub, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route to host")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(CheckpointError, match=r"config\.json of someone/tiny: no route.*network"):
        embed(NAME)
