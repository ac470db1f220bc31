"""KFD's dumps in debugfs: `mqds` has the software queues, and `hqds` the hardware slots.

Neither has a length or an end mark, so a cut is told by a block, or a set of them, that is short.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from crosslane.errors import InputError

_ROW = re.compile(r"([0-9a-f]{8}):((?: [0-9a-f]{8}){1,8})")
_MQDS_HEADING = re.compile(
    r"process (?P<pid>[0-9]{1,10}) pasid \w+:"
    r"|(?P<kind>compute|sdma|diq|bad)(?: queue| \w+ queue type \d+)? on device"
    r" (?P<gpu>[0-9a-f]{1,8})"
)
_HQDS_HEADING = re.compile(
    r"node (?P<node>[0-9]{1,5}), gpu_id (?P<gpu>[0-9a-f]{1,8}):"
    r"|(?P<stopped>device is stopped)"
    r"|(?:inst (?P<xcc>[0-9]{1,2}), )?(?:(?P<hiq>hiq) on mec \d+ pipe \d+ queue \d+"
    r"|cp pipe (?P<pipe>[0-9]{1,2}), queue (?P<queue>[0-9]{1,2}))"
    r"|sdma engine (?P<engine>[0-9]{1,3}), rlc \d+"
)
_MQD_DWORDS = {"compute": 512, "diq": 512, "sdma": 128}
_HQD_DWORDS = 56
_HQD_IN_MQD = 128  # the dword at which a descriptor holds an image of the slot's registers


@dataclass(frozen=True)
class Registers:
    """What a slot holds, or what a descriptor would load into one."""

    descriptor: int  # the MQD's address
    active: bool
    pipe_priority: int
    priority: int
    ring: int

    @classmethod
    def of(cls, words: Sequence[int]) -> "Registers":
        ring = (words[8] | words[9] << 32) << 8
        return cls(words[0] | words[1] << 32, bool(words[2] & 1), words[5] & 3, words[6] & 15, ring)


@dataclass(frozen=True)
class SoftwareQueue:
    pid: int
    gpu_id: int
    kind: str  # compute, sdma, diq or unknown
    images: tuple[Registers, ...]  # a compute queue's, one for each XCC


@dataclass(frozen=True)
class HardwareSlot:
    xcc: int
    pipe: int
    queue: int
    registers: Registers


@dataclass
class HardwareNode:
    node: int
    gpu_id: int
    stopped: bool = False
    hiq_active: dict[int, bool] = field(default_factory=dict)  # by XCC
    slots: list[HardwareSlot] = field(default_factory=list)
    sdma: list[tuple[int, int]] = field(default_factory=list)  # each block's engine and dwords


@dataclass
class _Section:
    """A heading, and the rows under it."""

    line: int
    heading: re.Match[str]
    words: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the words at which offsets start again


def cut_off(name: str, sign: str) -> InputError:
    return InputError(f"{name} is cut off or damaged: {sign}; save it again, whole, with cat")


def parse_mqds(text: str, name: str) -> list[SoftwareQueue]:
    """The dump is empty when no process has opened a GPU."""
    queues: list[SoftwareQueue] = []
    pid, xccs = None, 1
    xccs_of: dict[int, int] = {}
    for section in _sections(text, name, _MQDS_HEADING):
        heading, words, at = section.heading, section.words, f"line {section.line}"
        if heading["pid"] and not words:
            pid, xccs = int(heading["pid"]), 1
            continue
        if pid is None or heading["pid"]:
            raise cut_off(name, f"a heading is missing near {at}")
        kind, gpu_id = heading["kind"], int(heading["gpu"], 16)
        if kind == "bad":  # a type that the driver cannot print
            queues.append(SoftwareQueue(pid, gpu_id, "unknown", ()))
            continue
        size, starts = _MQD_DWORDS[kind], section.starts
        if not words or len(words) % size or starts != list(range(0, len(words), size)):
            raise cut_off(name, f"the queue at {at} has {len(words)} dwords, not blocks of {size}")
        images: tuple[Registers, ...] = ()
        if kind == "compute":
            xccs = xccs_of.setdefault(gpu_id, len(starts))
            images = tuple(Registers.of(words[start + _HQD_IN_MQD :]) for start in starts)
        # The driver prints another kind once, or as often as the compute queue before it.
        if len(starts) != xccs and (images or len(starts) > 1):
            raise cut_off(name, f"the queue at {at} has {len(starts)} of {xccs} blocks")
        queues.append(SoftwareQueue(pid, gpu_id, kind, images))
    compute = [(q.pid, q.gpu_id, q.images[0].descriptor) for q in queues if q.images]
    if len(set(compute)) < len(compute):
        raise InputError(f"{name} lists a queue twice; save each dump to a file of its own")
    return queues


def parse_hqds(text: str, name: str) -> list[HardwareNode]:
    nodes: list[HardwareNode] = []
    for section in _sections(text, name, _HQDS_HEADING):
        heading, words, at = section.heading, section.words, f"line {section.line}"
        if heading["node"] and not words:
            nodes.append(HardwareNode(int(heading["node"]), int(heading["gpu"], 16)))
        elif heading["node"] or not nodes:
            raise cut_off(name, f"a heading is missing near {at}")
        elif heading["stopped"]:
            nodes[-1].stopped = True
        elif heading["engine"]:
            nodes[-1].sdma.append((int(heading["engine"]), len(words)))
        elif len(words) != _HQD_DWORDS:
            raise cut_off(name, f"the slot at {at} has {len(words)} of {_HQD_DWORDS} registers")
        else:
            xcc, registers = int(heading["xcc"] or 0), Registers.of(words)
            if heading["hiq"]:
                nodes[-1].hiq_active[xcc] = registers.active
            else:
                place = xcc, int(heading["pipe"]), int(heading["queue"])
                nodes[-1].slots.append(HardwareSlot(*place, registers))
    if not nodes:
        raise cut_off(name, "it is empty, as tar and scp leave a file of debugfs")
    if len({node.gpu_id for node in nodes}) < len(nodes):
        raise InputError(f"{name} lists a GPU twice; save each dump to a file of its own")
    for node in nodes:
        if not node.stopped and (sign := _incomplete(node)):
            raise cut_off(name, f"node {node.node} {sign}")
    return nodes


def _incomplete(node: HardwareNode) -> str | None:
    per_xcc = Counter(slot.xcc for slot in node.slots)
    if not node.sdma:
        return "ends before its SDMA engines"
    if per_xcc.keys() != node.hiq_active.keys() or len(set(per_xcc.values())) != 1:
        return "lacks some of an XCC's slots"
    per_engine = set(Counter(engine for engine, _ in node.sdma).values())
    # The size of these blocks depends on the chip. No engine has fewer than two.
    if len(per_engine) > 1 or per_engine == {1} or len({size for _, size in node.sdma}) > 1:
        return "ends within an SDMA engine"
    return None


def _sections(text: str, name: str, headings: re.Pattern[str]) -> Iterator[_Section]:
    """Lines before the first heading, such as a shell's prompt, are passed over."""
    section, stray = None, None
    lines = text.splitlines()
    for number, raw in enumerate(lines, 1):
        line = " ".join(raw.lower().split())
        if row := _ROW.fullmatch(line):
            if section is None:
                raise _foreign(name, f"line {number} has no heading above it")
            if not int(row[1], 16):
                section.starts.append(len(section.words))
            section.words.extend(int(word, 16) for word in row[2].split())
        elif heading := headings.fullmatch(line):
            if section:
                yield section
            section = _Section(number, heading)
        elif line and not line.startswith("weird: "):  # the driver's words for an empty entry
            stray = f"line {number} ({raw.strip()[:60]!r})"
            if section:
                raise cut_off(name, f"{stray} is not a whole heading or row")
    if section is None and stray:
        raise _foreign(name, f"it ends at {stray} with no heading")
    if text.endswith(" ") and not lines[-1].strip():
        raise cut_off(name, f"it ends within line {len(lines)}")
    if section:
        yield section


def _foreign(name: str, sign: str) -> InputError:
    return InputError(
        f"{name} is cut off, or is not this kind of dump: {sign}; save it again, as root, with cat"
    )
