"""From a prompt, be it text, messages or token ids, to the ids that the model runs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers

from crosslane.checkpoints.dialect import Dialect
from crosslane.engine.generation.options import require_characters
from crosslane.errors import InputError

if TYPE_CHECKING:
    from crosslane.engine.generation.templates import ChatTemplate

# Some templates build a special token out of the role, so it cannot be just any text.
ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 10_000
MAX_CHARACTERS_PER_TOKEN = 64  # of the context. A longer prompt is refused unread.
# A long text is first counted in windows. Cutting it may add a few tokens to each.
_WINDOW, _CUT_TOKENS = 16_384, 32
# Noncharacters, which Unicode keeps for a program's own use. See _Literal.
_BREAK = "\ufdd0\ufdef"


class ContextError(InputError):
    """A prompt is longer than the model's context. OpenAI's clients know it by its own code."""


class Prompter:
    """Any thread may call it."""

    def __init__(self, dialect: Dialect, vocabulary: int, max_length: int) -> None:
        self._dialect, self._vocabulary, self._max_length = dialect, vocabulary, max_length
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * max_length

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._dialect, self._vocabulary, self._max_length)

    def ids(self, prompt: object) -> list[int]:
        if isinstance(prompt, np.ndarray) and prompt.ndim == 1:
            self._require_room(len(prompt))
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise InputError(
                "the prompt must be a string, a list of messages or a list of token ids, "
                f"not {type(prompt).__name__}"
            )
        if not prompt:
            ids = []
        elif isinstance(prompt, str):
            self._require_short(len(prompt))
            require_characters("the prompt", prompt)
            ids = self._encode(prompt, add_special_tokens=True)
        elif isinstance(prompt[0], Mapping):
            ids = self._chat(prompt)
        else:
            ids = self._given(prompt)
        if not ids:
            raise InputError("the prompt is empty; give the model something to go on from")
        self._require_room(len(ids))
        if min(ids) < 0 or max(ids) >= self._vocabulary:
            stray = next(id_ for id_ in ids if not 0 <= id_ < self._vocabulary)
            shown = stray if stray.bit_length() <= 64 else "of over 64 bits"
            raise InputError(
                f"token id {shown} is outside the model's 0 to {self._vocabulary - 1}; "
                "was it made by another model's tokenizer?"
            )
        return ids

    def _given(self, prompt: Sequence[Any]) -> list[int]:
        self._require_room(len(prompt))
        for kind in set(map(type, prompt)):
            if kind is bool or not issubclass(kind, Integral):
                raise InputError(
                    "a prompt that is a list holds only token ids, or only messages such as "
                    f'{{"role": "user", "content": "Hi"}}; this one holds a {kind.__name__}'
                )
        return list(map(int, prompt))

    def _chat(self, prompt: Sequence[object]) -> list[int]:
        if len(prompt) > MAX_MESSAGES:
            raise InputError(f"a chat has at most {MAX_MESSAGES:,} messages, not {len(prompt):,}")
        messages, characters = [], 0
        for index, given in enumerate(prompt):
            role, parts = _message(f"message {index}", given)
            characters += sum(map(len, parts))
            self._require_short(characters)
            messages.append({"role": role, "content": "".join(parts)})
            require_characters(f"message {index}", messages[-1]["content"])
        said = "\n".join(message["content"] for message in messages)
        spelled = [token for token in self._controls.values() if token in said]
        for token in spelled:
            for message in messages:
                while token in message["content"]:  # twice, if it can overlap itself
                    broken = token[0] + _BREAK + token[1:]
                    message["content"] = message["content"].replace(token, broken)
        text = self._template.render(messages, self._dialect.special_tokens, self._max_characters)
        require_characters("what the chat template wrote", text)
        if spelled:
            self._require_few_tokens(text.replace(_BREAK, ""))
            return self._literal.ids(text)
        return self._encode(text, add_special_tokens=False)  # the template writes any BOS itself

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self._require_few_tokens(text)
        encode = self._dialect.tokenizer.encode_batch_fast  # it releases the GIL
        return list(encode([text], add_special_tokens=add_special_tokens)[0].ids)

    def _require_short(self, characters: int) -> None:
        if characters > self._max_characters:
            raise self._too_long(f"over {self._max_characters:,} characters")

    def _require_few_tokens(self, text: str) -> None:
        """Refuse a text that is far too long once a context's worth of it has been read."""
        if len(text) <= max(_WINDOW, 4 * self._max_length):
            return
        encode, count = self._dialect.tokenizer.encode_batch_fast, 0
        for start in range(0, len(text), _WINDOW):
            (window,) = encode([text[start : start + _WINDOW]], add_special_tokens=False)
            count += len(window) - _CUT_TOKENS
            if count > self._max_length:
                raise self._too_long(f"over {self._max_length:,} tokens")

    def _require_room(self, tokens: int) -> None:
        if tokens > self._max_length:
            raise self._too_long(f"{tokens:,} tokens")

    def _too_long(self, size: str) -> ContextError:
        return ContextError(
            f"the prompt has {size}, and the model's context holds {self._max_length:,} tokens; "
            "shorten it"
        )

    @cached_property
    def _template(self) -> "ChatTemplate":
        from crosslane.engine.generation.templates import ChatTemplate  # and with it, Jinja

        if self._dialect.chat_template is None:
            raise InputError("this model has no chat template; give the prompt as a string")
        return ChatTemplate(self._dialect.chat_template)

    @cached_property
    def _controls(self) -> dict[int, str]:
        """The tokens that only a template may write."""
        return {
            id_: token.content
            for id_, token in self._dialect.tokenizer.get_added_tokens_decoder().items()
            if (token.special or id_ in self._dialect.stop_ids) and len(token.content) > 1
        }

    @cached_property
    def _literal(self) -> "_Literal":
        return _Literal(self._dialect.tokenizer, self._controls)


class _Literal:
    """Tokenizes a chat in which the special tokens that users spelled have a _BREAK in them.

    A tokenizer finds its special tokens first, and normalizes what lies between them afterwards.
    This one takes the breaks out as it normalizes, so those spellings end up as ordinary text.
    """

    def __init__(self, original: Tokenizer, controls: Mapping[int, str]) -> None:
        self._controls = controls
        self._tokenizer = twin = Tokenizer(original.model)  # shared, not copied
        steps = filter(None, (normalizers.Replace(_BREAK, ""), original.normalizer))
        twin.normalizer = normalizers.Sequence(list(steps))
        if original.pre_tokenizer is not None:
            twin.pre_tokenizer = original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        twin.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and id_ not in controls,
                )
                for id_, token in added.items()
            ]
        )
        self._original_id = {twin.token_to_id(token.content): id_ for id_, token in added.items()}

    def ids(self, text: str) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        ids = []
        for found, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            id_ = self._original_id.get(found, found)
            if id_ in self._controls and _BREAK in text[start:end]:  # merges have rebuilt it
                letters = map(self._tokenizer.model.tokenize, self._controls[id_])
                ids += [token.id for letter in letters for token in letter]
            else:
                ids.append(id_)
        return ids


def _message(name: str, message: object) -> tuple[str, list[str]]:
    """Its role, and the parts of its text."""
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must have a role and content, but is a {type(message).__name__}")
    for key, value in message.items():
        if key not in ("role", "content") and value is not None:
            raise InputError(f"{name} has {key!r:.50}, which is not supported; leave it out")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"the role of {name} must be one of {', '.join(ROLES)}, not {role!r:.50}")
    if role == "developer":  # templates know it by its older name, and some skip any other
        role = "system"
    if isinstance(content, str):
        return role, [content]
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return role, [part["text"] for part in content]
    raise InputError(
        f'the content of {name} must be a string, or a list of {{"type": "text", "text": ...}}'
    )


def _is_text_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") == "text" and isinstance(part.get("text"), str)
