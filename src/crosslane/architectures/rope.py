"""The frequencies of rotary position embeddings, with each way of stretching them to a context."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosslane.checkpoints import Settings

_Doubles = NDArray[np.float64]


class Rotation(NamedTuple):
    frequencies: _Doubles  # [head width / 2], in radians a token
    magnitude: float = 1.0


def read_rotation(config: Settings, stated: Settings, theta: float, head_width: int) -> Rotation:
    """`stated` is the section on RoPE. `theta` applies if it has none of its own."""
    config.expect("partial_rotary_factor", 1)
    stated.expect("partial_rotary_factor", 1)
    if head_width % 2:
        raise config.error(f"a head of {head_width} columns cannot turn in pairs; correct its size")
    defaults = {
        "rope_type": stated.get("type", "default"),
        "rope_theta": theta,
        "original_max_position_embeddings": config.values.get("max_position_embeddings"),
    }
    values = defaults | {key: value for key, value in stated.values.items() if value is not None}
    if original := config.get("original_max_position_embeddings", 0):
        values["original_max_position_embeddings"] = original
    stated = Settings(stated.path, values)

    stretch = stated.choice("rope_type", _STRETCHES)
    frequencies = _above(stated, "rope_theta", 1) ** -np.linspace(0, 1, head_width // 2, False)
    return stretch(stated, frequencies / _divisors(config, len(frequencies)))


def _divisors(config: Settings, count: int) -> _Doubles:
    """A GGUF file has the result of Llama 3's rule in place of its settings."""
    divisors = config.get("rope_divisors", [1.0] * count)
    if len(divisors) != count or not all(
        type(x) in (int, float) and 0 < x < 1e38 for x in divisors
    ):
        raise config.error(f"rope_divisors must be {count} numbers above 0; download it again")
    return np.array(divisors, np.float64)


def _unchanged(_stated: Settings, frequencies: _Doubles) -> Rotation:
    return Rotation(frequencies)


def _linear(stated: Settings, frequencies: _Doubles) -> Rotation:
    return Rotation(frequencies / _above(stated, "factor", 0))


def _llama3(stated: Settings, frequencies: _Doubles) -> Rotation:
    """Pairs that turn few times in the original context are slowed, and fast ones are not."""
    few = _above(stated, "low_freq_factor", 0)
    many = _above(stated, "high_freq_factor", few)
    turns = frequencies * _above(stated, "original_max_position_embeddings", 0) / math.tau
    share = (many - turns) / (many - few)
    return Rotation(_slowed(frequencies, _above(stated, "factor", 0), share))


def _yarn(stated: Settings, frequencies: _Doubles) -> Rotation:
    """Like Llama 3's, but the ramp is straight in a pair's index, and the scores are sharpened."""
    factor, count = _above(stated, "factor", 0), len(frequencies)
    original = _above(stated, "original_max_position_embeddings", 0)

    def pair_that_turns(times: float) -> float:
        return count * math.log(original / math.tau / times, stated.require("rope_theta", float))

    first = pair_that_turns(_above(stated, "beta_fast", 0, 32.0))
    last = pair_that_turns(_above(stated, "beta_slow", 0, 1.0))
    if stated.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    share = (np.arange(count) - first) / (last - first or 0.001)

    growth = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + growth
    if stated.get("mscale", 0.0) and stated.get("mscale_all_dim", 0.0):
        over, under = (1 + growth * _above(stated, key, 0) for key in ("mscale", "mscale_all_dim"))
        magnitude = over / under
    magnitude = _above(stated, "attention_factor", 0, magnitude)
    return Rotation(_slowed(frequencies, factor, share), magnitude)


def _slowed(frequencies: _Doubles, factor: float, share: _Doubles) -> _Doubles:
    """A share of 0 leaves a frequency as it is, and 1 divides it by the whole factor."""
    return frequencies + np.clip(share, 0, 1) * (frequencies / factor - frequencies)


def _above(stated: Settings, key: str, bound: float, default: float | None = None) -> float:
    value = stated.require(key, float) if default is None else stated.get(key, default)
    if not bound < value < 1e38:
        raise stated.error(f"{key} is {value}; set it to a number above {bound:g}")
    return value


_STRETCHES: dict[str, Callable[[Settings, _Doubles], Rotation]] = {
    "default": _unchanged,
    "dynamic": _unchanged,  # it starts past max_position_embeddings, where our context ends
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
