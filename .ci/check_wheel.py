"""Run an installed wheel as a user would: the command and the library must agree."""

import csv
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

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
