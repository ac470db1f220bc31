"""Why the counts are as they are."""

from collections.abc import Iterator
from dataclasses import dataclass

from crosslane.cli.wording import count, listed, printable
from crosslane.preemption.amd.census import Balance, Census, GpuCensus
from crosslane.preemption.amd.sources import Sources

_WITHOUT = {
    "topology": "chips and CUs are",
    "mqds": "software queues and their processes are",
    "hqds": "active and free slots are",
}


@dataclass(frozen=True)
class Note:
    kind: str
    text: str
    inferred: bool = True


def about_sources(census: Census, sources: Sources) -> Iterator[Note]:
    for part, lost in _WITHOUT.items():
        if sources.paths[part] is None:
            yield Note(f"no_{part}", f"With no {part}, {lost} unknown.", inferred=False)
    if sources.unread:
        names = [printable(str(path)) for path in sources.unread]
        yield Note(
            "unread",
            f"Found, but not read: {', '.join(names[:6] + ['...'] * (len(names) > 6))}. Choose a "
            "dump with --mqds or --hqds, and a topology with --root.",
            inferred=False,
        )
    if sources.queues == [] and census.totals.active_cp_slots != 0:
        yield Note(
            "empty_mqds",
            "mqds has no queue. If there were some, it is cut off: tar and scp copy a debugfs "
            "file as empty, so save it with cat.",
        )
    if sources.topology and (denied := sources.topology.denied):
        yield Note(
            "denied",
            f"No permission to read node {listed([str(node) for node in denied])} of the topology. "
            "A container may read only its own GPUs, so run this on the host.",
            inferred=False,
        )
    if sources.topology and any(gpu.node is None for gpu in census.gpus):
        yield Note(
            "unmatched",
            "A GPU in mqds has no node with its id, and may be listed twice. Save hqds too, or "
            "each node's gpu_id.",
            inferred=False,
        )


def about_gpu(gpu: GpuCensus) -> Iterator[Note]:
    counts = gpu.counts
    if gpu.stopped:
        yield Note("stopped", "The device is stopped, so hqds has no slots for it.", inferred=False)
    queues, room = counts.compute_queues or 0, (counts.cp_slots or 0) // (gpu.xcc_count or 1)
    if crowded := 0 < room < queues:
        yield Note(
            "oversubscribed",
            f"Oversubscribed: {queues} compute queues for {count(room, 'slot')} on each XCC. "
            "Those that are runnable take turns.",
        )
    if gpu.balance:
        yield from _reconcile(gpu, gpu.balance, crowded)
    if any(
        slot.priority != queue.priority
        for process in gpu.processes or ()
        for queue in process.queues
        for slot in queue.slots or ()
    ):
        yield Note("priority", "A queue's priority changed between the two dumps.")
    if counts.stale_cp_slots:
        yield Note(
            "stale",
            f"Stale: {count(counts.stale_cp_slots, 'slot')} with the address of a queue that has "
            "left. The active bit is clear, so a stale slot is free.",
        )
    if idle := [str(xcc.xcc) for xcc in gpu.xccs or () if not xcc.hiq_active]:
        yield Note(
            "hiq_inactive",
            f"The driver's own queue (HIQ) is not active on XCC {listed(idle)}. The GPU may be "
            "resetting, or be scheduled without one.",
        )


def _reconcile(gpu: GpuCensus, balance: Balance, crowded: bool) -> Iterator[Note]:
    if not balance.expected and not balance.unowned:
        return
    terms = {"- {} absent": balance.absent, "+ {} doubled": balance.doubled}
    terms["+ {} unowned"] = balance.unowned
    rest = "".join(f" {term.format(number)}" for term, number in terms.items() if number)
    yield Note(
        "unbalanced" if rest else "balanced",
        f"{count(gpu.counts.compute_queues or 0, 'compute queue')} x "
        f"{count(gpu.xcc_count or 0, 'XCC')}{rest} = "
        f"{count(gpu.counts.active_cp_slots or 0, 'active slot')}.",
    )
    if balance.absent:
        why = "It is suspended or evicted, waits for its process's turn,"
        if crowded:
            why = "It waits for its turn, is suspended or evicted,"
        yield Note(
            "absent",
            f"Absent: a queue has no slot on an XCC. {why} or the dumps are of different moments.",
        )
    if balance.doubled:
        yield Note(
            "doubled", "Doubled: a queue has two slots on an XCC. It moved while hqds was read."
        )
    if balance.unowned:
        yield Note(
            "unowned",
            "Unowned: an active slot matches no compute queue in mqds. The dumps are of different "
            "moments, or mqds is cut off between two queues; save both again, together.",
        )
