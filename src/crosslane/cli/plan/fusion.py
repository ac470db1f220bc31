"""What became of an ONNX graph's nodes, for people."""

import textwrap
from collections.abc import Iterator

from crosslane.architectures.graph.imported import Account
from crosslane.cli.wording import count, printable

_INDENT = " " * 6


def paragraphs(account: Account, width: int) -> Iterator[str]:
    def wrapped(nodes: list[str]) -> list[str]:
        """No line ends between a node's name and its operator."""
        text = ", ".join(printable(node).replace(" ", "\0") for node in nodes)
        lines = textwrap.wrap(
            text, width - len(_INDENT), break_long_words=False, break_on_hyphens=False
        )
        return [_INDENT + line.replace("\0", " ") for line in lines]

    ops = count(len(account.ops), "op")
    yield f"The graph runs as {ops}. Shapes are height x width x channels."
    lines = []
    for number, op in enumerate(account.ops, 1):
        lines += [f"{number:>4}  {op.op} -> {'x'.join(map(str, op.shape))}", *wrapped(op.nodes)]
    yield "\n".join(lines)
    others = {
        "folded into constants": account.folded,
        "that only rename or rearrange, at no cost": account.views,
        "dropped, as no output needs them": account.dropped,
    }
    for fate, nodes in others.items():
        if nodes:
            yield "\n".join([f"Nodes {fate} ({len(nodes):,}):", *wrapped(nodes)])
