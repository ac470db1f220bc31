"""Reading a tile of a matrix, quantized or not. `repacking.py` draws the planes.

A thread loads whole words of eight codes, and decodes each in its own registers. No product there
has more than 24 bits, so the weights equal the `gguf` package's, with or without a fused multiply.

For a single vector, decoding would be most of the work. So `times_vector` multiplies the codes as
they lie, and scales each word's sum once.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from crosslane.program import Format

SHRINK = tl.constexpr(2.0**-64)  # of the sums of `times_vector`. A vector may reach 2**43.


@dataclass(frozen=True)
class Matrix:
    format: Format
    width: int
    low: Tensor  # if it is not quantized, the weights themselves, in any precision
    high: Tensor | None = None
    scales: Tensor | None = None
    subscales: Tensor | None = None

    def __len__(self) -> int:
        return len(self.low)

    @property
    def planes(self) -> tuple[Tensor | None, ...]:
        return self.low, self.high, self.scales, self.subscales


@triton.jit
def read_tile(
    low, high, scales, subscales, row, wanted, start,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """DEPTH weights from `start` of each of a column of rows. Those that do not exist are zeros."""
    tile = read_packed(low, high, scales, subscales, row, wanted, start, FORMAT, WIDTH, DEPTH)
    if FORMAT != "F32":
        lows, highs, scale, offset = tile
        even = _every_other(lows, highs, scale, offset, 0, FORMAT)
        tile = tl.interleave(even, _every_other(lows, highs, scale, offset, 1, FORMAT))
    return tile


@triton.jit
def read_packed(
    low, high, scales, subscales, row, wanted, start,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`read_tile`, but quantized weights stay as words: low and high bits, scales and offsets."""
    row = row.to(tl.int64)
    if FORMAT == "F32":
        column = start + tl.arange(0, DEPTH)[None, :]
        packed = tl.load(low + row * WIDTH + column, wanted & (column < WIDTH), 0.0)
    else:
        word = tl.max_contiguous(start // 8 + tl.arange(0, DEPTH // 8), 1)[None, :]
        inside = wanted & (word < WIDTH // 8)
        lows = _load(low + row * (WIDTH // 8) + word, inside)
        highs = lows
        if high is not None:
            highs = _load(high + row * (WIDTH // 8) + word, inside).to(tl.int32)
        scale, offset = _scaling(scales, subscales, row, word, inside, FORMAT, WIDTH)
        packed = lows, highs, scale, offset
    return packed


@triton.jit
def times_vector(packed, x, FORMAT: tl.constexpr):
    """The products of each row, for the caller to sum. If quantized, they are times SHRINK."""
    if FORMAT == "F32":
        products = packed.to(tl.float32) * x[None, :]
    else:
        lows, highs, scale, offset = packed
        LOW: tl.constexpr = 8 if FORMAT == "Q8_0" else 4
        HIGH: tl.constexpr = 2 if FORMAT == "Q6_K" else FORMAT == "Q5_0" or FORMAT == "Q5_K"
        eighths = _eighths(x)
        sums, plain = _field_times(lows, 0, LOW, eighths[0]), eighths[0]
        for at in tl.static_range(1, 8):
            sums += _field_times(lows, at, LOW, eighths[at])
            plain += eighths[at]
        for at in tl.static_range(8 if HIGH else 0):
            sums += _field_times(highs, at, HIGH, eighths[at] * 16)
        products = sums * scale - offset * (plain * SHRINK)[None, :]
    return products


@triton.jit
def _eighths(x):
    """x[0::8], x[1::8] and so on."""
    even, odd = tl.split(tl.reshape(x, [x.numel // 8, 2, 2, 2]))
    x04, x26 = tl.split(even)
    x15, x37 = tl.split(odd)
    x0, x4 = tl.split(x04)
    x1, x5 = tl.split(x15)
    x2, x6 = tl.split(x26)
    x3, x7 = tl.split(x37)
    return x0, x1, x2, x3, x4, x5, x6, x7


@triton.jit
def _field_times(words, AT: tl.constexpr, BITS: tl.constexpr, x):
    """A whole number below 2**24, read as a float, is that many times 2**-149.

    A GPU multiplies such denormals at full speed, so a weight takes one mask and one multiply-add.
    """
    PLACE: tl.constexpr = AT * BITS % 24
    field = (words >> AT * BITS - PLACE).to(tl.int32) & (1 << BITS) - 1 << PLACE
    return field.to(tl.float32, bitcast=True) * (x * (SHRINK * 2.0 ** (149 - PLACE)))[None, :]


@triton.jit
def _load(pointers, inside):
    """One word for each thread, with neighbours side by side, whichever plane it is.

    Left to itself, Triton lays each plane out in its own way, and then has to move the weights
    between threads. A word's eight weights line up with one 16-byte load of the other operand.
    """
    flat = tl.load(tl.reshape(pointers, [pointers.numel]), tl.reshape(inside, [inside.numel]), 0)
    return tl.reshape(flat, pointers.shape)


@triton.jit
def _scaling(scales, subscales, row, word, inside, FORMAT: tl.constexpr, WIDTH: tl.constexpr):
    """The scale and the offset of each word."""
    if subscales is None:
        scale = _load(scales + row * (WIDTH // 32) + word // 4, inside).to(tl.float32)
        offset = scale * (128.0 if FORMAT == "Q8_0" else 16.0 if FORMAT == "Q5_0" else 8.0)
    elif FORMAT == "Q6_K":
        scale = _load(scales + row * (WIDTH // 256) + word // 32, inside).to(tl.float32)
        scale *= _load(subscales + row * (WIDTH // 16) + word // 2, inside).to(tl.float32)
        offset = scale * 32.0
    else:
        halves = _load(scales + row * (WIDTH // 256) + word // 32, inside)
        small = _load(subscales + row * (WIDTH // 32) + word // 4, inside).to(tl.int32)
        scale = _low_half(halves) * (small & 255).to(tl.float32)
        offset = _low_half(halves >> 16) * (small >> 8).to(tl.float32)
    return scale, offset


@triton.jit
def _low_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _every_other(lows, highs, scale, offset, FIRST: tl.constexpr, FORMAT: tl.constexpr):
    a = _code(lows, highs, FIRST, FORMAT) * scale - offset
    b = _code(lows, highs, FIRST + 2, FORMAT) * scale - offset
    c = _code(lows, highs, FIRST + 4, FORMAT) * scale - offset
    d = _code(lows, highs, FIRST + 6, FORMAT) * scale - offset
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def _code(lows, highs, AT: tl.constexpr, FORMAT: tl.constexpr):
    code = (lows >> 8 * AT).to(tl.int32) & 255 if FORMAT == "Q8_0" else lows >> 4 * AT & 15
    if FORMAT == "Q6_K":
        code |= (highs >> 2 * AT & 3) << 4
    elif FORMAT == "Q5_0" or FORMAT == "Q5_K":
        code |= (highs >> AT & 1) << 4
    # As the last bits of 2**23, it is a float after one subtraction. A conversion is far slower.
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
