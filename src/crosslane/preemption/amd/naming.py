"""The name of an AMD GPU's gate: the same for a server that asks HIP and a guest that asks KFD."""

import struct

_PREFIX = b"amd-pci:"


def gate_uuid(domain: int, bus: int, device: int) -> bytes:
    """Of a PCI address. HIP may not report its function, so a card's partitions share a gate."""
    return _PREFIX + struct.pack(">IBBxx", domain, bus, device)


def is_amd(uuid: bytes) -> bool:
    return uuid.startswith(_PREFIX)
