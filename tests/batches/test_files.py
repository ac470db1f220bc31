import random
import socket

import openai
import pytest

from tests.batches.clients import numbered
from tests.engine.watching import until


def stored(client):
    return {path.name for path in (client.folder / "files").iterdir()}


def test_a_file_comes_back_whole_until_it_is_deleted(client):
    content = random.Random(0).randbytes(3_000_000) + b"\r\n--"
    file = client.upload(content, "naïve.jsonl")
    assert (file.bytes, file.filename, file.purpose) == (len(content), "naïve.jsonl", "batch")
    assert file.expires_at - file.created_at == 30 * 86400
    assert client.files.retrieve(file.id) == file
    assert client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    assert file.id not in stored(client)
    for ask in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError, match=file.id):
            ask(file.id)


@pytest.mark.parametrize("name", ["../../escaped", "/tmp/escaped", "..", "store.sqlite", "a'; --"])
def test_a_name_is_never_a_path(client, name):
    before = {*client.folder.parent.rglob("*")}
    file = client.upload(b"content", name)
    assert file.filename == name
    assert {*client.folder.parent.rglob("*")} - before == {client.folder / "files" / file.id}


@pytest.mark.parametrize("id_", ["store.sqlite", "%2e%2e%2fstore.sqlite", "%00", "'", "%ff"])
def test_nor_is_an_id(client, id_):
    assert client.server.http.get(f"/v1/files/{id_}/content").status_code == 404


def test_lists_go_page_by_page_even_while_their_files_are_deleted(client):
    made = [client.upload(b"x").id for _ in range(5)]
    assert [file.id for file in client.files.list(limit=2)][:5] == made[::-1]
    assert [file.id for file in client.files.list(limit=2, order="asc", after=made[0])] == made[1:]
    assert not {file.id for file in client.files.list(purpose="batch_output")} & {*made}
    for file in client.files.list(limit=2):
        client.files.delete(file.id)
    assert not [*client.files.list()]


def test_files_and_results_expire(client):
    after = {"anchor": "created_at", "seconds": 1}
    file = client.upload(b"x", expires_after=after)
    output = client.until(client.begin(numbered(2), output_expires_after=after)).output_file_id
    until(lambda: not {file.id, output} & {each.id for each in client.files.list()})
    client.until(client.begin(numbered(1)))  # after which the store is swept
    until(lambda: not {file.id, output} & stored(client))


def part(name, content, filename=""):
    return f'--b\r\nContent-Disposition: form-data; name="{name}"{filename}\r\n\r\n{content}\r\n'


FILE, PURPOSE, END = part("file", "x", '; filename="a"'), part("purpose", "batch"), "--b--\r\n"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (FILE + PURPOSE, "ends before"),
        ("", "ends before"),
        ("--b\r\nno colon\r\n", "not a valid multipart"),
        (PURPOSE + END, "no part named file"),
        (FILE + FILE + PURPOSE + END, "two files"),
        (FILE + END, "purpose must be"),
        (FILE + part("purpose", "fine-tune") + END, "purpose must be"),
        (FILE + PURPOSE + part("expires_after[seconds]", "-1") + END, "whole number"),
        (FILE + PURPOSE + part("other", "x" * 100_000) + END, "too much beside"),
    ],
    ids=lambda each: each[:20],
)
def test_a_bad_form_is_refused_and_leaves_nothing(client, body, cause):
    before, headers = stored(client), {"content-type": "multipart/form-data; boundary=b"}
    reply = client.server.http.post("/v1/files", content=body, headers=headers)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert stored(client) <= before


def test_a_file_past_the_limit_is_refused_unread(client):
    address = client.base_url.host, client.base_url.port
    head = "POST /v1/files HTTP/1.1\r\ncontent-type: multipart/form-data; boundary=b\r\n"
    with socket.create_connection(address, 60) as connection:
        connection.sendall(f"{head}host: x\r\ncontent-length: {2**31}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("path", ["files?limit=0", "files?order=up", "batches?limit=101"])
def test_a_bad_query_is_refused(client, path):
    assert client.server.http.get(f"/v1/{path}").status_code == 400
