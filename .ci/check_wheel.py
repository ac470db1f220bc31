"""Run an installed wheel as a user would: the command, the library and the server must agree."""

import csv
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

import crosslane

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

assert Path(crosslane.__file__).is_relative_to(sys.prefix), "this is not the installed wheel"
assert find_spec("torch") is None, "the base install must not bring PyTorch"

command = Path(sys.executable).with_name("crosslane")
subprocess.run([command, "devices"], check=True)
subprocess.run([command, "embed", MODEL, "sample.csv", "-o", "sample.npy"], check=True)

with Path("sample.csv").open(encoding="utf-8", newline="") as file:
    texts = [row["text"] for row in csv.DictReader(file)]
with crosslane.load(MODEL, device="reference") as model:
    cosines = (np.load("sample.npy") * model.embed(texts)).sum(axis=1)
assert cosines.min() > 0.9999, cosines
print(f"The wheel embedded {len(texts)} texts; lowest cosine to the reference {cosines.min():.6f}")

serve = [command, "serve", MODEL, "--host", "127.0.0.1", "--port", "0"]
with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="")
            if line.startswith("{") and (event := json.loads(line))["event"] == "ready":
                break
        else:
            sys.exit("the server ended before it was ready")
        fetch, url = build_opener(ProxyHandler({})).open, event["url"]
        body = json.dumps({"inputs": texts}).encode()
        request = Request(f"{url}/offline/embed", body, {"Content-Type": "application/json"})
        cosines = (np.load("sample.npy") * json.load(fetch(request, timeout=120))).sum(axis=1)
        assert cosines.min() > 0.9999, cosines
        assert b"<script>" in fetch(f"{url}/status", timeout=120).read()
        server.terminate()
        _, log = server.communicate(timeout=120)
        assert server.returncode == 0, log
    finally:
        server.kill()
print("It served them too, and its status page")
