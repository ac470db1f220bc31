"""This process's gates: one for each device, whatever the number of models."""

import logging

from crosslane.preemption._gate import Gate, gate_path
from crosslane.preemption.amd.guest import watcher
from crosslane.preemption.amd.naming import is_amd
from crosslane.preemption.guest_setup import STARTED_AS_GUEST

DEFAULT_FLOOR = 0.1

_gates: dict[str, Gate] = {}
_floor = DEFAULT_FLOOR
# On AMD a guest is suspended whole. If it raised the gate, as in warming up, it would stop itself.
_never_raised: set[str] = set()


def gate_of(device: str, uuid: bytes | None = None) -> Gate:
    """A GPU has a `uuid`, by which all of this user's processes find the same gate."""
    if device not in _gates:
        if uuid is not None and is_amd(uuid):
            if STARTED_AS_GUEST:
                _never_raised.add(device)
            else:
                watcher.spare(uuid)
        _gates.setdefault(device, _open(uuid)).floor = _floor_of(device)
    return _gates[device]


def set_floor(floor: float) -> None:
    global _floor
    _floor = floor
    for device, gate in list(_gates.items()):
        gate.floor = _floor_of(device)


def _floor_of(device: str) -> float:
    return 1 if device in _never_raised else _floor


def _open(uuid: bytes | None) -> Gate:
    if uuid is not None:
        try:
            gate = Gate(gate_path(uuid))
        except RuntimeError as error:
            logging.getLogger("crosslane").warning("other processes will not yield: %s", error)
        else:
            gate.serve()
            return gate
    return Gate("")
