"""Who holds each hardware slot. The fields here are the JSON of `crosslane queues`.

None is what the sources do not tell. `inferred` names the fields that were worked out, not read.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from crosslane.preemption.amd.dumps import HardwareSlot, Registers, SoftwareQueue
from crosslane.preemption.amd.joining import Joined, join
from crosslane.preemption.amd.sources import Sources


@dataclass(frozen=True)
class Slot:
    xcc: int
    pipe: int
    queue: int
    priority: int


@dataclass(frozen=True)
class Queue:
    kind: str
    priority: int | None = None
    pipe_priority: int | None = None
    ring: str | None = None
    slots: list[Slot] | None = None
    inferred: tuple[str, ...] = ()


@dataclass(frozen=True)
class Process:
    pid: int
    queues: list[Queue]


@dataclass(frozen=True)
class Xcc:
    xcc: int
    cp_slots: int
    active_cp_slots: int
    free_cp_slots: int
    stale_cp_slots: int  # free, but with the address of the last queue
    hiq_active: bool


@dataclass(frozen=True)
class Balance:
    """expected - absent + doubled + unowned is the number of active slots."""

    expected: int  # a slot for each compute queue on each XCC
    absent: int
    doubled: int  # a queue's further slots on one XCC
    unowned: int
    inferred: tuple[str, ...] = ("expected", "absent", "doubled", "unowned")


@dataclass(frozen=True)
class Counts:
    compute_queues: int | None
    sdma_queues: int | None
    cp_slots: int | None
    active_cp_slots: int | None
    free_cp_slots: int | None
    stale_cp_slots: int | None
    active_hiq: int | None
    inferred: tuple[str, ...]


@dataclass(frozen=True)
class GpuCensus:
    gpu_id: int | None
    node: int | None
    target: str | None
    pci_address: str | None
    compute_units: int | None
    stopped: bool | None
    xcc_count: int | None
    counts: Counts
    xccs: list[Xcc] | None
    processes: list[Process] | None
    unowned_queues: list[Queue] | None
    balance: Balance | None
    inferred: tuple[str, ...]


@dataclass(frozen=True)
class Census:
    totals: Counts
    gpus: list[GpuCensus]


def take_census(sources: Sources) -> Census:
    gpus = [_of_gpu(gpu, sources.queues is not None) for gpu in join(sources)]
    gpus.sort(key=lambda gpu: (gpu.node is None, gpu.node))
    whole = sources.nodes or (sources.topology and not sources.topology.denied)

    def total(name: str) -> int | None:
        values = [getattr(gpu.counts, name) for gpu in gpus]
        return sum(values) if whole and None not in values else None

    totals = Counts(
        compute_queues=_count(sources.queues, "compute"),
        sdma_queues=_count(sources.queues, "sdma"),
        cp_slots=total("cp_slots"),
        active_cp_slots=total("active_cp_slots") if sources.nodes else None,
        free_cp_slots=total("free_cp_slots") if sources.nodes else None,
        stale_cp_slots=total("stale_cp_slots") if sources.nodes else None,
        active_hiq=total("active_hiq") if sources.nodes else None,
        inferred=tuple({name for gpu in gpus for name in gpu.counts.inferred if total(name)}),
    )
    return Census(totals, gpus)


def _count(queues: Sequence[SoftwareQueue] | None, kind: str) -> int | None:
    return None if queues is None else sum(queue.kind == kind for queue in queues)


def _of_gpu(gpu: Joined, has_mqds: bool) -> GpuCensus:
    listed, node = gpu.listed, gpu.hardware
    queues = gpu.queues if has_mqds and gpu.gpu_id is not None else None
    xcc_count = gpu.xccs or next((len(q.images) for q in gpu.queues if q.images), None)
    inferred = ["xcc_count"] if xcc_count != gpu.xccs else []
    if listed and listed.gpu_id != gpu.gpu_id:  # matched by its node, or as the only GPU
        inferred += ["target", "pci_address", "compute_units"] if node else ["gpu_id"]

    xccs, unowned, balance = None, None, None
    if node and not node.stopped:
        xccs = [_of_xcc(x, node.slots, active) for x, active in node.hiq_active.items()]
        held, unowned = _assign(gpu.queues, node.slots)
        if queues is not None:
            balance = _balance(held, unowned, len(xccs))
    else:
        held = [_describe(queue.kind, queue.images, None) for queue in gpu.queues]
    by_pid = defaultdict(list)
    for queue, described in zip(gpu.queues, held, strict=True):
        by_pid[queue.pid].append(described)

    def total(name: str) -> int | None:
        return sum(getattr(xcc, name) for xcc in xccs) if xccs else None

    slots, guessed = total("cp_slots"), False
    if slots is None and listed and listed.slots_per_xcc and xcc_count:
        slots, guessed = listed.slots_per_xcc * xcc_count, True
    return GpuCensus(
        gpu_id=gpu.gpu_id,
        node=node.node if node else listed.node if listed else None,
        target=listed.target if listed else None,
        pci_address=listed.pci_address if listed else None,
        compute_units=listed.compute_units if listed else None,
        stopped=node.stopped if node else None,
        xcc_count=xcc_count,
        counts=Counts(
            compute_queues=_count(queues, "compute"),
            sdma_queues=_count(queues, "sdma"),
            cp_slots=slots,
            active_cp_slots=total("active_cp_slots"),
            free_cp_slots=total("free_cp_slots"),
            stale_cp_slots=total("stale_cp_slots"),
            active_hiq=total("hiq_active"),
            inferred=("cp_slots",) if guessed else (),
        ),
        xccs=xccs,
        processes=None if queues is None else [Process(*item) for item in sorted(by_pid.items())],
        unowned_queues=unowned,
        balance=balance,
        inferred=tuple(inferred),
    )


def _of_xcc(xcc: int, slots: Iterable[HardwareSlot], hiq_active: bool) -> Xcc:
    here = [slot.registers for slot in slots if slot.xcc == xcc]
    free = [registers for registers in here if not registers.active]
    stale = sum(registers.descriptor != 0 for registers in free)
    return Xcc(xcc, len(here), len(here) - len(free), len(free), stale, hiq_active)


def _assign(
    queues: Sequence[SoftwareQueue], slots: Iterable[HardwareSlot]
) -> tuple[list[Queue], list[Queue]]:
    """A new queue may get a dead one's descriptor, so the ring must match as well."""
    owners = {(i.descriptor, i.ring): n for n, queue in enumerate(queues) for i in queue.images}
    held: list[list[HardwareSlot]] = [[] for _ in queues]
    by_ring: dict[int, list[HardwareSlot]] = defaultdict(list)
    for slot in slots:
        if slot.registers.active:
            owner = owners.get((slot.registers.descriptor, slot.registers.ring))
            (by_ring[slot.registers.ring] if owner is None else held[owner]).append(slot)
    return (
        [_describe(q.kind, q.images, its) for q, its in zip(queues, held, strict=True)],
        [_describe("compute", [its[0].registers], its) for its in by_ring.values()],
    )


def _describe(kind: str, images: Sequence[Registers], held: list[HardwareSlot] | None) -> Queue:
    if not images:
        return Queue(kind)
    facts = kind, images[0].priority, images[0].pipe_priority, hex(images[0].ring)
    if held is None:
        return Queue(*facts)
    slots = [Slot(slot.xcc, slot.pipe, slot.queue, slot.registers.priority) for slot in held]
    return Queue(*facts, slots, inferred=("slots",))


def _balance(owned: Iterable[Queue], unowned: Iterable[Queue], xccs: int) -> Balance:
    held = [queue.slots for queue in owned if queue.slots is not None]
    covered = sum(len({slot.xcc for slot in slots}) for slots in held)
    return Balance(
        expected=len(held) * xccs,
        absent=len(held) * xccs - covered,
        doubled=sum(map(len, held)) - covered,
        unowned=sum(len(queue.slots or ()) for queue in unowned),
    )
