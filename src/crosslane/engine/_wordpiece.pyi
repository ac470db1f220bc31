from collections.abc import Callable

from crosslane.program import Ints

class Pieces:
    def __init__(self, pieces: list[tuple[str, int]], /) -> None: ...

class WordPiece:
    def __init__(
        self,
        starts: Pieces,
        continuations: Pieces,
        unknown: int,
        max_word: int,
        lowercase: bool,
        reserved: list[str],
        /,
    ) -> None: ...

class Packer:
    def __init__(
        self,
        wordpiece: WordPiece,
        before: list[int],
        after: list[int],
        room: int,
        first_position: int,
        max_read: int,
        /,
    ) -> None: ...
    def pack(
        self, texts: list[str], general: Callable[[list[str]], list[list[int]]], /
    ) -> tuple[Ints, Ints, list[int]]: ...
