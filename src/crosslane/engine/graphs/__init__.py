"""Running ONNX graphs."""

import os


def is_graph(name_or_path: object) -> bool:
    """A folder is a checkpoint, whatever its name."""
    if not isinstance(name_or_path, str | os.PathLike):
        return False
    path = os.path.expanduser(os.fsdecode(name_or_path))  # noqa: PTH111
    return path.lower().endswith(".onnx") and not os.path.isdir(path)  # noqa: PTH112
