"""The errors that we raise. A message names the thing, the cause and the way out."""


class CrosslaneError(Exception):
    """The base of every error that crosslane raises."""


class CheckpointError(CrosslaneError):
    """A model cannot be found, read or understood."""


class DeviceError(CrosslaneError):
    """A device is absent, unusable, out of memory, or cannot do what was asked of it."""


class InputError(CrosslaneError, ValueError):
    """A text, a file or an option is at fault."""


class TextError(InputError):
    """One text of a call is at fault. `index` lets a caller say where that text came from."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return f"text {self.index} {self.reason}"


class OverloadError(CrosslaneError):
    """A model's queue is full. Nothing of the call has run, so it is safe to try again."""


class DeadlineError(CrosslaneError, TimeoutError):
    """A call was not answered within its timeout. What was left of its work is dropped."""


class OutputError(CrosslaneError):
    """A result cannot be written."""


class NumericalError(TextError):
    """The model gave NaN or infinity for one text."""


class ImageError(TextError):
    """One image of a call is at fault. `name` is its path, if it has one."""

    def __init__(self, index: int, reason: str, name: str = "") -> None:
        super().__init__(index, reason)
        self.name = name

    def __str__(self) -> str:
        return f"image {self.index} {f'({self.name}) ' if self.name else ''}{self.reason}"


class NumericalImageError(ImageError, NumericalError):
    """The model gave NaN or infinity for one image."""
