"""What a guest needs from its machine: our library, CUPTI, and a program's environment."""

import logging
import os
import shutil
import sys
from pathlib import Path

from crosslane.preemption import _gate

GUEST_VARIABLE = "CROSSLANE_GUEST"
STARTED_AS_GUEST = os.environ.get(GUEST_VARIABLE) == "1"
UNGATED = "this program's GPU work will not yield to online queries"

_LIBRARY = "libcrosslane_guest.so"
_INJECTION = "CUDA_INJECTION64_PATH"
_CUPTI = "libcupti.so.1[23]"
_XLA_GRAPHS = "--xla_gpu_enable_command_buffer"


def library_path() -> Path:
    """The copy that the driver loads, which may be from another installation than this one."""
    injected = Path(os.environ.get(_INJECTION, ""))
    if injected.name == _LIBRARY and injected.is_file():
        return injected
    # An editable install keeps compiled files apart from the sources.
    return Path(_gate.__file__).absolute().with_name(_LIBRARY)


def cupti_paths(program: str | None = None) -> str:
    """Copies of CUPTI that the loader would not find, best first, joined by colons."""
    packages = [Path(folder) for folder in sys.path if folder]
    if program and (file := shutil.which(program)):  # it may belong to another environment
        packages[:0] = Path(file).absolute().parent.parent.glob("lib/python3*/site-packages")
    places = [(folder, f"nvidia/*/lib/{_CUPTI}") for folder in packages]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    places += [(toolkit / folder, _CUPTI) for folder in ("extras/CUPTI/lib64", "lib64", "lib")]
    found = (
        str(path.absolute())
        for folder, pattern in places
        for path in sorted(folder.glob(pattern), key=lambda path: path.name, reverse=True)
    )
    return ":".join(dict.fromkeys(found))


def has_gpu() -> bool:
    """Told from the device files, since asking the driver would initialise it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*"))


def environment_for(program: str) -> dict[str, str]:
    """This process's environment, with what makes `program` and its children guests."""
    environment = {**os.environ, GUEST_VARIABLE: "1"}
    other = environment.get(_INJECTION)
    if other and Path(other).name != _LIBRARY:
        logging.getLogger("crosslane").warning(
            "%s: another tool has set %s to %s; run without that tool", UNGATED, _INJECTION, other
        )
        return environment
    environment[_INJECTION] = str(library_path())
    environment["CROSSLANE_CUPTI_PATHS"] = cupti_paths(program)
    environment["XLA_FLAGS"] = _without_graphs(environment.get("XLA_FLAGS", ""))
    return environment


def _without_graphs(flags: str) -> str:
    """XLA would batch its launches into CUDA graphs, which yield only between replays."""
    names_a_file = flags.strip() and not flags.lstrip().startswith("-")
    if names_a_file or f"{_XLA_GRAPHS}=" in flags:
        return flags
    return f"{flags} {_XLA_GRAPHS}=".lstrip()
