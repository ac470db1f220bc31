"""Refusing the options of OpenAI's completions that would have to be ignored.

Clients send many of them with a value that asks for nothing, and null always does that.
"""

from collections.abc import Mapping

from msgspec import Struct

from crosslane.server.faults import Fault, Refusal

Idle = Mapping[str, tuple[object, ...]]

OF_A_REQUEST: Idle = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "min_p": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "prompt_cache_retention": ("in_memory",),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
}
OF_A_MESSAGE: Idle = {"annotations": ([],), "name": ("",), "tool_calls": ([],)}
OF_A_STREAM: Idle = {"include_obfuscation": (False,)}


def unsupported(name: str, way_out: str = "leave it out", value: str = "") -> Refusal:
    name = name[:100]
    subject = f"{name} {value[:100]!r}" if value else name
    return Refusal(Fault.UNSUPPORTED, f"{subject} is not supported; {way_out}", name)


def screen(given: object, shape: type[Struct], at: str = "", idle: Idle | None = None) -> None:
    """Refuse what `shape` has no field for. What is no object is left for the parser to refuse."""
    if isinstance(given, dict):
        for name, value in given.items():
            is_idle = value is None or value in (idle or {}).get(name, ())
            if not is_idle and name not in shape.__struct_encode_fields__:
                raise unsupported(at + name)
