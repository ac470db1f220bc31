"""`crosslane embed --ray local`, with one engine, against the plain command on the same Parquet.

Each side's time is the one in its own summary: from when its loaded model starts on the input
until the last vector is written. So reading, writing, Ray's handing out of the work and the first,
cold batches count, and starting Python, Ray and the model does not.
"""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import BenchmarkError, commands
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.processes import Launcher
from benchmarks.prose import Prose
from benchmarks.races import recording
from benchmarks.report import Report
from benchmarks.results import COSINE_FLOORS, Figure, Key, Rule, Target, Unit, verify

_LEAST_SHARE = 0.8
_SECONDS = 3  # for each side, and each of --seconds
_LENGTHS = range(64, 193)
_GPU_TEXTS_PER_SECOND = 16_000  # about an H100's; a trial would cost another start of PyTorch
_TRIAL_TEXTS_PER_CPU = 32
_COMPARED = 256  # with one another, to catch a mix-up


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool

    def run(self, chosen: list[str], found: Mapping[str, Checkpoint]) -> None:
        if "ray" not in chosen:
            return
        # One GPU makes one engine.
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        for device, model, visible in (("cpu", "small", ""), ("cuda", "base", first)):
            if model in found and (device == "cpu" or self.has_gpu):
                variables = {**self.launcher.variables, "CUDA_VISIBLE_DEVICES": visible}
                series = replace(self, launcher=replace(self.launcher, variables=variables))
                series._compare(device, model, found[model])

    def _compare(self, device: str, model: str, checkpoint: Checkpoint) -> None:
        plain, on_ray = (Figure(unit=Unit.SECONDS_PER_TOKEN) for _ in range(2))
        with recording(on_ray), tempfile.TemporaryDirectory() as name:
            if not find_spec("ray"):
                raise BenchmarkError('Ray is not installed; run: pip install ".[ray]"')
            folder, prose = Path(name), Prose(checkpoint.tokenizer(), "ray")
            source = folder / "texts.parquet"
            command = [checkpoint.folder, source, "--id-column", "id", "--device", device, "-o"]
            rate = _GPU_TEXTS_PER_SECOND
            if device == "cpu":
                _write(source, prose, few := _TRIAL_TEXTS_PER_CPU * len(os.sched_getaffinity(0)))
                trial = [*command, folder / "trial.parquet"]
                rate = few / commands.embed(self.launcher, "ray-trial", trial).seconds
            texts = max(int(rate * _SECONDS * self.options.seconds), 1)
            tokens = _write(source, prose, texts)
            for figure, side, rest in (
                (plain, "plain", [folder / "plain.parquet"]),
                (on_ray, "ray", [folder / "ray", "--ray", "local"]),
            ):
                log = f"ray-{device}-{side}"
                seconds, devices, _ = commands.embed(self.launcher, log, [*command, *rest])
                figure.cost = seconds / tokens
                figure.setting = f"{texts:,} texts in {seconds:.2f} s on {devices}"
            vectors, expected = (_read(folder / each, texts) for each in ("ray", "plain.parquet"))
            on_ray.cosine, on_ray.problem = _check(vectors, expected)
        theirs, ours = (Key(f"ray, {device}", model, side) for side in ("plain", "--ray local"))
        target = Target(ours, Rule.SPEEDUP, _LEAST_SHARE, (theirs,))
        self.report.add({theirs: plain, ours: on_ray}, [target])


def _write(path: Path, prose: Prose, texts: int) -> int:
    """Return the count of tokens."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    lengths = np.random.default_rng(0).choice(_LENGTHS, texts).tolist()
    pq.write_table(pa.table({"id": range(texts), "text": prose.write(lengths)}), path)
    return sum(lengths)


def _read(path: Path, texts: int) -> NDArray[np.float32]:
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    if not np.array_equal(table["id"], np.arange(texts)):
        raise BenchmarkError(f"{path.name} does not hold each id once, in order")
    return table["embedding"].combine_chunks().flatten().to_numpy().reshape(texts, -1)


def _check(
    vectors: NDArray[np.float32], expected: NDArray[np.float32]
) -> tuple[float | None, str | None]:
    lowest, floor = float(np.einsum("ij,ij->i", vectors, expected).min()), COSINE_FLOORS["bf16"]
    if not lowest >= floor:
        return lowest, f"wrong vectors: a cosine with the plain command's is below {floor}"
    step = len(vectors) // _COMPARED + 1
    return lowest, verify(vectors[::step], expected[::step], "bf16")[1]
