"""The real `openai` client, on a real server."""

import json
import time
from contextlib import contextmanager

import openai

from tests.server.running import PATIENCE, serving

FINISHED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url="/v1/embeddings", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def texts(count):
    return [f"the cat {index} sat on the mat " * (1 + index % 5) for index in range(count)]


def numbered(count, **options):
    return [line(f"id-{at}", input=text, **options) for at, text in enumerate(texts(count))]


class Client(openai.OpenAI):
    def __init__(self, server):
        super().__init__(
            base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE
        )
        self.server = server

    def upload(self, lines, name="input.jsonl", **options):
        content = lines if isinstance(lines, bytes) else b"\n".join(lines) + b"\n"
        return self.files.create(file=(name, content), purpose="batch", **options)

    def begin(self, lines, endpoint="/v1/embeddings", completion_window="24h", **options):
        return self.batches.create(
            input_file_id=self.upload(lines).id,
            endpoint=endpoint,
            completion_window=completion_window,
            **options,
        )

    def until(self, batch, condition=lambda batch: batch.status in FINISHED):
        deadline = time.monotonic() + PATIENCE
        while not condition(batch := self.batches.retrieve(batch.id)):
            assert time.monotonic() < deadline, batch
            time.sleep(0.01)
        return batch

    def results(self, batch):
        """Its output's lines and its errors', once it has finished."""
        batch = self.until(batch)
        files = (batch.output_file_id, batch.error_file_id)
        contents = (self.files.content(id_).content if id_ else b"" for id_ in files)
        output, errors = ([json.loads(each) for each in data.splitlines()] for data in contents)
        counts = batch.request_counts
        assert (counts.completed, counts.failed) == (len(output), len(errors))
        assert counts.total == len(output) + len(errors)
        return output, errors


@contextmanager
def keeping(folder, *arguments, **options):
    with serving(*arguments, "--data-dir", folder, **options) as server, Client(server) as client:
        yield client


def ids(results):
    return [result["custom_id"] for result in results]


def vectors(results):
    return [result["response"]["body"]["data"][0]["embedding"] for result in results]


def holding_after(blocks, flag):
    """A `program` whose batches stop after so many blocks, while the file `flag` exists."""
    return [
        "-c",
        f"""
import asyncio, itertools, os
from crosslane.cli import main
from crosslane.server.fleet import Fleet
run, count = Fleet.run_offline, itertools.count()
async def held(*arguments):
    if next(count) >= {blocks}:
        while os.path.exists({str(flag)!r}):
            await asyncio.sleep(0.01)
    return await run(*arguments)
Fleet.run_offline = held
main()
""",
    ]
