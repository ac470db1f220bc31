"""The routes of text-embeddings-inference that need only a tokenizer."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import TypedDict

from tokenizers import Encoding

from crosslane.engine.interface import Interface
from crosslane.errors import InputError
from crosslane.server.apis.endpoint import Body, Endpoint, dump, parse
from crosslane.server.generation.interface import GeneratorInterface
from crosslane.server.intake import Intake, Routed, check_ids, too_large
from crosslane.server.job import Job

MAX_TOKENIZED = 2**20  # characters or ids. The reply has about 60 bytes for each token.


class TokenizeRequest(Routed, kw_only=True):
    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None


class DecodeRequest(Routed, kw_only=True):
    ids: list[int | list[int]]
    skip_special_tokens: bool = True


class Token(TypedDict):
    """`start` and `stop` count the bytes of the text in UTF-8, with any prompt before it."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


def _tokenize(intake: Intake, body: Body) -> Job:
    request = parse(body, TokenizeRequest)
    model = intake.open_tokenizer(request)
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    if isinstance(model, GeneratorInterface) and request.prompt_name is not None:
        raise InputError(f"{model.name} has no named prompts; leave prompt_name out")
    prompt = model.prompt(request.prompt_name)[0] if isinstance(model, Interface) else ""
    intake.count(len(texts), characters := sum(map(len, texts)) + len(prompt) * len(texts))
    if characters > MAX_TOKENIZED:
        raise too_large(characters, MAX_TOKENIZED, "characters")
    texts = [prompt + text for text in texts]
    if isinstance(model, GeneratorInterface):
        encode = partial(model.tokenizer.encode, add_special_tokens=request.add_special_tokens)
        return intake.answered(model.name, dump([[*_tokens(t, encode(t))] for t in texts]))
    template, spell = model.packer.template, model.signature.tokenization.tokenizer.id_to_token
    before, after = (
        [Token(id=id_, text=spell(id_) or "", special=True, start=None, stop=None) for id_ in ids]
        * request.add_special_tokens
        for ids in (template.before, template.after)
    )
    found = zip(texts, model.packer.reader.encodings(texts), strict=True)
    return intake.answered(model.name, dump([[*before, *_tokens(*each), *after] for each in found]))


def _tokens(text: str, encoding: Encoding) -> Iterator[Token]:
    bytes_before = list(accumulate((len(character.encode()) for character in text), initial=0))
    found = encoding.ids, encoding.offsets, encoding.special_tokens_mask, encoding.tokens
    for id_, (a, b), is_added, name in zip(*found, strict=True):
        if is_added:
            yield Token(id=id_, text=name, special=True, start=None, stop=None)
        else:
            start, stop = bytes_before[a], bytes_before[b]
            yield Token(id=id_, text=text[a:b], special=False, start=start, stop=stop)


def _decode(intake: Intake, body: Body) -> Job:
    request = parse(body, DecodeRequest)
    model = intake.open_tokenizer(request)
    if isinstance(model, GeneratorInterface):
        tokenizer, vocabulary = model.tokenizer, model.vocabulary
    else:
        tokenizer, vocabulary = model.signature.tokenization.tokenizer, model.signature.vocabulary
    bare = [item for item in request.ids if isinstance(item, int)]
    lists = [item for item in request.ids if isinstance(item, list)]
    if bare and lists:
        raise InputError("ids mixes bare token ids with lists; make each a list")
    intake.count(len(rows := [bare] if bare else lists))
    if (count := sum(map(len, rows))) > MAX_TOKENIZED:
        raise too_large(count, MAX_TOKENIZED, "ids")
    for index, ids in enumerate(rows):
        check_ids(index, ids, vocabulary)
    texts = [tokenizer.decode(row, request.skip_special_tokens) for row in rows]
    return intake.answered(model.name, dump(texts))


ENDPOINTS = [
    Endpoint(path, summary, (request,), (reply,), prepare, runs_model=False)
    for path, summary, request, reply, prepare in (
        ("/tokenize", "Texts to tokens", TokenizeRequest, list[list[Token]], _tokenize),
        ("/decode", "Token ids to texts", DecodeRequest, list[str], _decode),
    )
]
