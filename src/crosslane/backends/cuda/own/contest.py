"""Users' kernels against the built-in winner of each shape.

They are checked and timed anew for each model, and their results never reach the choices on disk.
So an edit to a kernel cannot go unseen, whatever file it is in, and no other process is affected.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from crosslane.backends.cuda.kernels.launch import confined
from crosslane.backends.cuda.kernels.operands import Candidate, Tunable
from crosslane.backends.cuda.own.calls import DeclinedError, Operands, Own, describe, op_of
from crosslane.backends.cuda.own.checking import RejectedError, check, check_ragged, rejection
from crosslane.backends.cuda.own.records import Choice, Kernel, choices, registered
from crosslane.backends.cuda.steps import Choose
from crosslane.backends.cuda.streams import setup_stream
from crosslane.backends.cuda.tuning import (
    MAX_WORKSPACE,
    time_launch,
    workspace_of,
)

log = logging.getLogger("crosslane")


class Contest:
    """That of one model, among the kernels that were registered when it was loaded."""

    def __init__(self) -> None:
        self._kernels = list(registered.values())
        self._tried: set[tuple[object, ...]] = set()  # on the ragged shapes
        self._rejected: dict[Kernel, str] = {}
        self._winners: dict[str, Candidate] = {}

    def choose(self, among_built_in: Choose, o: Tunable) -> Candidate:
        assert isinstance(o, Operands)
        built_in = among_built_in(o)
        entered = [kernel for kernel in self._kernels if kernel.op == op_of(o)]
        if not entered:
            return built_in
        with _aside(o.x.device) as processors:
            shape = describe(o) + (f" on {processors} SMs" if processors else "")
            if shape not in self._winners:
                self._winners[shape] = self._hold(shape, o, built_in, entered)
        return self._winners[shape]

    def _hold(
        self, shape: str, o: Operands, built_in: Candidate, entered: list[Kernel]
    ) -> Candidate:
        ours = f"built-in {built_in}"
        candidates, times, left_out = {ours: built_in}, {}, {}
        for kernel in entered:
            try:
                if kernel not in self._rejected:
                    trial, times[kernel.name] = self._time(kernel, o)
                    candidates[kernel.name] = Own(kernel)
            except DeclinedError as reason:
                left_out[kernel.name] = f"declined: {reason}"
            except RejectedError as error:
                log.warning("the kernel %s is rejected: %s", kernel.name, error)
                self._rejected[kernel] = str(error)
            if kernel in self._rejected:
                left_out[kernel.name] = f"rejected: {self._rejected[kernel]}"
        if times:  # first, so that it wins a tie
            times = {ours: 1000 * time_launch(built_in.bind(trial)), **times}
        chosen, device = min(times, key=times.__getitem__, default=ours), str(o.x.device)
        choices[device, shape] = choice = Choice(device, shape, chosen, times, left_out)
        log.info("%s", choice)
        return candidates[chosen]

    def _time(self, kernel: Kernel, o: Operands) -> tuple[Operands, float]:
        """The operands that it has passed on, and its microseconds."""
        device = o.x.device
        Own(kernel).bind(o)  # which may decline
        if (kind := (kernel, o.x.dtype, o.activation)) not in self._tried:
            check_ragged(kernel, device, o.x.dtype, o.activation)
            self._tried.add(kind)
        trial = check(kernel, o, device)
        launch = Own(kernel).bind(trial)
        try:
            if (borrowed := workspace_of(launch)) > MAX_WORKSPACE:
                raise DeclinedError(
                    f"it allocates {borrowed >> 20} MiB a call, more than {MAX_WORKSPACE >> 20}"
                )
            return trial, 1000 * time_launch(launch)
        except DeclinedError:
            raise
        except Exception as error:
            raise rejection(kernel, o, device, error) from error


@contextmanager
def _aside(device: torch.device) -> Iterator[int | None]:
    """On the stream for tuning. It gives the number of SMs there, unless that is all of them."""
    torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(stream := setup_stream(device)):
        yield confined.get(stream.cuda_stream)
