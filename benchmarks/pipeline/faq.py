"""Real questions and their answers: Python's own FAQ, from the sources in its HTML docs."""

import re
from pathlib import Path

from benchmarks import BenchmarkError

_INSTALLED = Path("/usr/share/doc/python3/html")
_QUESTION = re.compile(r"(\S.*\?)\n([-=~^\"'])\2{3,}")  # a heading, with its underline
_MARKUP = re.compile(r":[\w:]+:(?=`)|\s<[^<>`]+>(?=`)|`_{1,2}|(?<=`)[~!]|[`*]")
_FEWEST_WORDS = 10


def read(docs: Path | None) -> tuple[list[str], list[str]]:
    """Every heading that is a question, and every paragraph of prose."""
    folder = (docs or _INSTALLED) / "_sources" / "faq"
    if not (pages := sorted(folder.glob("*.rst.txt"))):
        raise BenchmarkError(f"{folder} has no FAQ; install python3-doc, or pass --python-docs")
    return parse("\n\n".join(page.read_text(encoding="utf-8") for page in pages))


def parse(source: str) -> tuple[list[str], list[str]]:
    questions, paragraphs = {}, {}
    for block in re.split(r"\n\s*\n", source.strip("\n")):
        if heading := _QUESTION.match(block):
            questions[_plain(heading[1])] = None
            block = block[heading.end() :].lstrip("\n")
        is_prose = re.match(r"[\w`*:(\"]", block) and not re.search(r"^[-=+]{4}", block, re.M)
        if is_prose and len(block.split()) >= _FEWEST_WORDS:
            paragraphs[_plain(block)] = None
    return list(questions), list(paragraphs)


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub("", text).replace("::", ":").split())
