"""A step for a real GPU, which returns whether its result is right."""

from itertools import count

import jax
import numpy as np

assert jax.default_backend() == "gpu", jax.devices()
_turns = count(1)
_ones = jax.device_put(np.ones((64, 64), np.float32))


@jax.jit
def _step(x, turn):
    return (jax.nn.relu(x * turn).sum(axis=0) + 1)[None] * x


def jitted():
    turn = next(_turns)
    return bool((np.asarray(_step(_ones, np.float32(turn))) == 64 * turn + 1).all())
