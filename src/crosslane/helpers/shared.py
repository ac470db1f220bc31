"""An object that every helper needs, and that is too large to send with each errand."""

import pickle
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

_keys = count()


class Shared(Generic[T]):
    """It is pickled now, at load, since doing that to a tokenizer holds the GIL for long."""

    def __init__(self, local: T) -> None:
        self.key, self.local, self.recipe = next(_keys), local, pickle.dumps(local)
