"""This process's gates: one for each device, whatever the number of models."""

import logging

from crosslane.preemption._gate import Gate, gate_path

DEFAULT_FLOOR = 0.1

_gates: dict[str, Gate] = {}
_floor = DEFAULT_FLOOR


def gate_of(device: str, uuid: bytes | None = None) -> Gate:
    """A GPU has a `uuid`, by which all of this user's processes find the same gate."""
    if device not in _gates:
        _gates.setdefault(device, _open(uuid)).floor = _floor
    return _gates[device]


def set_floor(floor: float) -> None:
    global _floor
    _floor = floor
    for gate in list(_gates.values()):
        gate.floor = floor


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
