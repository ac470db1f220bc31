from collections.abc import Callable
from typing import TypeAlias

from crosslane.program import Ints

# For each text, all of its ids or at least so many. It takes what the native code hands over.
_General: TypeAlias = Callable[[list[str], int], list[list[int]]]

class WordPiece:
    def __init__(
        self,
        vocabulary: dict[str, int],
        prefix: str,
        unknown: int,
        max_word: int,
        added: list[str],
        max_read: int,
        spell: Callable[[int], str | None],
        /,
    ) -> None: ...
    def leading_ids(
        self, texts: list[str], count: int, general: _General, /
    ) -> list[list[int]]: ...

class Packer:
    def __init__(
        self,
        before: list[int],
        between: list[int],
        after: list[int],
        second_type: int,
        max_length: int,
        first_position: int,
        /,
    ) -> None: ...
    def pack(
        self, wordpiece: WordPiece, texts: list[str], query: list[int] | None, general: _General, /
    ) -> tuple[Ints, Ints, list[int]]:
        """A Batch's tokens and offsets, and which were cut. A query makes a pair with each text."""
