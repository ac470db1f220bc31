"""The Model that `load` gives for an ONNX graph."""

from functools import partial
from typing import NoReturn

from crosslane.architectures.graph.imported import Imported
from crosslane.engine import tracing
from crosslane.engine.deployment import Deployment
from crosslane.engine.feeding import feed_slices
from crosslane.engine.graphs.arrays import Ports
from crosslane.engine.model import Model
from crosslane.errors import CrosslaneError, InputError
from crosslane.program import Floats

_BRIEF = 2**16  # numbers. Copying more would hold up an event loop.
_SLICE = 2**22  # numbers that are copied at once, or one batch if that is more
_MOST_BATCHES = 8  # in a slice


class GraphModel(Model):
    """It has Ports in place of an encoder's Interface."""

    def __init__(self, deployment: Deployment, imported: Imported) -> None:
        self._deployment, self._account, self._closed = deployment, imported.account, False
        self._ports = Ports(deployment.name, self.precision, imported)
        output = imported.program.output
        self._widest = max(self._ports.item_size, output.pixels * output.width)

    @property
    def max_length(self) -> int:
        """The tokens that each sample counts as."""
        return self._deployment.lanes[0].max_length

    @property
    def dimensions(self) -> None:
        return None

    @property
    def labels(self) -> tuple[str, ...]:
        return ()

    @property
    def prompts(self) -> dict[str, str]:
        return {}

    def __repr__(self) -> str:
        name = self._deployment.name
        return f"<crosslane.Model {name} on {self.device} in {self.precision}: {self._ports}>"

    async def _run(self, inputs: object, timeout: object, priority: object) -> dict[str, Floats]:
        if self._closed:
            raise CrosslaneError("the model is closed; load it again")
        call, ports = self._call(priority, timeout), self._ports
        arrays, count = ports.checked(inputs)
        outputs, done, deployment = ports.empty_outputs(count), 0, call.deployment

        def receive(rows: Floats) -> None:
            nonlocal done
            ports.deliver(rows, outputs, done)
            done += len(rows)

        full = max(min(deployment.max_tokens // self.max_length, deployment.max_sequences), 1)
        is_brief = count * self._widest <= _BRIEF
        if is_brief and 0 < count <= full and not deployment.is_offline and not tracing.current:
            receive(await call.ask(ports.pack(arrays, 0, count)))
        elif count:
            step = full * min(max(_SLICE // (full * self._widest), 1), _MOST_BATCHES)
            stops = [*range(step, count, step), count]
            with call:
                await feed_slices(call, stops, partial(ports.pack, arrays), receive, is_brief)
        return outputs

    def _require(self, task: str) -> NoReturn:
        raise InputError(
            f"{self._deployment.name} cannot {task}: it is an ONNX graph; give it arrays with run, "
            "or load another model"
        )

    def _generator_for(self, task: str) -> NoReturn:
        self._require(task)
