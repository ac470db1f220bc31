"""Writes KFD's topology and dumps for a made-up machine, as the driver would print them."""

from dataclasses import dataclass, field
from itertools import product


@dataclass
class Card:
    node: int = 2
    gpu_id: int = 0xA1B2
    xccs: int = 2
    pipes: int = 2
    per_pipe: int = 2
    engines: int = 2
    stopped: bool = False
    loaded: dict = field(default_factory=dict)  # (xcc, pipe, queue): its registers

    def places(self, xcc):
        return list(product([xcc], range(self.pipes), range(2, 2 + self.per_pipe)))

    def load(self, work, xccs=None, active=True):
        """Into the first unused slot of each XCC."""
        places = []
        for xcc in range(self.xccs) if xccs is None else xccs:
            places.append(next(p for p in self.places(xcc) if p not in self.loaded))
            self.loaded[places[-1]] = work.registers(xcc, active)
        return places


@dataclass
class Work:
    """A software queue. `number` sets its addresses."""

    card: Card
    number: int
    pid: int = 100
    priority: int = 7
    kind: str = "Compute"
    ring: int = 0x7F12_0000_0000

    def registers(self, xcc, active=True):
        descriptor = (self.number + 1 << 32) + 0x3000 * xcc
        ring = self.ring + 0x1000 * self.number >> 8
        pipe_priority = (self.priority > 6) + (self.priority > 10)
        words = [descriptor & 0xFFFFFFFF, descriptor >> 32, int(active), 0x303, 0x5301]
        words += [pipe_priority, self.priority, 0x111, ring & 0xFFFFFFFF, ring >> 32]
        return words + [0] * 46


def _rows(words, start=0):
    return "".join(
        f"    {start + 4 * at:08x}:" + "".join(f" {w:08x}" for w in words[at : at + 8]) + "\n"
        for at in range(0, len(words), 8)
    )


def mqds(works, dkms=False):
    text = ""
    for pid in dict.fromkeys(work.pid for work in works):
        text += f"Process {pid} PASID {pid if dkms else '0x8001'}:\n"
        blocks = 1  # the driver does not reset this for an SDMA queue
        for work in (work for work in works if work.pid == pid):
            text += f"  {work.kind} queue on device {work.card.gpu_id:x}\n"
            if work.kind == "SDMA":
                text += _rows([1] * 128) * blocks
                continue
            blocks = work.card.xccs
            for xcc in range(blocks):
                text += _rows([0xC0310800] + [0] * 127 + work.registers(xcc) + [0] * 328)
    return text


def hqds(cards):
    text = ""
    for card in cards:
        text += f"Node {card.node}, gpu_id {card.gpu_id:x}:\n"
        if card.stopped:
            text += " Device is stopped\n"
            continue
        for xcc in range(card.xccs):
            start = 0xC914 + 0xC0000 * xcc
            text += f"   Inst {xcc}, HIQ on MEC 2 Pipe 0 Queue 0\n"
            text += _rows([0x5000, 0, 1] + [0] * 53, start)
            for place in card.places(xcc):
                text += " Inst {},  CP Pipe {}, Queue {}\n".format(*place)
                text += _rows(card.loaded.get(place, [0] * 56), start)
        for engine, queue in product(range(card.engines), range(2)):
            text += f"  SDMA Engine {engine}, RLC {queue}\n"
            for run, size in enumerate([19, 6, 7, 12]):  # a gap in the addresses starts a row
                text += _rows([1] * size, 0x4C00 + 0x100 * run)
    return text


def write_topology(nodes, cards, ids=True):
    """With a CPU as node 0."""
    everything = {0: (0, {"cpu_cores_count": 8, "simd_count": 0})}
    for card in cards:
        everything[card.node] = (
            card.gpu_id,
            {
                "cpu_cores_count": 0,
                "simd_count": 152 * card.xccs,
                "simd_per_cu": 4,
                "gfx_target_version": 90402,
                "location_id": 0xC100 + card.node,
                "domain": 1,
                "num_sdma_engines": card.engines,
                "num_sdma_xgmi_engines": 0,
                "num_sdma_queues_per_engine": 2,
                "num_cp_queues": card.pipes * card.per_pipe,
                "num_xcc": card.xccs,
            },
        )
    for node, (gpu_id, facts) in everything.items():
        (folder := nodes / str(node)).mkdir(parents=True)
        lines = "".join(f"{name} {value}\n" for name, value in facts.items())
        (folder / "properties").write_text(lines + "max_engine_clk_ccompute 3000\n")
        if ids:
            (folder / "gpu_id").write_text(f"{gpu_id}\n")


def save(folder, cards, works, dumps=".", nodes="topology/nodes"):
    (folder / dumps).mkdir(parents=True, exist_ok=True)
    (folder / dumps / "mqds").write_text(mqds(works))
    (folder / dumps / "hqds").write_text(hqds(cards))
    if nodes:
        write_topology(folder / nodes, cards)
    return folder
