"""Chat templates, rendered as Transformers does, in a sandbox that also bounds time and memory.

A template is a program that came with a checkpoint. Jinja's sandbox keeps it from Python's
insides, but not from looping for ever or building a string of a terabyte. So each turn of a loop
and each call looks at the clock, and each value that is built is weighed.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from crosslane.errors import CheckpointError, InputError

MAX_SOURCE = 100_000  # characters
MAX_SECONDS = 2.0  # of the thread's own time, so that a busy machine makes no difference
_MAX_BUILT = 2**28  # characters, over all the values of a render
_MAX_WIDTH = 10_000  # of padding, and of a number in bits
_ITEM = 16  # what a place in a list weighs
# Filters and methods whose result can be as large as the product of their arguments.
_FORMATS = frozenset({"format", "format_map", "strftime_now"})
_MULTIPLIERS = _FORMATS | {
    *("batch", "center", "expandtabs", "indent", "join", "ljust", "replace", "rjust", "round"),
    *("slice", "to_bytes", "tojson", "translate", "urlize", "wordwrap", "zfill"),
}
_FIELD_WIDTH = re.compile(r"[%:][^\s%:}\d]{0,40}(\d[\d.]*)")


class ChatTemplate:
    def __init__(self, source: str) -> None:
        try:
            if len(source) > MAX_SOURCE:
                raise TemplateSyntaxError(f"it has over {MAX_SOURCE:,} characters", 1)
            sandbox = _Sandbox()
            tree = _Metering().visit(sandbox.parse(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))
        except (TemplateSyntaxError, SyntaxError, RecursionError, ValueError) as error:
            raise CheckpointError(
                f"the model's chat template cannot be read ({error}); give the prompt as a string"
            ) from None

    def render(
        self, messages: list[dict[str, str]], special_tokens: Mapping[str, str], longest: int
    ) -> str:
        """Up to where the assistant's answer starts. No value may pass `longest` characters."""
        # Lists of messages weigh more than their text, and a template has text of its own.
        before = _budget.set(_Budget(longest + MAX_SOURCE + 8 * _ITEM * len(messages)))
        try:
            return self._template.render(
                special_tokens,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
            )
        except InputError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise InputError(
                f"the model's chat template fails on these messages ({error!s:.300}); "
                "change them, or give the prompt as a string"
            ) from None
        finally:
            _budget.reset(before)


class _Budget:
    def __init__(self, largest: int) -> None:
        self._largest, self._left = largest, _MAX_BUILT
        self._end = time.thread_time() + MAX_SECONDS

    def spend(self, size: int) -> None:
        self._left -= size
        if size > self._largest or self._left < 0:
            raise OverflowError("it builds too much text")
        if time.thread_time() > self._end:
            raise TimeoutError(f"it runs for over {MAX_SECONDS:g} seconds")

    def foresee(self, size: int) -> None:
        if size > self._left:
            raise OverflowError("it builds too much text")

    def weigh(self, value: object) -> int:
        """About the length of its text, in which a list that is held twice appears twice."""
        size, pending = 0, [value]
        while pending and size <= self._largest:
            item = pending.pop()
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, int):
                if item.bit_length() > _MAX_WIDTH:
                    raise OverflowError("it builds too large a number")
                size += item.bit_length() // 3
            elif isinstance(item, list | tuple | set | dict | MappingView):
                size += _ITEM * len(item)
                pending += (*item, *item.values()) if isinstance(item, dict) else item  # type: ignore[arg-type]
        return size


# Unset while a template compiles, so that Jinja's folding of constants gives up on what is metered.
_budget: ContextVar[_Budget] = ContextVar("budget")


def _weighed(value: Any) -> Any:
    budget = _budget.get()
    budget.spend(budget.weigh(value))
    return value


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.spend(_ITEM)
        yield item


def _joined(pieces: Iterable[object]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for piece in pieces:
        kept.append(str(piece))
        size += len(kept[-1])
        budget.foresee(size)
    budget.spend(size)
    return "".join(kept)


def _foresee(name: str, subject: object, arguments: Iterable[object]) -> None:
    """Refuse a call whose result could be huge, before it is made."""
    budget, arguments = _budget.get(), list(arguments)
    widths = [abs(each) for each in arguments if isinstance(each, int)]
    if name in _FORMATS and isinstance(subject, str):
        if not re.search(r"%[^%\s]{0,40}\*|:[^}]{0,40}\{", subject):  # no argument is a width
            widths = []
        widths += [int(n or 0) for field in _FIELD_WIDTH.findall(subject) for n in field.split(".")]
    if max(widths, default=0) > _MAX_WIDTH:
        raise OverflowError("it pads too widely")
    budget.foresee(budget.weigh(subject) * max([1, *widths, *map(budget.weigh, arguments)]))


def _listed(arguments: Iterable[Any]) -> list[Any]:
    """What is lazy has no weight until it is run."""
    return [list(_paced(a)) if isinstance(a, Iterator | range) else a for a in arguments]


def _metered(name: str, filter_: Callable[..., Any]) -> Callable[..., Any]:
    subject = int(hasattr(filter_, "jinja_pass_arg"))  # it comes after what Jinja passes

    @wraps(filter_)
    def metered(*arguments: Any, **named: Any) -> Any:
        _budget.get().spend(0)
        if name in _MULTIPLIERS:
            arguments = tuple(_listed(arguments))
            _foresee(name, arguments[subject], (*arguments[subject + 1 :], *named.values()))
        result = filter_(*arguments, **named)
        return _paced(result) if isinstance(result, Iterator) else _weighed(result)

    return metered


class _Metering(NodeTransformer):
    """Sends through a filter what the sandbox has no hook for."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("paced", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("weighed", piece) for piece in node.nodes]
        elif isinstance(node, nodes.Concat):
            return _through("joined", nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple | nodes.Getitem):
            builds = not isinstance(node, nodes.Getitem) or isinstance(node.arg, nodes.Slice)
            if builds and getattr(node, "ctx", "load") == "load":
                return _through("weighed", node)
        return node


def _through(filter_: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, filter_, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds can change after it is weighed


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_joined)

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        offered = {**self.filters, "tojson": _tojson}
        self.filters = {name: _metered(name, filter_) for name, filter_ in offered.items()}
        self.filters |= {"paced": _paced, "weighed": _weighed, "joined": _joined}
        del self.globals["lipsum"]
        self.globals |= {
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _weighed([arguments, [named[key] for key in named if key[0] != "_"]])  # not Jinja's own
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if (name := getattr(method, "__name__", None)) in _MULTIPLIERS:
            arguments = tuple(_listed(arguments))
            given = (named[key] for key in named if key[0] != "_")
            _foresee(name, getattr(method, "__self__", None), (*arguments, *given))
        return _weighed(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%" and isinstance(left, str | bytes):
            text = left if isinstance(left, str) else left.decode("latin-1")
            _foresee("format", text, right if isinstance(right, tuple) else [right])
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * right > _MAX_WIDTH:
                raise OverflowError("it builds too large a number")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.spend(max(times, 0) * budget.weigh(repeated))
        return _weighed(super().call_binop(context, operator, left, right))


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML, and sorts."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message!s:.300}")


def _strftime_now(format_: str) -> str:
    _foresee("strftime_now", format_, ())
    return datetime.now().strftime(format_)
