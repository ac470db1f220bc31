"""The calls of a Model that is an ONNX graph."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from crosslane.engine.arguments import Priority
from crosslane.engine.waiting import blocking
from crosslane.errors import InputError
from crosslane.program import Floats


class Running:
    async def arun(
        self,
        inputs: Mapping[str, ArrayLike],
        *,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> dict[str, Floats]:
        """Run an ONNX graph on an array for each of its inputs, with the batch on the first axis.

        Returns a float32 array for each of its outputs, by name.
        """
        return await self._run(inputs, timeout, priority)

    run = blocking(arun)

    async def _run(self, inputs: object, timeout: object, priority: object) -> dict[str, Floats]:
        raise InputError(
            f"{self!r} cannot run arrays: it is not an ONNX graph; use it to embed, rerank, "
            "classify or generate, or load a .onnx file"
        )
