"""Your own kernels, as candidates on the cuda back end. docs/kernels.md says how to write one."""

from collections.abc import Callable

from crosslane.backends.cuda.own import records as _records
from crosslane.backends.cuda.own.records import Choice
from crosslane.errors import DeviceError

__all__ = ["Choice", "check", "choices", "register"]


def register(op: str, kernel: Callable[..., object], *, name: str | None = None) -> None:
    """Offer `kernel` for "linear" or "conv" to the models that are loaded from now on.

    It is called as `kernel(out, x, weight, bias, activation)`, and fills `out` on the current
    stream or returns NotImplemented. At each shape it is checked, timed beside the built-in ones,
    and used if it is the fastest. It replaces one of the same `name`, by default the function's.
    """
    entry = _records.Kernel.of(op, kernel, name)
    _records.registered[op, entry.name] = entry


def check(
    op: str,
    kernel: Callable[..., object],
    *,
    device: str = "cuda",
    precision: str = "fp16",
    weight_shape: tuple[int, ...] | None = None,
) -> int:
    """Try `kernel` on ragged shapes with every activation. Return how many calls it passed.

    If it is wrong, or declines them all, a CrosslaneError says so. With `device="cpu"` it is given
    CPU tensors. `weight_shape` adds calls with a weight of that shape.
    """
    entry = _records.Kernel.of(op, kernel)
    try:
        from crosslane.backends.cuda.own.alone import check_alone
    except ModuleNotFoundError as error:
        raise DeviceError(
            f'checking a kernel needs {error.name}; run: pip install ".[cuda]"'
        ) from error
    return check_alone(entry, device, precision, weight_shape)


def choices() -> list[Choice]:
    """The latest outcome at each shape that a registered kernel has been offered."""
    return list(_records.choices.values())
