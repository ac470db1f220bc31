"""From texts to token ids, reading no more of a long text than the model will see."""

from tokenizers import Encoding, Tokenizer

from crosslane.errors import TextError

# The most characters that are read to find the tokens that a text starts with.
MAX_READ = 250_000
# The first guess at how much to read. It is generous: English has 4 or 5 characters a token.
CHARACTERS_PER_TOKEN = 8


class Reader:
    """Gives a text's own tokens, without the special ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # How far back from a cut the splitting into words can change: the cut may fall inside an
        # added token such as [MASK], or before a combining mark.
        added = tokenizer.get_added_tokens_decoder().values()
        self._margin = 16 + max((len(token.content) for token in added), default=0)

    def ids(self, texts: list[str]) -> list[list[int]]:
        try:
            return [
                encoding.ids
                for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            ]
        except (TypeError, UnicodeError):
            _refuse_surrogates(texts)
            raise

    def encodings(self, texts: list[str]) -> list[Encoding]:
        """Slower than `ids`, but with each token's word and character offsets."""
        try:
            return list(self._tokenizer.encode_batch(texts, add_special_tokens=False))
        except (TypeError, UnicodeError):
            _refuse_surrogates(texts)
            raise

    def leading_ids(self, texts: list[str], count: int) -> list[list[int]]:
        """For each text, all of its ids, or else at least the first `count` of them."""
        window = min(count * CHARACTERS_PER_TOKEN + self._margin, MAX_READ)
        if max(map(len, texts)) <= window:
            return self.ids(texts)

        rows = self.ids([text if len(text) <= window else "" for text in texts])
        pending = [index for index, text in enumerate(texts) if len(text) > window]
        while pending:
            try:
                encodings = self.encodings([texts[index][:window] for index in pending])
            except TextError as error:
                raise TextError(pending[error.index], error.reason) from None
            unsettled = []
            for index, encoding in zip(pending, encodings, strict=True):
                if len(texts[index]) <= window or self._is_settled(encoding, count, window):
                    rows[index] = encoding.ids[:count]
                else:
                    unsettled.append(index)
            if unsettled and window == MAX_READ:
                raise TextError(
                    unsettled[0],
                    f"has too few word breaks in its first {MAX_READ:,} characters to be cut "
                    "there; shorten it, or split it",
                )
            pending, window = unsettled, min(window * 4, MAX_READ)
        return rows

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
