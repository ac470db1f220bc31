"""From texts to token ids, reading no more of a long text than the model will see."""

from copy import copy

from tokenizers import Encoding, Tokenizer

from crosslane.errors import TextError

# The most characters that are read to find the tokens that a text starts, or ends, with.
MAX_READ = 250_000
# The first guess at how much to read. It is generous: English has 4 or 5 characters a token.
CHARACTERS_PER_TOKEN = 8
# So few are done one by one, in less time than it takes to wake the tokenizer's threads.
_FEW_TEXTS, _FEW_CHARACTERS = 48, 512


class OverLimit(Exception):
    """A limited Reader was given too much, and has read none of it."""


class Reader:
    """Gives a text's own tokens, without the special ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # How far back from a cut the splitting into words can change: the cut may fall inside an
        # added token such as [MASK], or before a combining mark.
        added = tokenizer.get_added_tokens_decoder().values()
        self._margin = 16 + max((len(token.content) for token in added), default=0)
        self._limit: int | None = None

    def limited(self, characters: int) -> "Reader":
        """One whose `encodings` and `leading_ids` take only fewer than so many characters."""
        twin = copy(self)
        twin._limit = characters
        return twin

    def ids(self, texts: list[str]) -> list[list[int]]:
        try:
            encode = self._tokenizer.encode_batch_fast
            if len(texts) <= _FEW_TEXTS and sum(map(len, texts)) <= _FEW_CHARACTERS:
                return [encode([text], add_special_tokens=False)[0].ids for text in texts]
            found = encode(texts, add_special_tokens=False)[::-1]
            # One at a time, since freeing them all at once would hold the GIL for milliseconds.
            return [found.pop().ids for _ in texts]
        except (TypeError, UnicodeError):
            _refuse_surrogates(texts)
            raise

    def encodings(self, texts: list[str]) -> list[Encoding]:
        """Slower than `ids`, but with each token's word and character offsets."""
        self._check_limit(texts)
        try:
            return list(self._tokenizer.encode_batch(texts, add_special_tokens=False))
        except (TypeError, UnicodeError):
            _refuse_surrogates(texts)
            raise

    def leading_ids(self, texts: list[str], count: int) -> list[list[int]]:
        """For each text, all of its ids, or else at least the first `count` of them."""
        self._check_limit(texts)
        window = min(count * CHARACTERS_PER_TOKEN + self._margin, MAX_READ)
        if max(map(len, texts)) <= window:
            return self.ids(texts)

        # Blanks stand in for the other kind of text, so that an error has the right index.
        rows = self.ids([text if len(text) <= window else "" for text in texts])
        starts = self.encodings([text[:window] if len(text) > window else "" for text in texts])
        for index, text in enumerate(texts):
            if len(text) > window:
                try:
                    rows[index] = self._read_on(text, starts[index], count, window)
                except TextError as error:
                    raise TextError(index, error.reason) from None
        return rows

    def trailing_ids(self, texts: list[str], count: int) -> list[list[int]]:
        """For each text, all of its ids, or else at least the last `count` of them."""
        window = min(count * CHARACTERS_PER_TOKEN + self._margin, MAX_READ)
        rows = self.ids([text if len(text) <= window else "" for text in texts])
        if max(map(len, texts)) > window:
            ends = self.encodings([text[-window:] if len(text) > window else "" for text in texts])
            for index, text in enumerate(texts):
                if len(text) > window:
                    try:
                        rows[index] = self._read_back(text, ends[index], count, window)
                    except TextError as error:
                        raise TextError(index, error.reason) from None
        return rows

    def _check_limit(self, texts: list[str]) -> None:
        if self._limit is not None and sum(map(len, texts)) >= self._limit:
            raise OverLimit

    def _read_on(self, text: str, start: Encoding, count: int, window: int) -> list[int]:
        """`start` is the text's first `window` characters. Read more if that is not enough."""
        while window < len(text) and not self._is_settled(start, count, window):
            if window == MAX_READ:
                if _ends_far_before_the_cut(start, count):
                    break
                raise _too_few_breaks("first")
            window = min(window * 4, MAX_READ)
            (start,) = self.encodings([text[:window]])
        return start.ids[:count]

    def _read_back(self, text: str, end: Encoding, count: int, window: int) -> list[int]:
        """`_read_on`, from the other end."""
        while window < len(text) and not self._is_end_settled(end, count):
            if window == MAX_READ:
                span = end.token_to_chars(len(end) - count) if len(end) >= count else None
                if span is not None and span[0] >= MAX_READ // 2:
                    break
                raise _too_few_breaks("last")
            window = min(window * 4, MAX_READ)
            (end,) = self.encodings([text[-window:]])
        return end.ids[-count:]

    def _is_end_settled(self, encoding: Encoding, count: int) -> bool:
        """Whether the first word of the last `count` tokens starts well after the cut."""
        if len(encoding) <= count:
            return False
        word = encoding.token_to_word(len(encoding) - count)
        if word is None or word == encoding.token_to_word(0):
            return False
        span = encoding.word_to_chars(word)
        return span is not None and span[0] >= self._margin

    def _is_settled(self, encoding: Encoding, count: int, window: int) -> bool:
        """Whether the first `count` tokens of a text's start are those of the whole text.

        Words are tokenized one by one, so they are if their last word ends well before the cut.
        """
        if len(encoding) <= count:
            return False
        word = encoding.token_to_word(count - 1)
        if word is None or word == encoding.token_to_word(len(encoding) - 1):
            return False
        span = encoding.word_to_chars(word)
        return span is not None and span[1] <= window - self._margin


def _ends_far_before_the_cut(encoding: Encoding, count: int) -> bool:
    """Text with no spaces, such as Chinese, can be one word, whose end barely sways its start."""
    span = encoding.token_to_chars(count - 1) if len(encoding) >= count else None
    return span is not None and span[1] <= MAX_READ // 2


def _too_few_breaks(side: str) -> TextError:
    return TextError(
        0,
        f"has too few word breaks in its {side} {MAX_READ:,} characters to be cut there; "
        "shorten it, or split it",
    )


def _refuse_surrogates(texts: list[str]) -> None:
    for index, text in enumerate(texts):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TextError(
                index,
                f"holds U+{ord(text[error.start]):04X}, half of a surrogate pair, which is not a "
                "character; decode the text with the encoding that it was written in",
            ) from None
