"""Turns a reranker's written prompt into the tokens around a query and a document.

The prompt is rendered once, so that a long pair is cut in its texts and never in the prompt:

    ...<Query>: | what is it?\\n | <Document>: | a lighthouse | <|im_end|>...
    before        first text      between       second text    after
"""

from dataclasses import replace
from hashlib import sha256

from crosslane.architectures import Signature
from crosslane.checkpoints import Template
from crosslane.errors import CheckpointError, InputError

# With spaces, so that a template that trims or changes a text is noticed.
_QUERY, _DOCUMENT = " \ue000Query ", " \ue000Document "
_SAMPLE = "What is it?", "A lighthouse."


def framed(name: str, signature: Signature, instruction: str) -> Signature:
    tokenization = signature.tokenization

    def ids(text: str) -> list[int]:
        return tokenization.tokenizer.encode(text, add_special_tokens=False).ids

    start, middle, end = _render(name, signature, instruction)
    before, after = start.rstrip(" "), end.lstrip("\r\n")
    rest = middle.lstrip("\r\n")
    between = rest.rstrip(" ")
    right, left = middle.removesuffix(rest), rest.removeprefix(between)
    margins = (start.removeprefix(before), right), (left, end.removesuffix(after))
    template = Template(ids(before), ids(between), ids(after), 0, margins)

    first, second = (ids(a + text + b) for text, (a, b) in zip(_SAMPLE, margins, strict=True))
    joined = template.before + first + template.between + second + template.after
    if joined != ids(start + _SAMPLE[0] + middle + _SAMPLE[1] + end):
        raise _unsupported(name, "its tokens run across the ends of the query or the document")
    if (own := len(joined) - len(first) - len(second)) + 2 > tokenization.max_length:
        raise CheckpointError(
            f"the prompt of {name} takes {own} of its {tokenization.max_length} tokens, which "
            "leaves no room for text; shorten its instruction, or raise max_seq_length"
        )
    digest = sha256(signature.weights_digest + ascii((start, middle, end)).encode()).digest()
    tokenization = replace(tokenization, template=template)
    return replace(signature, tokenization=tokenization, weights_digest=digest)


def _render(name: str, signature: Signature, instruction: str) -> tuple[str, str, str]:
    """The prompt's text before the query, between it and the document, and after that."""
    from crosslane.engine.generation.templates import ChatTemplate  # Jinja is slow to import

    assert signature.pair_prompt is not None
    source, special_tokens = signature.pair_prompt
    turns = [("system", instruction)] * bool(instruction)
    turns += ("query", _QUERY), ("document", _DOCUMENT)
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        text = ChatTemplate(source).render(messages, special_tokens, len(instruction) + 2**16)
        text.encode()
    except (InputError, UnicodeEncodeError) as error:
        raise _unsupported(name, str(error).partition("; change them")[0]) from None
    start, _, rest = text.partition(_QUERY)
    middle, found, end = rest.partition(_DOCUMENT)
    if not found or "\ue000" in start + middle + end:
        raise _unsupported(name, "it must hold the query and then the document, once and unchanged")
    return start, middle, end


def _unsupported(name: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"the chat template of {name} cannot frame a pair: {cause}; use a reranker whose template "
        "reads the roles query and document, as Qwen3-Reranker's does"
    )
