"""The `gguf` package's reader, made safe for a file that lies and quick for a long vocabulary.

    "GGUF" version:u32 tensors:u64 keys:u64
    for each key      name:string type:u32 value
    for each tensor   name:string rank:u32 sizes:u64[rank] type:u32 offset:u64
    padding, then the tensors' data

A string is its length, a u64, and then UTF-8. An array is a type, a u64 count, and the items.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

# Each is several times what the largest real file needs.
MAX_BYTES = 2**26
MAX_KEYS = 2**12
MAX_TENSORS = 2**14
MAX_ITEMS = 2**21

LENGTH = struct.Struct("<Q")


class Damage(ValueError):
    """What is wrong with a file, in words that can follow its name."""


@dataclass(frozen=True, repr=False)
class Array:
    """Where an array's items lie. They are most of a header, so they are read only on request."""

    item: type[np.generic] | None  # None for strings
    count: int
    start: int
    stop: int

    def __repr__(self) -> str:
        return f"a list of {self.count}"


@dataclass(frozen=True)
class Tensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order, which is the file's reversed
    start: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.row_bytes


def read_header(stream: BinaryIO, size: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys' values and the tensors' places, in a file of `size` bytes."""
    _check_opening(stream.read(24))
    try:
        reader = _Reader(stream, size)
        values = {name: reader.value(field) for name, field in reader.fields.items()}
    except Damage:
        raise
    except UnicodeDecodeError as error:
        raise Damage("is damaged: its header has text that is not UTF-8") from error
    except (ValueError, KeyError) as error:  # the package's own checks
        raise Damage(f"is damaged: {str(error.args[0])[:200]!r}") from error
    return values, reader.places


def _check_opening(opening: bytes) -> None:
    if opening.startswith(b"version https://git-lfs"):
        raise Damage("is a Git LFS pointer, which `git lfs pull` replaces with the model")
    if not b"GGUF".startswith(opening[:4]):
        raise Damage("is not a GGUF file")
    if len(opening) < 24:
        raise Damage(f"is cut off: it has {len(opening)} bytes")
    version, tensors, keys = struct.unpack_from("<IQQ", opening, 4)
    if version in (2 << 24, 3 << 24):
        raise Damage("is big-endian, and only little-endian GGUF is supported")
    if version not in (2, 3):
        raise Damage(f"is GGUF version {version}, and only 2 and 3 are supported")
    _limit(tensors, MAX_TENSORS, "tensors")
    _limit(keys, MAX_KEYS, "keys")


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise Damage(f"is damaged: it claims {count:,} {what}, and the limit is {most:,}")


class _Reader(GGUFReader):
    """The base class maps the file, but with these methods replaced it never touches the map."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self._arrays: dict[int, Array] = {}  # by where their items start
        self.places: dict[str, Tensor] = {}
        super().__init__(stream)  # type: ignore[arg-type]
        del self.data

    def value(self, field: ReaderField) -> Any:
        if field.types[0] == GGUFValueType.ARRAY:
            return self._arrays[int(field.parts[-1][0])]
        return field.contents()

    def _reach(self, stop: int) -> None:
        if stop > self._size:
            raise Damage(f"is cut off or damaged: its header runs past its {self._size:,} bytes")
        _limit(stop, MAX_BYTES, "bytes of header")

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None
    ) -> NDArray[Any]:
        size = int(count) * np.dtype(dtype).itemsize
        self._reach(offset + size)
        self._stream.seek(offset)
        if len(data := self._stream.read(size)) < size:
            raise Damage("was cut off while it was read")
        return np.frombuffer(data, dtype)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """The package makes NumPy arrays for each item, which takes seconds and gigabytes."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        if kind == GGUFValueType.ARRAY:
            raise Damage("has a list of lists among its keys, which is not supported")
        _limit(count, MAX_ITEMS, "items in a list")
        start, item = orig_offs + 12, self.gguf_scalar_to_np.get(GGUFValueType(kind))
        stop = start + count * np.dtype(item).itemsize if item else self._skip(start, count)
        self._reach(stop)
        self._arrays[start] = Array(item, count, start, stop)
        return stop - orig_offs, [np.array([start])], [0], [GGUFValueType.ARRAY]

    def _skip(self, at: int, strings: int) -> int:
        """Where so many strings end."""
        base, window, unpack = at, b"", LENGTH.unpack_from
        for _ in range(strings):
            if at - base + 8 > len(window):
                self._reach(at + 8)
                size = min(2**16, self._size - at, MAX_BYTES - at)
                base, window = at, self._get(at, np.uint8, size).tobytes()
            at += 8 + unpack(window, at - base)[0]
        return at

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            if field.name in self.places:
                raise Damage(f"is damaged: it has two tensors called {field.name[:100]!r}")
            self.places[field.name] = self._place(field, int(start_offs))
        end, last = 0, ""
        for tensor in sorted(self.places.values(), key=lambda tensor: tensor.start):
            if tensor.start < end:
                raise Damage(f"is damaged: {last[:100]!r} and {tensor.name[:100]!r} overlap")
            end, last = tensor.stop, tensor.name
        if end > self._size:
            raise Damage(
                f"is cut off or damaged: it has {self._size:,} bytes, and its tensors need {end:,}"
            )

    def _place(self, field: ReaderField, data: int) -> Tensor:
        *_, sizes, (code,), (offset,) = field.parts
        damaged = f"is damaged: {field.name[:100]!r}"
        if not 1 <= len(sizes) <= 4 or not sizes.all():
            raise Damage(f"{damaged} has the sizes {sizes[:5].tolist()}")
        if int(code) not in GGML_QUANT_SIZES:
            raise Damage(f"{damaged} has the type {code}, which the gguf package does not know")
        type_ = GGMLQuantizationType(int(code))
        if int(sizes[0]) % GGML_QUANT_SIZES[type_][0]:
            raise Damage(f"{damaged} has rows of {sizes[0]}, which {type_.name} cannot hold")
        if int(offset) % int(self.alignment):
            raise Damage(f"{damaged} does not start at a multiple of {self.alignment} bytes")
        return Tensor(field.name, type_, tuple(sizes[::-1].tolist()), data + int(offset))
