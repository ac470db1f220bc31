"""Runs the vision suites, and gives each figure its target."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pkgutil import resolve_name

from benchmarks.contestants import Contestant, Engine
from benchmarks.machine import cpu_flags
from benchmarks.models import Checkpoint
from benchmarks.options import Options
from benchmarks.processes import Launcher
from benchmarks.races import Race, Track
from benchmarks.report import Report
from benchmarks.results import Figure, Rule, Target, Unit

_CLASSES = {
    "crosslane": "ours:Crosslane",
    "onnxruntime": "onnx_runtime:OnnxRuntime",
    "openvino": "open_vino:OpenVino",
    "pytorch": "pytorch:Eager",
    "torch.compile": "pytorch:Compiled",
    "transformers": "pytorch:Reference",
}


class Viewer(Contestant):
    def load(self, checkpoint: Checkpoint) -> Engine:
        on_cpu = (self.engine, self.device) == ("pytorch", "cpu")
        name = "pytorch:OnCpu" if on_cpu else _CLASSES[self.engine]
        return resolve_name(f"{__package__}.{name}")(checkpoint, self.device, self.precision)


@dataclass(frozen=True)
class Series:
    options: Options
    launcher: Launcher
    report: Report
    has_gpu: bool
    models: Sequence[str] = ("resnet-50", "vit-base")
    batch: int = 128

    def run(self, chosen: list[str], _found: Mapping[str, Checkpoint]) -> None:
        races = []
        for race, targets in self._races(chosen):
            if race.contestants[0].device == "cuda" and not self.has_gpu:
                absent = Figure(problem="nvidia-smi finds no GPU")
                self.report.add(dict.fromkeys(map(race.key, race.contestants), absent), targets)
            else:
                races.append((race, targets))
        if not races:
            return
        from benchmarks.vision.inputs import find_checkpoint

        self.report.note("writing, exporting, loading and compiling the image models")
        checkpoints = {name: find_checkpoint(name, self.options.cache) for name in self.models}
        with Track(self.launcher, checkpoints, Viewer("transformers", "cpu", "fp32")) as track:
            track.load([race for race, _ in races])
            for race, targets in races:
                figures = track.run(race, self.options.seconds, self.options.rounds)
                self.report.add(figures, targets)

    def _races(self, chosen: list[str]) -> Iterator[tuple[Race, list[Target]]]:
        suites = [suite for suite in ("vision-cpu", "vision-gpu") if suite in chosen]
        for suite, model, batch, decoded in product(suites, self.models, (1, self.batch), (1, 0)):
            from benchmarks.vision.inputs import workload  # needs Pillow

            ours, peers = self._lineup(suite, batch)
            entered = tuple(filter(self.options.admits, (ours, *peers)))
            count = "one image" if batch == 1 else f"batch {batch}"
            work = f"{suite}, {count} from {'pixels' if decoded else 'JPEG'}"
            inputs = workload(batch, bool(decoded))
            race = Race(work, model, inputs, entered, Unit.SECONDS_PER_IMAGE)
            targets = [
                Target(race.key(ours), Rule.SPEEDUP, bound, (race.key(peer),))
                for peer, bound in peers.items()
                if bound and decoded  # from JPEG, both sides spend the same time in Pillow
            ]
            if entered:
                yield race, targets

    def _lineup(self, suite: str, batch: int) -> tuple[Viewer, dict[Viewer, float | None]]:
        """Ours, and each peer with the speed-up over it that must be reached, if one must."""
        if suite == "vision-gpu":
            ours, eager, compiled = (
                Viewer(engine, "cuda", "fp16")
                for engine in ("crosslane", "pytorch", "torch.compile")
            )
            return ours, {
                eager: 3.0 if batch == 1 else None,
                compiled: None if batch == 1 else 0.95,
            }
        has_amx = "amx_bf16" in cpu_flags() and not self.options.avx2
        amx = self.options.targets == "amx" if self.options.targets else has_amx
        ours, openvino, pytorch = (
            Viewer(engine, "cpu", "bf16" if amx else "fp32")
            for engine in ("crosslane", "openvino", "pytorch")
        )
        onnxruntime = Viewer("onnxruntime", "cpu", "fp32")
        return ours, {openvino: 1.0 if amx else None, onnxruntime: None, pytorch: None}
