"""The list of devices, for people and for programs."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from crosslane.backends import Device


def as_json(devices: Sequence[Device]) -> str:
    return json.dumps([{**asdict(d), "usable": d.problem is None} for d in devices], indent=2)


def as_text(devices: Sequence[Device]) -> str:
    """A paragraph for each, since a table of this much would not fit in 80 columns."""
    return "\n\n".join(map(_describe, devices))


def _describe(device: Device) -> str:
    facts = {
        "unusable": device.problem,
        "matrix units": device.matrix_units if device.precisions else None,
        "precisions": ", ".join(device.precisions),
        "memory": device.memory_bytes and f"{device.memory_bytes / 2**30:.1f} GiB",
        "NUMA nodes": ", ".join(map(str, device.numa_nodes)),
        "threads": device.threads,
    }
    lines = [f"  {name:<14}{value}" for name, value in facts.items() if value]
    return "\n".join([f"{device.name}: {device.model}", *lines])
