"""Loading an ONNX graph."""

import os
from collections.abc import Callable
from pathlib import Path

from crosslane.engine.deployment import Deployment
from crosslane.engine.graphs.model import GraphModel
from crosslane.errors import CheckpointError, InputError
from crosslane.program import Program


def open_graph(
    path: str | os.PathLike[str],
    revision: str | None,
    quantize: str | None,
    deployed: Callable[[str, Program], Deployment],
) -> GraphModel:
    name = os.fspath(path)
    for option, value in {"revision": revision, "quantize": quantize}.items():
        if value is not None:
            raise InputError(f"{option} is not for ONNX files, such as {name}; leave it out")
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise CheckpointError(
            f"cannot load {name}: an ONNX file needs the onnx package ({error}); "
            'install the onnx extra, as in pip install ".[onnx]"'
        ) from None
    from crosslane.architectures.graph.importing import import_graph
    from crosslane.checkpoints.graph import read_graph

    imported = import_graph(read_graph(Path(os.path.expanduser(name))))  # noqa: PTH111
    return GraphModel(deployed(name, imported.program), imported)
