"""Images in base64, through each API's real client. The library's results are the oracle."""

import io
import json
import time
from base64 import b64encode, encodebytes, urlsafe_b64encode

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from PIL import Image

import crosslane
from crosslane.cli import main
from crosslane.server.apis import ENDPOINTS
from crosslane.server.batches.survey import survey
from crosslane.server.catalog import Catalog
from crosslane.server.intake import Envelope, Intake, NeedsDecoding
from crosslane.server.settings import Limits
from crosslane.server.triage import looks_offline
from tests.server.oracle import unit
from tests.server.running import serving
from tests.tiny_checkpoints import assert_close
from tests.tiny_vision import LABELS, encoded, picture, save_vision


def b64(data):
    return b64encode(data).decode()


FILES = [encoded(picture(seed), kind) for seed, kind in enumerate(["PNG", "JPEG", "WEBP"])]
BARE = [b64(file) for file in FILES]
URLS = [f"data:image/png;base64,{each}" for each in BARE]
DOT = b64(encoded(Image.new("RGB", (1, 1), "red")))
PHOTO = b64(encoded(picture(0, 400, 300)))  # far more bytes than an online text may have


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    kinds = {"vectors": ("vit", "plain"), "labels": ("resnet", "classifier")}
    return {name: save_vision(tmp_path_factory.mktemp(name), *kind) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def models(checkpoints):
    with (
        crosslane.load(checkpoints["vectors"], "reference") as vectors,
        crosslane.load(checkpoints["labels"], "reference") as labels,
    ):
        yield {"vectors": vectors, "labels": labels}


@pytest.fixture(scope="module")
def expected(models):
    return unit(models["vectors"].embed(FILES))


@pytest.fixture(scope="module")
def server(checkpoints, tiny, tmp_path_factory):
    served = checkpoints | {"words": tiny("bert", "embedder")}
    names = [word for name in served for word in ("--name", name)]
    flags = "--threads", 1, "--data-dir", tmp_path_factory.mktemp("data")
    with serving(*served.values(), *names, *flags) as server:
        yield server
        assert all(line.startswith("{") for line in server.log_text().splitlines())


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def catalog(models):
    return Catalog({(i := models["vectors"]._interface).name: i}, Limits(), True)


@pytest.mark.parametrize(
    "images",
    [
        BARE,
        URLS,
        [{"image": BARE[0]}, {"image": URLS[1]}, BARE[2]],
        [encodebytes(file).decode() for file in FILES],
        [urlsafe_b64encode(file).decode().rstrip("=") for file in FILES],
    ],
    ids=["bare", "data URLs", "objects", "wrapped", "URL-safe"],
)
def test_openai(client, models, expected, images):
    reply = client.embeddings.create(model="vectors", input=images)
    assert_close([each.embedding for each in reply.data], expected)
    assert reply.usage.total_tokens == 3 * models["vectors"].max_length


def test_a_classifier_embeds_too(client, models):
    [found] = client.embeddings.create(model="labels", input=BARE[0], dimensions=8).data
    assert_close([found.embedding], unit(models["labels"].embed(FILES[:1], dimensions=8)))


def test_the_input_chooses_the_model(server):
    def chosen(**body):
        return server.post("/v1/embeddings", **body).json()["model"]

    assert chosen(input={"image": BARE[0]}) == "vectors"
    assert chosen(input="a cat", model="text-embedding-3-small") == "words"
    assert chosen(input=[{"text": BARE[0]}]) == chosen(input=f"{URLS[0]} is a cat.") == "words"
    assert server.post("/tokenize", inputs="cat").status_code == 200


@pytest.mark.parametrize("text", [DOT, f"data:image/png;base64,{DOT}"], ids=["bare", "data URL"])
def test_a_plain_string_stays_text(server, tiny, text):
    with crosslane.load(tiny("bert", "embedder"), "reference") as words:
        wanted = unit(words.embed([text, "cat"]))
    for model in ("words", "text-embedding-3-small", None):
        data = server.post("/v1/embeddings", model=model, input=[text, "cat"]).json()["data"]
        assert_close([each["embedding"] for each in data], wanted)
    for path in ("/", "/embed"):
        assert_close(server.post(path, inputs=[text, "cat"]).json(), wanted)
    assert_close(server.post("/v1/embed", texts=[text, "cat"]).json()["embeddings"], wanted)


def test_a_file_is_not_taken_for_text(server):
    reply = server.http.post("/models/words/invocations", content=FILES[0])
    assert (reply.status_code, "input 0 is an image" in reply.text) == (424, True)


def test_cohere(server, expected):
    options = {"api_key": "none", "base_url": server.url, "max_retries": 0}
    asked = {"model": "vectors", "input_type": "image"}
    assert_close(cohere.Client(**options).embed(images=URLS, **asked).embeddings, expected)
    client = cohere.ClientV2(**options)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in URLS]
    for given in ({"images": URLS}, {"inputs": [{"content": [part]} for part in parts]}):
        reply = client.embed(**given, **asked | {"input_type": "search_document"})
        assert_close(reply.embeddings.float_, expected)
        assert reply.meta.billed_units.images == 3
    with pytest.raises(cohere.BadRequestError, match="input 0 has 3 parts"):
        client.embed(inputs=[{"content": parts}], **asked)
    with pytest.raises(cohere.BadRequestError, match="more than one of"):
        client.embed(images=URLS, texts=["cat"], **asked)


def test_tei(server, models, expected):
    assert_close(server.post("/models/vectors/embed", inputs=BARE).json(), expected)
    assert_close(server.post("/", model="vectors", inputs=BARE).json(), expected)
    given = {"source_sentence": BARE[0], "sentences": BARE}
    cosines = server.post("/similarity", model="vectors", inputs=given)
    assert_close(cosines.json(), expected @ expected[0])
    wanted = [[each[label] for label in LABELS] for each in models["labels"].classify(FILES[:2])]
    for inputs in (BARE[:2], [[each] for each in URLS[:2]]):
        rows = server.post("/predict", inputs=inputs).json()
        found = [{each["label"]: each["score"] for each in row} for row in rows]
        assert_close([[each[label] for label in LABELS] for each in found], wanted)
    [best] = InferenceClient(server.url).image_classification(FILES[0], top_k=1)
    assert best.label == LABELS[np.argmax(wanted[0])]
    assert InferenceClient(server.url).image_classification(FILES[0])[0] == best  # the bare file


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b64(FILES[0][:200]), "is corrupt"),
        ("data:image/png;base64," + b64(b"a cat"), "is not a JPEG"),
        (b64(encoded(Image.new("1", (10_000, 10_000)))), "is 10,000 x 10,000 pixels"),
        (BARE[0][:400] + "!", "is not an image in base64"),
        ("a cat, é", "is not an image in base64"),
        ("", "is empty"),
    ],
    ids=["cut off", "no image", "huge", "bad base64", "text", "empty"],
)
def test_a_bad_image_is_named(server, client, bad, cause):
    with pytest.raises(openai.BadRequestError, match=f"image 1 {cause}"):
        client.embeddings.create(model="vectors", input=[DOT, bad])
    reply = server.post("/predict", model="labels", inputs=[DOT, bad])
    assert reply.status_code in (400, 422)
    assert reply.json()["error"].startswith(f"image 1 {cause}")


def test_a_corrupt_tiff_writes_nothing_to_the_log(server):
    file = encoded(picture(0), "TIFF", compression="tiff_lzw")
    reply = server.post(
        "/embed", model="vectors", inputs=b64(file[:20] + b"\xff" * 99 + file[119:])
    )
    assert "image 0 is corrupt" in reply.text
    assert all(line.startswith("{") for line in server.log_text().splitlines())


def test_nothing_is_fetched_or_opened(server, client, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(FILES[0])
    for given, cause in [
        (f"{server.url}/cat.png", "fetches none"),
        (path.as_uri(), "fetches none"),
        (str(path), "nor paths"),
    ]:
        for input_ in (given, [{"image": given}]):
            with pytest.raises(openai.BadRequestError, match=cause):
                client.embeddings.create(model="vectors", input=input_)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": ["cat", {"image": DOT}]}, 400, "input 1 is an image"),
        ("/v2/embed", {"model": "words", "images": URLS}, 400, "words takes texts"),
        ("/v1/embeddings", {"model": "vectors", "input": [{"text": "a"}]}, 400, "takes images"),
        ("/v1/embeddings", {"model": "vectors", "input": [7]}, 400, "input 0 is a text"),
        ("/models/vectors/embed", {"inputs": DOT, "prompt_name": "query"}, 422, "have no prompt"),
        ("/embed_all", {"model": "vectors", "inputs": DOT}, 424, "is for tokens"),
        ("/tokenize", {"model": "vectors", "inputs": "cat"}, 424, "is for tokens"),
        ("/predict", {"model": "vectors", "inputs": DOT}, 424, "cannot classify"),
        ("/predict", {"inputs": [[DOT, DOT]]}, 422, "lists of one"),
        ("/rerank", {"model": "labels", "query": "a", "texts": ["b"]}, 424, "cannot rerank"),
        ("/v1/completions", {"model": "labels", "prompt": "a"}, 400, "cannot generate"),
    ],
)
def test_the_wrong_kind(server, path, body, status, message):
    reply = server.post(path, **body)
    assert (reply.status_code, message in reply.text) == (status, True), reply.text


def test_a_small_body_of_too_many_pixels(server):
    blank = b64(encoded(Image.new("1", (8192, 8192))))
    reply = server.post("/embed", model="vectors", inputs=[blank] * 9)
    assert reply.status_code == 413
    assert "603,979,776 pixels" in reply.text


def test_too_many_images(catalog, monkeypatch):
    [model] = catalog.models.values()
    monkeypatch.setattr("crosslane.server.images.MAX_BYTES", 2 * model.item_size)
    intake = Intake(catalog, Envelope(None, False, 0, ()))
    with pytest.raises(crosslane.CrosslaneError, match="3 images, and the limit is 2"):
        ENDPOINTS["/embed"].prepare(intake, json.dumps({"inputs": BARE}).encode())


def test_not_even_a_dot_is_decoded_where_queries_wait(catalog):
    intake = Intake(catalog, Envelope(None, False, 0, (), may_decode=False))
    with pytest.raises(NeedsDecoding):
        ENDPOINTS["/embed"].prepare(intake, json.dumps({"inputs": DOT}).encode())


@pytest.mark.parametrize(
    ("body", "priority"),
    [
        ({"inputs": DOT}, "online"),
        ({"inputs": PHOTO}, "online"),
        ({"inputs": [PHOTO] * 8}, "online"),
        ({"inputs": [DOT] * 9}, "offline"),
        ({"inputs": DOT, "priority": 1}, "offline"),
        ({"inputs": [DOT] * 300, "priority": 0}, "online"),
    ],
)
def test_priority_goes_by_the_count_of_images(server, catalog, body, priority):
    assert server.post("/models/vectors/embed", **body).headers["x-priority"] == priority
    content = json.dumps(body).encode()
    guess = looks_offline(catalog, ENDPOINTS["/embed"], False, [content], len(content))
    assert guess == (priority == "offline")


def test_what_the_server_says_of_itself(server, client, models):
    assert [card.id for card in client.models.list()] == ["vectors", "labels", "words"]
    vectors, labels, words = (
        server.http.get(f"/models/{name}/info").json() for name in ("vectors", "labels", "words")
    )
    assert [each["crosslane"]["input"] for each in (vectors, words)] == ["image", "text"]
    assert vectors["max_input_length"] == models["vectors"].max_length
    assert tuple(labels["model_type"]["classifier"]["label2id"]) == LABELS

    def inputs():
        start = 'crosslane_inputs_total{model="labels",priority="offline"}'
        lines = server.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(start))

    before = inputs()
    server.post("/offline/predict", inputs=BARE)
    assert inputs() == before + 3
    assert (
        server.http.get("/health").status_code == server.http.get("/status.json").status_code == 200
    )


def batch_lines(inputs):
    lines = ({"custom_id": str(i), "body": {"input": each}} for i, each in enumerate(inputs))
    return "\n".join(map(json.dumps, lines)).encode()


def test_a_batch(client, expected):
    lines = batch_lines([{"image": BARE[0]}, b64(FILES[0][:200]), [{"image": URLS[1]}, BARE[2]]])
    upload = client.files.create(file=("in.jsonl", io.BytesIO(lines)), purpose="batch")
    batch = client.batches.create(
        input_file_id=upload.id, endpoint="/v1/embeddings", completion_window="1m"
    )
    while batch.status in ("validating", "in_progress"):
        time.sleep(0.05)
        batch = client.batches.retrieve(batch.id)
    results = map(json.loads, client.files.content(batch.output_file_id).text.splitlines())
    data = [each for result in results for each in result["response"]["body"]["data"]]
    assert_close([each["embedding"] for each in data], expected)
    assert "line 2: image 0 is corrupt" in client.files.content(batch.error_file_id).text


def test_only_a_marked_image_chooses_a_batchs_model(catalog, tiny, tmp_path):
    [vectors] = catalog.models
    with crosslane.load(tiny("bert", "embedder"), "reference") as model:
        words = model._interface
    both, path = Catalog(catalog.models | {words.name: words}, Limits(), True), tmp_path / "in"
    for inputs, chosen in [
        ([DOT], words.name),
        ([{"text": DOT}], words.name),
        ([["cat", {"image": DOT}]], words.name),
        ([[1, "malformed"], [{"image": DOT}]], vectors),
    ]:
        path.write_bytes(batch_lines(inputs))
        assert survey(both, path, "/v1/embeddings", 0).model == chosen


def test_a_batch_of_small_files_is_cut_by_its_images(catalog, tmp_path):
    (path := tmp_path / "in.jsonl").write_bytes(batch_lines([[DOT] * 16] * 20))
    assert len(survey(catalog, path, "/v1/embeddings", 0).cuts) == 21


def test_the_command_through_a_server(server, models, tmp_path, monkeypatch):
    monkeypatch.setattr("crosslane.jobs.remote.worker._IMAGE_BYTES", len(FILES[0]) + 1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for number, file in enumerate([*FILES, FILES[0][:200]]):
        (tmp_path / f"in/{number}.png").write_bytes(file)
    with pytest.raises(SystemExit, match="0"):
        main(["embed", "labels", "in", "-o", "a.npy", "--rejects", "bad", "--server", server.url])
    assert_close(np.load("a.npy")[:3], models["labels"].embed(FILES))
    assert json.loads((tmp_path / "bad").read_text())["file"] == "3.png"
    with pytest.raises(SystemExit, match="0"):  # to this command, a text is always a text
        main(["embed", "words", "--text", DOT, "-o", "b.npy", "--server", server.url])
