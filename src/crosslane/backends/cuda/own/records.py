"""The kernels that this process has registered, and what became of them. None of it is stored."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from crosslane.errors import InputError

ARGUMENTS = ("out", "x", "weight", "bias", "activation")
OPTIONS = {"linear": ("residual",), "conv": ("residual", "stride", "padding", "dilation", "groups")}


@dataclass(frozen=True, eq=False)
class Kernel:
    op: str
    name: str
    function: Callable[..., object]

    @classmethod
    def of(cls, op: str, function: Callable[..., object], name: str | None = None) -> "Kernel":
        if not isinstance(op, str) or op not in OPTIONS:
            raise InputError(
                f"there is no op {op!r} to give a kernel for; use {', '.join(OPTIONS)}"
            )
        if name is not None and not (isinstance(name, str) and name):
            raise InputError(f"a kernel's name must be a string that is not empty, not {name!r}")
        if name is None and hasattr(function, "__qualname__"):
            name = f"{function.__module__}.{function.__qualname__}"
        kernel = cls(op, name or repr(function), function)
        try:
            inspect.signature(function).bind(*ARGUMENTS, **dict.fromkeys(kernel.options))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{kernel.name} cannot be a kernel for {op}: {error}; it must be a function of "
                f"({', '.join(ARGUMENTS)}), and may also take {', '.join(OPTIONS[op])}"
            ) from None
        return kernel

    @cached_property
    def options(self) -> tuple[str, ...]:
        """Those that it names. A `**rest` names none, so that adding an option breaks no kernel."""
        parameters = inspect.signature(self.function).parameters
        return tuple(option for option in OPTIONS[self.op] if option in parameters)


@dataclass(frozen=True)
class Choice:
    """Which kernel does one op at one shape, and why."""

    device: str
    shape: str
    chosen: str
    microseconds: dict[str, float]  # of the best built-in kernel, and of yours that passed
    left_out: dict[str, str]  # the rest of yours, each with "declined" or "rejected" and the cause

    def __str__(self) -> str:
        times = {name: f"{time:.1f} us" for name, time in self.microseconds.items()}
        lines = [f"  {name}: {fate}" for name, fate in (times | self.left_out).items()]
        return "\n".join([f"{self.shape} on {self.device}: chose {self.chosen}", *lines])


registered: dict[tuple[str, str], Kernel] = {}  # by op and name
choices: dict[tuple[str, str], Choice] = {}  # by device and shape
