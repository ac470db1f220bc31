"""The persistent kernel's source for one model, and its arrays. Nothing here needs a real GPU.

Layers repeat, so the kernel has each distinct call once, and walks a table of phases.
"""

import ctypes
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from crosslane.backends.cuda.memory import aligned
from crosslane.backends.cuda.paging import StepBucket
from crosslane.backends.cuda.persistent.phases import Array, Phase, UnsuitedError
from crosslane.backends.cuda.staging import Bucket
from crosslane.program import PAGE_TOKENS
from crosslane.program.arena import plan_arena

HEADERS = Path(__file__).with_name("kernel")
MOST_TOKENS, MOST_STEP_TOKENS = 64, 2
THREADS = 384

_FEWEST_SLOTS, _MOST_SLOTS = 6, 32
_BYTES_IN_FLIGHT = 2**15  # of weights, to one SM
_MOST_IN_TILE = 2**14  # numbers of the residual stream, which are all in one block's registers
_POINTERS = "out", "normed", "cache", "x", "weight", "bias", "gate", "residual", "gain", "shift"
_PLACES = "tokens", "offsets", "tiles", "tiles_stride", "slots", "picks", "pages"


class _Phase(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("kind", "ends_stage", "columns", "depth")),
        *((name, ctypes.c_void_p) for name in _POINTERS),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("phases", "barrier", "fields")),
        *((name, ctypes.c_void_p * 2) for name in ("sources", "sinks")),
        *((name, ctypes.c_void_p) for name in ("ring", "wanted_until", "online_launches")),
        *((name, ctypes.c_int) for name in ("phase_count", "stage_count", "rows", "field_words")),
        *((name, ctypes.c_int) for name in _PLACES),
    )


def new_barrier(device: torch.device) -> Tensor:
    return torch.zeros(96, dtype=torch.int32, device=device)


class Source:
    def __init__(
        self, phases: Sequence[Phase], dtype: torch.dtype, paged: bool, most_shared: int
    ) -> None:
        """`most_shared` is the bytes of shared memory that a block may have."""
        self.phases, self.calls = phases, list(dict.fromkeys(phase.call for phase in phases))
        self.most_tokens = MOST_STEP_TOKENS if paged else MOST_TOKENS
        self.tile_rows = rows = min(16, self.most_tokens)
        matrices = [phase.fetched for phase in phases if phase.fetched is not None]
        self.narrowest = min(len(matrix) for matrix in matrices)
        gains = (phase.arrays["gain"] for phase in phases if "Normed" in phase.call)
        normed = max((len(gain) for gain in gains if isinstance(gain, Tensor)), default=32)
        slot_depth = min(matrix.shape[1] for matrix in matrices)
        if slot_depth > 768:  # a worker has four slots, and their rows, in its registers
            slot_depth = 1024 if paged else 512
        slot_depth += slot_depth % 64
        input_bytes = rows * (2 * normed + 64)
        fixed, slot = input_bytes + 1024 * rows + 512, 16 * slot_depth + 528
        slots = min(_MOST_SLOTS, (most_shared - fixed) // slot)
        if slots < _FEWEST_SLOTS or rows * normed > _MOST_IN_TILE:
            raise UnsuitedError("rows that are too wide for one block")
        self.shared_bytes = fixed + slots * slot
        self._constants = {
            "kBf16": int(dtype == torch.bfloat16),
            "kRows": rows,
            "kSlots": slots,
            "kSlotDepth": slot_depth,
            "kInputBytes": input_bytes,
            "kInFlight": min(slots, _BYTES_IN_FLIGHT // (16 * slot_depth)),
            "kSharedBytes": self.shared_bytes,
            "kPageTokens": PAGE_TOKENS,
        }

    def text(self, resident: bool) -> str:
        constants = self._constants | {"kResident": int(resident)}
        return "\n".join(
            [
                *(f"constexpr int {name} = {value};" for name, value in constants.items()),
                "#include <entry.cuh>",
                f"static_assert(sizeof(Phase) == {ctypes.sizeof(_Phase)});",
                f"static_assert(sizeof(Arguments) == {ctypes.sizeof(Arguments)});",
                "DEVICE void run_phase(Pass& pass, const Phase& phase) {",
                "  switch (phase.kind) {",
                *(
                    f"    case {i}: return {call}(pass, phase);"
                    for i, call in enumerate(self.calls)
                ),
                "  }",
                "}",
            ]
        )

    @cached_property
    def digest(self) -> str:
        """Of all that its speed depends on."""
        headers = [path.read_text() for path in sorted(HEADERS.glob("*.cuh"))]
        return sha256(repr((headers, self.text(False), len(self.phases))).encode()).hexdigest()[:16]


class Workspace:
    """What one kernel at a time reads and writes, beside the weights and the ports."""

    def __init__(self, source: Source, device: torch.device) -> None:
        phases = source.phases
        stages: list[list[Array]] = []
        for phase in phases:
            if phase.waits:
                stages.append([])
            stages[-1] += (each for each in phase.arrays.values() if isinstance(each, Array))
        sizes = {a: aligned(source.most_tokens * a.row_bytes) for stage in stages for a in stage}
        offsets, size = plan_arena(stages, sizes)
        self._arena = torch.zeros(size, dtype=torch.uint8, device=device)
        self._barrier = new_barrier(device)
        self._fields = torch.zeros(Bucket(MOST_TOKENS).size, dtype=torch.int32, device=device)

        table = (_Phase * len(phases))()
        for entry, phase, following in zip(table, phases, [*phases[1:], None], strict=True):
            entry.kind = source.calls.index(phase.call)
            entry.ends_stage = following is not None and following.waits
            for name, array in phase.arrays.items():
                if isinstance(array, Array):
                    setattr(entry, name, self._arena.data_ptr() + offsets[array])
                elif array is not None:
                    setattr(entry, name, array.data_ptr())
            if phase.fetched is not None:
                entry.weight = phase.fetched.data_ptr()
                entry.columns, entry.depth = phase.fetched.shape
        self._table = torch.frombuffer(bytearray(table), dtype=torch.uint8).to(device)
        self._counts = len(phases), len(stages)

    def arguments(self, bucket: Bucket, *ends: tuple[Tensor, Tensor]) -> Arguments:
        """`ends` are the source and the sink of each port."""
        found = Arguments(self._table.data_ptr(), self._barrier.data_ptr(), self._fields.data_ptr())
        found.phase_count, found.stage_count = self._counts
        found.rows, found.field_words = bucket.tokens, bucket.size
        for port, (source, sink) in enumerate(ends):
            found.sources[port], found.sinks[port] = source.data_ptr(), sink.data_ptr()
        if isinstance(bucket, StepBucket):  # it is read where it arrives
            found.fields, found.field_words = found.sources[0], 0
        fields = bucket.fields(torch.empty(bucket.size, device="meta"))
        for name, field in vars(fields).items():
            if name in _PLACES:
                setattr(found, name, field.storage_offset())
        found.tiles_stride = fields.tiles.stride(0)
        return found
