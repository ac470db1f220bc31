"""An object that every helper needs, and that is too large to send with each errand."""

import pickle
from collections.abc import Callable
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

_keys = count()


class Shared(Generic[T]):
    """`make(*parts)`, here and in each helper that is asked to work on it.

    The parts are pickled now, at load, since doing that to a tokenizer holds the GIL for long.
    """

    def __init__(self, make: Callable[..., T], *parts: object) -> None:
        self.key = next(_keys)
        self.local = make(*parts)
        self.recipe = pickle.dumps((make, parts))
