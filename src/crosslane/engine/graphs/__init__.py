"""Running ONNX graphs."""

import os


def is_graph(name_or_path: object) -> bool:
    is_path = isinstance(name_or_path, str | os.PathLike)
    return is_path and str(name_or_path).lower().endswith(".onnx")
