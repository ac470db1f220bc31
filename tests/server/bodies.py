"""A good body for each encoder route, with every field that it knows, and ways to spoil one."""

import json

_ROUTED = {"priority": 0, "service_tier": "auto"}
_CUT = {"truncate": True, "truncation_direction": "left"}
_EMBED = {**_ROUTED, **_CUT, "model": "embedder", "prompt_name": "query"}
_RANK = {**_ROUTED, **_CUT, "model": "reranker", "query": "cat"}
_OPENAI = {**_EMBED, "input": ["cat", [7]], "dimensions": 8, "encoding_format": "base64"}
_TEI = {**_EMBED, "inputs": ["cat", [7]], "dimensions": 8, "normalize": True}
_COHERE = {
    **_RANK,
    "documents": ["cat", {"text": "dog"}],
    "top_n": 1,
    "return_documents": True,
    "rank_fields": ["text"],
    "max_tokens_per_doc": 9,
}
_COHERE_EMBED = {
    **_ROUTED,
    "model": "embedder",
    "texts": ["cat", "dog"],
    "input_type": "search_query",
    "embedding_types": ["float", "ubinary"],
    "output_dimension": 8,
    "truncate": "START",
}
_TEI_RANK = {**_RANK, "texts": ["cat", "dog"], "raw_scores": True, "return_text": True}
_SENTENCES = {"source_sentence": "cat", "sentences": ["dog"]}
_TOKENS = {**_ROUTED, "model": "embedder"}

GOOD = {
    "/v1/embeddings": _OPENAI,
    "/embeddings": _OPENAI,
    "/v1/rerank": _COHERE,
    "/v2/rerank": _COHERE,
    "/v1/embed": _COHERE_EMBED,
    "/v2/embed": _COHERE_EMBED,
    "/embed": _TEI,
    "/embed_all": {**_EMBED, "inputs": ["cat", [7]]},
    "/rerank": _TEI_RANK,
    "/predict": {
        **_ROUTED,
        **_CUT,
        "model": "classifier",
        "inputs": [["cat"], ["cat", "dog"]],
        "raw_scores": False,
        "parameters": {"top_k": 2, "function_to_apply": "softmax"},
    },
    "/similarity": {
        **_TOKENS,
        "inputs": _SENTENCES,
        "parameters": {**_CUT, "prompt_name": "query"},
    },
    "/tokenize": {**_TOKENS, "inputs": ["cat"], "add_special_tokens": True, "prompt_name": "query"},
    "/decode": {**_TOKENS, "ids": [[7, 8]], "skip_special_tokens": True},
    "/": _TEI,
    "/invocations": _TEI_RANK,
}

_SAMPLED = {
    **_ROUTED,
    "model": "writer",
    "max_tokens": 2,
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "presence_penalty": 0.1,
    "repetition_penalty": 1.1,
    "seed": 1,
    "stop": ["dog"],
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    "stream_options": {"include_usage": True},
    "tools": [],
}
_MESSAGES = [
    {"role": "system", "content": "cat"},
    {"role": "user", "content": [{"type": "text", "text": "dog"}]},
]
GENERATING = {
    "/v1/completions": {**_SAMPLED, "prompt": ["cat", [7]], "logprobs": 1},
    "/v1/chat/completions": {
        **_SAMPLED,
        "messages": _MESSAGES,
        "logprobs": True,
        "top_logprobs": 1,
    },
}


def places(value, at=()):
    """The way to each part of a body, and that part."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*at, key), part
            yield from places(part, (*at, key))


def replaced(body, at, new):
    if not at:
        return new
    copy = body.copy()
    copy[at[0]] = replaced(body[at[0]], at[1:], new) if at[1:] else new
    return copy


def spliced(body, at, raw):
    """With bytes that no encoder would write."""
    return json.dumps(replaced(body, at, "@")).encode().replace(b'"@"', raw)
