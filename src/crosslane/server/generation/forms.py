"""Writing a generation in OpenAI's shapes: whole, or as the events of a stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from crosslane.server.catalog import Catalog
from crosslane.server.generation import shapes
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.generation.order import Transcript

DONE = b"data: [DONE]\n\n"
_LEAST = -9999.0  # OpenAI's logprob for a token that cannot come. JSON has no infinity.
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # the bytes of UTF-8 that begin no character


class Place(NamedTuple):
    """How far a stream has got with one choice."""

    choice: int
    characters: int = 0


def event(data: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


@dataclass(frozen=True)
class Form:
    """All of a reply that is known before anything is generated."""

    id: str
    created: int
    model: str
    is_chat: bool
    has_logprobs: bool
    prompt_tokens: int
    is_streamed: bool
    streams_usage: bool

    def __call__(self, catalog: Catalog, transcripts: Sequence[Transcript]) -> bytes:
        model, choices = catalog.generators[self.model], []
        for index, each in enumerate(transcripts):
            choices.append(choice := self._choice(model, Place(index), each))
            if self.is_chat:
                message = {"role": "assistant", "content": choice.pop("text"), "refusal": None}
                choice["message"] = message
        usage = self._usage(sum(len(each.ids) for each in transcripts))
        return orjson.dumps(self._reply(choices) | {"usage": usage})

    def opening(self, choices: int) -> bytes:
        """A chat's first events. OpenAI's client needs an empty one for each choice, in order."""
        blank: dict[str, object] = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": {"content": [], "refusal": None} if self.has_logprobs else None,
            "finish_reason": None,
        }
        return b"".join(self._event({"index": index} | blank) for index in range(choices))

    def chunk(self, catalog: Catalog, place: Place, said: Transcript) -> tuple[bytes, Place]:
        """The event for the next stretch of a choice, and the place after it."""
        model, characters = catalog.generators[self.model], place.characters
        choice = self._choice(model, place, said)
        if self.is_chat:
            choice["delta"] = {"content": choice.pop("text")}
        elif self.has_logprobs:
            characters += sum(_characters(model, id_) for id_ in said.ids)
        return self._event(choice), Place(place.choice, characters)

    def ending(self, generated: int) -> bytes:
        """The last events of a stream."""
        if not self.streams_usage:
            return DONE
        return event(self._reply([]) | {"usage": self._usage(generated)}) + DONE

    def _event(self, choice: dict[str, object]) -> bytes:
        return event(self._reply([choice]) | ({"usage": None} if self.streams_usage else {}))

    def _choice(
        self, model: GeneratorInterface, place: Place, said: Transcript
    ) -> dict[str, object]:
        logprobs: object = None
        if self.has_logprobs and self.is_chat:
            logprobs = _chat_logprobs(model, said)
        elif self.has_logprobs:
            logprobs = _text_logprobs(model, said, place.characters)
        return {
            "index": place.choice,
            "text": said.text.decode(),
            "logprobs": logprobs,
            "finish_reason": said.finish_reason,
        }

    def _reply(self, choices: list[dict[str, object]]) -> dict[str, object]:
        chat = "chat.completion.chunk" if self.is_streamed else "chat.completion"
        return {
            "id": self.id,
            "object": chat if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self, generated: int) -> shapes.CompletionUsage:
        return shapes.CompletionUsage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=generated,
            total_tokens=self.prompt_tokens + generated,
        )


def _chat_logprobs(model: GeneratorInterface, said: Transcript) -> shapes.ChatLogprobs:
    def entry(id_: int, logprob: float) -> shapes.TopLogprob:
        spelled = list(model.speller.bytes_of(id_)) if model.speller.is_text(id_) else None
        return {"token": model.label(id_), "logprob": max(logprob, _LEAST), "bytes": spelled}

    content: list[shapes.TokenLogprob] = [
        {**entry(id_, logprob), "top_logprobs": [entry(*rival) for rival in top]}
        for id_, logprob, top in said.scored()
    ]
    return {"content": content, "refusal": None}


def _text_logprobs(model: GeneratorInterface, said: Transcript, at: int) -> shapes.TextLogprobs:
    found = shapes.TextLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
    for id_, logprob, top in said.scored():
        rivals: dict[str, float] = {}
        for rival, its in (*top, (id_, logprob)):  # two tokens may be spelled alike
            rivals.setdefault(model.label(rival), max(its, _LEAST))
        found["tokens"].append(model.label(id_))
        found["token_logprobs"].append(max(logprob, _LEAST))
        found["top_logprobs"].append(rivals)
        found["text_offset"].append(at)
        at += _characters(model, id_)
    return found


def _characters(model: GeneratorInterface, id_: int) -> int:
    """That begin in the token."""
    speller = model.speller
    return len(speller.bytes_of(id_).translate(None, _CONTINUATIONS)) if speller.is_text(id_) else 0
