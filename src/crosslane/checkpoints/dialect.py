"""How text goes into a decoder, and where what comes out ends."""

from dataclasses import dataclass

from tokenizers import Tokenizer


@dataclass(frozen=True)
class Dialect:
    # No padding and no truncation. With add_special_tokens, it adds what a plain prompt starts with.
    tokenizer: Tokenizer
    chat_template: str | None  # Jinja source
    special_tokens: dict[str, str]  # by the names that templates use: bos_token, eos_token, ...
    stop_ids: frozenset[int]  # any of them ends a generation
