"""A checkpoint's JSON files, read so that any fault names the file and the key."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from crosslane.errors import CheckpointError

T = TypeVar("T")

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte order mark says: people edit these files by hand."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; check the file") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path, kind: type[T]) -> T:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}); correct it, or download the model again"
        ) from error
    if not isinstance(value, kind):
        raise CheckpointError(f"{path} must hold {_KINDS[kind]}; download the model again")
    return value


@dataclass(frozen=True)
class Settings:
    """A JSON object. A key that is null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """A file that is not there has no settings."""
        return cls(Path(), {}) if path is None else cls(path, read_json(path, dict))

    def get(self, key: str, default: T) -> T:
        """The value, which must be of the default's type."""
        return default if self.values.get(key) is None else self.require(key, type(default))

    def require(self, key: str, kind: type[T]) -> T:
        value = self.values.get(key)
        if value is None:
            raise self.error(f"{key} is missing; set it to {_KINDS[kind]}")
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        elif kind is float and type(value) is int and value.bit_length() < 64:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"{key} is {reprlib.repr(value)}; set it to {_KINDS[kind]}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """A whole number from 1."""
        value = self.require(key, int) if default is None else self.get(key, default)
        if value < 1:
            raise self.error(f"{key} is {value}; set it to 1 or more")
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        name = self.require(key, str) if default is None else self.get(key, default)
        if name not in options:
            raise self.unsupported(key, name, ", ".join(options))
        return options[name]

    def expect(self, key: str, only: object) -> None:
        """Refuse a setting that would change the results in a way that we do not follow."""
        if self.values.get(key) not in (None, only):
            raise self.unsupported(key, self.values[key], json.dumps(only))

    def section(self, key: str) -> Self:
        return type(self)(self.path, self.get(key, {}))

    def unsupported(self, what: str, value: object, supported: str) -> CheckpointError:
        return self.error(f"{what} {value!r} is not supported; use a model with {supported}")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}")
