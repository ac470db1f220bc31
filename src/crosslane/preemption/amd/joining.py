"""Which GPU of the topology is which in the dumps, and the cuts that only the others can show."""

from dataclasses import dataclass, field

from crosslane.errors import InputError
from crosslane.preemption.amd.dumps import HardwareNode, SoftwareQueue, cut_off
from crosslane.preemption.amd.sources import Sources
from crosslane.preemption.amd.topology import Gpu


@dataclass
class Joined:
    """All that is known of one GPU."""

    gpu_id: int | None
    listed: Gpu | None = None
    hardware: HardwareNode | None = None
    queues: list[SoftwareQueue] = field(default_factory=list)

    @property
    def xccs(self) -> int | None:
        if self.hardware and not self.hardware.stopped:
            return len(self.hardware.hiq_active)
        return self.listed.xccs if self.listed else None


def join(sources: Sources) -> list[Joined]:
    listed = sources.topology.gpus if sources.topology else ()
    gpus = [Joined(gpu.gpu_id, gpu) for gpu in listed]
    for node in sources.nodes or ():
        _add_node(gpus, node, sources)
    if sources.nodes:
        _check_hqds(gpus, sources)
    queues = sources.queues or []
    ids = {queue.gpu_id for queue in queues}
    if len(gpus) == len(ids) == 1 and gpus[0].gpu_id is None:
        gpus[0].gpu_id = queues[0].gpu_id
    for queue in queues:
        _add_queue(gpus, queue, sources)
    return gpus


def _add_node(gpus: list[Joined], node: HardwareNode, sources: Sources) -> None:
    for gpu in gpus:
        if gpu.listed and (gpu.listed.node == node.node or gpu.gpu_id == node.gpu_id):
            if gpu.listed.node != node.node or gpu.gpu_id not in (None, node.gpu_id):
                raise _apart(sources, "topology", "hqds", f"they differ on node {node.node}'s id")
            gpu.gpu_id, gpu.hardware = node.gpu_id, node
            return
    gpus.append(Joined(node.gpu_id, hardware=node))


def _check_hqds(gpus: list[Joined], sources: Sources) -> None:
    name = str(sources.paths["hqds"])
    for gpu in gpus:
        listed, node = gpu.listed, gpu.hardware
        if listed and not node:
            raise cut_off(name, f"it lacks node {listed.node}, which the topology has")
        if listed and node and not node.stopped:
            if listed.xccs not in (None, gpu.xccs):
                sign = f"node {node.node} has {listed.xccs} and {gpu.xccs} XCCs"
                raise _apart(sources, "topology", "hqds", sign)
            if len(node.sdma) < (listed.sdma_slots or 0):
                raise cut_off(name, f"node {node.node} has fewer SDMA slots than in the topology")
    *others, last = sources.nodes or []
    vouched = any(gpu.hardware is last and gpu.listed and gpu.listed.sdma_slots for gpu in gpus)
    alike = [len(node.sdma) for node in others if len(node.slots) == len(last.slots)]
    if not (vouched or last.stopped) and len(last.sdma) < min(alike, default=0):
        raise InputError(
            f"{name} seems cut off: node {last.node} has fewer SDMA slots than the others; save "
            "it again, or if the GPUs do differ, save the topology beside it"
        )


def _add_queue(gpus: list[Joined], queue: SoftwareQueue, sources: Sources) -> None:
    gpu = next((gpu for gpu in gpus if gpu.gpu_id == queue.gpu_id), None)
    if gpu is None:
        if sources.nodes:
            raise _apart(sources, "mqds", "hqds", f"only mqds has GPU {queue.gpu_id:x}")
        gpus.append(gpu := Joined(queue.gpu_id))
    if queue.images and gpu.xccs not in (None, len(queue.images)):
        other = "hqds" if gpu.hardware else "topology"
        sign = f"a queue has blocks for {len(queue.images)} XCCs, and its GPU has {gpu.xccs}"
        raise _apart(sources, "mqds", other, sign)
    gpu.queues.append(queue)


def _apart(sources: Sources, one: str, other: str, sign: str) -> InputError:
    return InputError(
        f"{sources.paths[one]} and {sources.paths[other]} do not agree: {sign}. One is cut off, or "
        "is of another machine or partitioning; save them again, together"
    )
