"""From a GGUF file's blocks to planes: one array for each field, so that every load is aligned.

In every format a weight is `code * scale - offset`, with a code from 0. The codes are put in the
order of their columns, eight to a word, with the first in the lowest bits.

            low           high         scales               subscales
    Q8_0    8 x 8 bits                 d, for 32 weights
    Q4_0    8 x 4 bits                 d, for 32
    Q5_0    8 x 4 bits    8 x 1 bit    d, for 32
    Q4_K    8 x 4 bits                 d | dmin, for 256    scale | min, for 32
    Q5_K    8 x 4 bits    8 x 1 bit    d | dmin, for 256    scale | min, for 32
    Q6_K    8 x 4 bits    8 x 2 bits   d, for 256           scale, for 16

Q4_K and Q5_K grow by 4 bytes a block, as their 6-bit subscales become bytes. The rest do not grow.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosslane.program import Format

_Bytes = NDArray[Any]  # of uint8, which NumPy's types lose in shifts and masks
_Plane = tuple[str, int]  # the type of an element, and how many weights it serves

PLANES: dict[Format, dict[str, _Plane]] = {
    Format.Q8_0: {"low": ("int64", 8), "scales": ("float16", 32)},
    Format.Q4_0: {"low": ("int32", 8), "scales": ("float16", 32)},
    Format.Q5_0: {"low": ("int32", 8), "high": ("uint8", 8), "scales": ("float16", 32)},
    Format.Q4_K: {"low": ("int32", 8), "scales": ("int32", 256), "subscales": ("int16", 32)},
    Format.Q5_K: {
        "low": ("int32", 8),
        "high": ("uint8", 8),
        "scales": ("int32", 256),
        "subscales": ("int16", 32),
    },
    Format.Q6_K: {
        "low": ("int32", 8),
        "high": ("int16", 8),
        "scales": ("float16", 256),
        "subscales": ("int8", 16),
    },
}


def repack(format_: Format, rows: _Bytes) -> dict[str, NDArray[Any]]:
    """The planes of some rows of blocks."""
    fields = _fields(format_, rows.reshape(-1, format_.block_bytes))
    return {
        name: np.ascontiguousarray(fields[name]).reshape(len(rows), -1).view(dtype)
        for name, (dtype, _) in PLANES[format_].items()
    }


def _fields(format_: Format, blocks: _Bytes) -> dict[str, _Bytes]:
    if format_ is Format.Q8_0:
        return {"scales": blocks[:, :2], "low": blocks[:, 2:] ^ 128}
    if format_ is Format.Q6_K:
        low, high, subscales, scales = np.split(blocks, [128, 192, 208], axis=1)
        low, high = _in_order(low, 4, 64), _in_order(high, 2, 32)
        return {"low": low, "high": high, "scales": scales, "subscales": subscales}
    if format_.block_weights == 32:  # Q5_0's high bits are in order already
        low = _in_order(blocks[:, -16:], 4, 16)
        return {"scales": blocks[:, :2], "high": blocks[:, 2:-16], "low": low}
    fields = {"scales": blocks[:, :4], "subscales": _subscales(blocks[:, 4:16])}
    if format_ is Format.Q5_K:
        fields["high"] = _in_order(blocks[:, 16:48], 1, 32)
    return fields | {"low": _in_order(blocks[:, -128:], 4, 32)}


def _in_order(packed: _Bytes, bits: int, run: int) -> _Bytes:
    """In a file, the codes that share a byte are `run` columns apart. Make them neighbours."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = packed.reshape(-1, 1, run) >> shifts[:, None] & (1 << bits) - 1
    codes = codes.reshape(-1, len(shifts))
    ordered = codes[:, 0].copy()
    for column in range(1, len(shifts)):
        ordered |= codes[:, column] << shifts[column]
    return ordered


def _subscales(packed: _Bytes) -> _Bytes:
    """Eight scales and eight mins, of 6 bits. The first four hold the top bits of the rest."""
    scales, mins, rest = np.split(packed, 3, axis=1)
    scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=1)
    mins = np.concatenate([mins & 63, rest >> 4 | mins >> 6 << 4], axis=1)
    return np.stack([scales, mins], axis=2)
