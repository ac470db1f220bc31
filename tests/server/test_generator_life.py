"""A server of one generator: a device that fails, a kill, a drain, and what binds a batch."""

import json
import shutil
import signal

import openai
import pytest
from safetensors.numpy import load_file, save_file

from crosslane.checkpoints import open_checkpoint
from crosslane.server.generation.digest import digest_of
from tests.batches.clients import ids, keeping, line
from tests.engine.watching import until
from tests.server.generating import DEVICE, ENDLESS, metric
from tests.server.running import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's, of completions

# While the file `broken` exists, steps fail. While `held` does, an online sequence stops after
# its 8th token, and no offline one starts from the 100th on.
SWITCHES = """
import itertools, pathlib, sys, time, asyncio
from crosslane.cli import main
from crosslane.engine.generation.pipeline import Part
from crosslane.engine.generation.work import Completion
from crosslane.errors import DeviceError
from crosslane.server.batches.seats import Seats
folder = pathlib.Path(sys.argv.pop(1))
run, take, generate, count = Part.run, Completion.take, Seats._generate, itertools.count()
def breaking(*arguments):
    if (folder / "broken").exists():
        raise DeviceError("it fell off the bus")
    return run(*arguments)
def holding(job, logits):
    while len(job.ids) > 8 and not job.offline and (folder / "held").exists():
        time.sleep(0.01)
    take(job, logits)
async def waiting(*arguments):
    is_late = next(count) >= 100
    while is_late and (folder / "held").exists():
        await asyncio.sleep(0.1)
    return await generate(*arguments)
Part.run, Completion.take, Seats._generate = breaking, holding, waiting
main()
"""


@pytest.fixture
def started(decoder, tmp_path):
    flags = "--name", "m", "--device", DEVICE, "--quantize", "q8_0", "--cache", "32MiB"
    program = "-c", SWITCHES, str(tmp_path)
    return lambda: keeping(tmp_path / "data", decoder, *flags, "--drain", 600, program=program)


def stream(client, **options):
    chunks = client.completions.create(model="m", stream=True, **ENDLESS | options)
    next(chunks)
    return chunks


def test_failures_a_kill_and_a_drain(started, tmp_path):
    broken, held, text = tmp_path / "broken", tmp_path / "held", "/v1/completions"
    lines = [line(f"id-{at}", text, prompt=f"the {at}", max_tokens=2) for at in range(200)]
    with started() as client:
        server, chunks = client.server, stream(client)
        assert server.post("/", inputs="a").status_code == 424
        broken.touch()
        with pytest.raises(openai.APIError, match="fell off the bus"):
            list(chunks)
        server.until_logged("request", route=text, status=503)
        assert server.post(text, prompt="a", stream=True).status_code == 503
        assert server.http.get("/health").status_code == 503
        assert server.http.get("/status.json").json()["state"] == "degraded"
        held.touch()
        batch = client.until(client.begin(lines, text), lambda batch: batch.errors)
        assert (batch.errors.data[0].code, batch.request_counts.failed) == ("held_up", 0)
        broken.unlink()
        held.unlink()
        assert ids(client.results(batch)[0]) == [f"id-{at}" for at in range(200)]
        until(lambda: server.http.get("/health").status_code == 200)
        held.touch()
        batch = client.until(client.begin(lines, text), lambda batch: batch.model)

    with started() as client:  # after a kill. It gets part of the way, and is killed too.
        client.until(batch, lambda batch: batch.request_counts.completed)
        assert client.batches.retrieve(batch.id).request_counts.completed <= 100

    held.unlink()
    with started() as client:
        output, errors = client.results(batch)
        assert (ids(output), errors) == ([f"id-{at}" for at in range(200)], [])
        server = client.server
        assert metric(server, "inputs_total", priority="offline") < 200

        endless = stream(client, extra_body={"priority": 1})
        held.touch()
        brief = stream(client, max_tokens=20)
        server.process.send_signal(signal.SIGTERM)
        assert server.until_logged("draining")["requests"] == 2
        held.unlink()
        assert list(brief)[-1].choices[0].finish_reason == "length"
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(endless)
        assert server.process.wait(PATIENCE) == 0


def digest(folder, quantize=None):
    checkpoint = open_checkpoint(folder, None)
    return digest_of(checkpoint, checkpoint.read_dialect(), quantize)


def edit(path, change):
    change(values := json.loads(path.read_text()))
    path.write_text(json.dumps(values))


def change_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 7] += 1e-3
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        change_a_weight,
        lambda at: edit(at / "tokenizer.json", lambda it: it["model"]["merges"].pop()),
        lambda at: edit(at / "config.json", lambda it: it.update(rope_theta=500.0)),
        lambda at: edit(at / "generation_config.json", lambda it: it["eos_token_id"].append(5)),
        lambda at: (at / "chat_template.jinja").write_text("{{ messages[0].content }}"),
    ],
)
def test_the_digest_sees_a_change_but_not_a_move(decoder, tmp_path, change):
    copy = shutil.copytree(decoder, tmp_path / "copy")
    edit(copy / "config.json", lambda config: config.update(transformers_version="9"))
    assert digest(copy) == digest(decoder) != digest(decoder, "q8_0")
    change(copy)
    assert digest(copy) != digest(decoder)
