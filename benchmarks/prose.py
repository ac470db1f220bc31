"""Distinct English texts of exact token counts, made from the standard library's own manual."""

import random
import re
from collections.abc import Iterable
from pydoc_data.topics import topics

from tokenizers import Tokenizer

SPECIAL_TOKENS = 2  # [CLS] and [SEP]
_SENTENCE = re.compile(r"[A-Z][A-Za-z0-9 ,;:()'\u2019\u201c\u201d-]{30,}[.?]")
_LOANWORDS = ("café", "naïve", "résumé", "Zürich", "São Paulo", "façade", "20 °C", "€5", "—")
_LOANWORD_SHARE = 0.05  # of sentences


class Prose:
    """Strings sentences together at random.

    WordPiece never joins across a space, so a text's token count is the sum of its words'.
    """

    def __init__(self, tokenizer: Tokenizer, seed: str) -> None:
        self._random = random.Random(seed)
        self._sentences = [self._split(sentence) for sentence in _sentences()]
        self._tokens = {
            word: len(tokenizer.encode(word, add_special_tokens=False))
            for word in {word for sentence in self._sentences for word in sentence}
        }
        self._written: set[str] = set()

    def write(self, lengths: Iterable[int]) -> list[str]:
        """One new text for each length, which counts the special tokens."""
        texts = []
        for length in lengths:
            while (text := self._draft(length - SPECIAL_TOKENS)) in self._written:
                pass
            self._written.add(text)
            texts.append(text)
        return texts

    def _split(self, sentence: str) -> list[str]:
        words = sentence.split()
        if self._random.random() < _LOANWORD_SHARE:
            words.insert(self._random.randrange(len(words)), self._random.choice(_LOANWORDS))
        return words

    def _draft(self, room: int) -> str:
        # Starting in mid-sentence gives even short texts millions of forms.
        first = self._random.choice(self._sentences)
        sentence = first[self._random.randrange(len(first)) :]
        words = []
        while room > 0:
            for word in sentence:
                if self._tokens[word] > room:
                    break
                words.append(word)
                room -= self._tokens[word]
            sentence = self._random.choice(self._sentences)
        return " ".join(words)


def _sentences() -> list[str]:
    """The manual's sentences, less its code, grammar rules and tables."""
    found = set()
    for paragraph in "\n\n".join(topics.values()).split("\n\n"):
        text = " ".join(re.sub(r'["*]', "", paragraph).split())
        found.update(filter(_SENTENCE.fullmatch, re.split(r"(?<=[.?]) ", text)))
    return sorted(found)
