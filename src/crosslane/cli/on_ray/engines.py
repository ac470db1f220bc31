"""Where the engines go, and the Ray Data pipeline that gives them the pieces."""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import ray
import ray.data

from crosslane.backends.cpu.topology import default_threads
from crosslane.cli.on_ray.pieces import Piece
from crosslane.cli.on_ray.worker import Job, Receipt, Worker
from crosslane.errors import CrosslaneError, DeviceError, InputError

_AT_ONCE = 2  # pieces in an engine: one is read or written while the other computes


def check_device(device: str) -> None:
    if ":" in device:
        raise InputError(
            f"--device {device} names a GPU, but with --ray each engine is given one; "
            "use cuda, or start Ray with CUDA_VISIBLE_DEVICES"
        )


@dataclass(frozen=True)
class Engines:
    count: int
    gpus: int  # that each reserves
    cpus: float

    @classmethod
    def choose(cls, device: str) -> Self:
        """One for each GPU, or else for each node that has CPUs.

        All reserve what the smallest has, so that one whose node dies fits on any other.
        """
        nodes, names = _nodes(), {name.strip() for name in device.split(",")}
        places = [node for node, has in nodes.items() for _ in range(int(has.get("GPU", 0)))]
        if places and names & {"auto", "cuda"}:
            return cls(len(places), 1, min(_cpus_each(nodes[node], 1) for node in places))
        if "cuda" in names:
            raise DeviceError("the Ray cluster has no GPU; add one, or use --device cpu")
        if not (places := [node for node, has in nodes.items() if has.get("CPU")]):
            raise DeviceError("the Ray cluster has no node with a CPU to spare; start a worker")
        return cls(len(places), 0, min(_cpus_each(nodes[node], 0) for node in places))

    def run(self, job: Job, pieces: list[Piece]) -> Iterator[Receipt]:
        """In any order. Ray Data spreads the engines, restarts them, and retries their pieces."""
        if not self.gpus and job.loader.device == "auto":
            job = replace(job, loader=replace(job.loader, device="cpu"))
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        items = [{"piece": pickle.dumps(piece).hex()} for piece in pieces]
        answers = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
            _Engine,
            fn_constructor_args=(job, self.gpus),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(
                size=min(self.count, len(pieces)),
                max_tasks_in_flight_per_actor=_AT_ONCE + 1,
                max_concurrent_calls_per_actor=_AT_ONCE,
                enable_true_multi_threading=True,
            ),
            num_cpus=self.cpus,
            num_gpus=self.gpus,
        )
        try:
            for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
                for answer in batch["answer"]:
                    receipt = pickle.loads(bytes.fromhex(answer))
                    if isinstance(receipt, CrosslaneError):
                        raise receipt
                    yield receipt
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise CrosslaneError(
                f"the job failed on Ray ({cause}); see that every node has this version of "
                "crosslane and enough memory, and see Ray's logs"
            ) from error


class _Engine:
    """Our errors go back as answers, since Ray would retry them and print their tracebacks."""

    def __init__(self, job: Job, gpus: int) -> None:
        if job.loader.threads is None:
            cpus = _cpus_each(_nodes()[ray.get_runtime_context().get_node_id()], gpus)
            threads = max(min(int(cpus), default_threads()), 1)
            job = replace(job, loader=replace(job.loader, threads=threads))
        self._worker: Worker | CrosslaneError
        try:
            self._worker = Worker(job)
        except CrosslaneError as error:
            self._worker = error

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        answers = [self._answer(pickle.loads(bytes.fromhex(piece))) for piece in batch["piece"]]
        return {"answer": np.array([pickle.dumps(answer).hex() for answer in answers], object)}

    def _answer(self, piece: Piece) -> Receipt | CrosslaneError:
        try:
            return self._worker(piece) if isinstance(self._worker, Worker) else self._worker
        except CrosslaneError as error:
            return error


def _nodes() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _cpus_each(resources: dict[str, float], gpus: int) -> float:
    return resources.get("CPU", 0) // (resources["GPU"] if gpus else 1)
