"""The report for people. A GPU has a column for each XCC, and eight fit in 80 columns."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from textwrap import TextWrapper

from crosslane.cli.queues.notes import Note, about_gpu, about_sources
from crosslane.cli.wording import count, printable
from crosslane.preemption.amd.census import Census, Counts, GpuCensus, Queue, Xcc
from crosslane.preemption.amd.sources import Sources

_KINDS = {"compute": "compute queue", "sdma": "SDMA queue", "diq": "DIQ", "unknown": "other queue"}
_PIPE_PRIORITIES = {0: "low", 1: "medium", 2: "high"}


def as_text(census: Census, sources: Sources) -> str:
    read = [f"{part:<10}{printable(str(path))}" for part, path in sources.paths.items() if path]
    totals = [
        _wrapped(f"Total: {_counts(census.totals)}", ""),
        *_notes(about_sources(census, sources), ""),
    ]
    body = [*("\n".join(_gpu(gpu)) for gpu in census.gpus), "\n".join(totals)]
    legend = []
    if any(gpu.xccs and gpu.counts.active_cp_slots for gpu in census.gpus):
        legend.append("A slot is PIPE.QUEUE. It is matched to its queue by their addresses.")
    if any("*" in part for part in body):
        legend.append("* is inferred, not read.")
    return "\n\n".join(filter(None, ["\n".join(read), *body, "\n".join(legend)]))


def _gpu(gpu: GpuCensus) -> Iterator[str]:
    facts = {
        "node": gpu.node is not None and f"node {gpu.node}",
        "target": gpu.target,
        "compute_units": gpu.compute_units and count(gpu.compute_units, "CU"),
        "xcc_count": gpu.xcc_count and count(gpu.xcc_count, "XCC"),
        "pci_address": gpu.pci_address,
    }
    known = [f"{text}{'*' * (name in gpu.inferred)}" for name, text in facts.items() if text]
    name = "of unknown id" if gpu.gpu_id is None else f"{gpu.gpu_id:x}"
    yield f"GPU {name}{'*' * ('gpu_id' in gpu.inferred)}: {', '.join(known)}".rstrip(": ")
    yield _wrapped(_counts(gpu.counts), "  ")
    xccs = gpu.xccs or []
    if xccs and (gpu.processes or gpu.counts.active_cp_slots):
        yield _row("  XCC", (xcc.xcc for xcc in xccs))
        yield _row("  active slots", (xcc.active_cp_slots for xcc in xccs))
        yield _row("  free slots", (xcc.free_cp_slots for xcc in xccs))
    for process in gpu.processes or ():
        kinds = Counter(queue.kind for queue in process.queues)
        held = ", ".join(count(number, _KINDS[kind]) for kind, number in kinds.items())
        yield _wrapped(f"Process {process.pid}: {held}", "  ")
        yield from _queues(process.queues, xccs)
    if gpu.unowned_queues:
        yield f"  Process unknown: {count(len(gpu.unowned_queues), 'compute queue')}*"
        yield from _queues(gpu.unowned_queues, xccs)
    yield from _notes(about_gpu(gpu), "  ")


def _counts(counts: Counts) -> str:
    parts = []
    if counts.compute_queues is not None:
        parts.append(count(counts.compute_queues, _KINDS["compute"]))
    if counts.sdma_queues:
        parts.append(count(counts.sdma_queues, _KINDS["sdma"]))
    if counts.active_cp_slots is not None:
        parts.append(f"{counts.active_cp_slots:,} of {counts.cp_slots:,} slots active")
        parts += [f"{counts.free_cp_slots:,} free", count(counts.active_hiq or 0, "active HIQ")]
    elif counts.cp_slots is not None:
        parts.append(count(counts.cp_slots, "slot") + "*" * ("cp_slots" in counts.inferred))
    return ", ".join(parts) or "queues and slots unknown"


def _queues(queues: Iterable[Queue], xccs: Sequence[Xcc]) -> Iterator[str]:
    for queue in queues:
        if queue.priority is None or queue.pipe_priority is None:
            continue
        pipe = _PIPE_PRIORITIES.get(queue.pipe_priority, queue.pipe_priority)
        cells = [
            "+".join(f"{s.pipe}.{s.queue}" for s in queue.slots or () if s.xcc == xcc.xcc) or "-"
            for xcc in xccs
        ]
        row = _row(f"    priority {queue.priority} ({pipe} pipe)", cells)
        yield row + " *" * ("slots" in queue.inferred)


def _row(label: str, cells: Iterable[object]) -> str:
    return (f"{label:<30}" + "".join(f" {cell!s:>4}" for cell in cells)).rstrip()


def _notes(notes: Iterable[Note], indent: str) -> Iterator[str]:
    return (_wrapped(note.text + "*" * note.inferred, indent) for note in notes)


def _wrapped(text: str, indent: str) -> str:
    """Paths and options are kept whole."""
    wrapper = TextWrapper(80, indent, indent + "  ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)
