"""Search a folder of documents, and go on searching while it is indexed again.

python examples/search.py
python examples/search.py ~/notes "When is the boiler serviced?" "Who has the spare key?"
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

import crosslane

DOCS = Path(__file__).resolve().parent.parent / "docs"
QUESTIONS = [
    "What happens to a batch when the disk is full?",
    "Can the server stand in for OpenAI?",
    "Which file formats can be read?",
]
SUFFIXES = ".txt", ".md", ".markdown"
CANDIDATES = 6  # that the reranker reads. It is the better judge, and much the slower.


class Passage(NamedTuple):
    place: str
    text: str


class Index(NamedTuple):
    passages: list[Passage]
    vectors: np.ndarray


def read(folder: Path) -> dict[Path, str]:
    if not folder.is_dir():
        sys.exit(f"error: {folder} is not a folder")
    documents = {}
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_special = path.exists() and not path.is_file()  # a broken link gets an error, below
        if path.suffix.lower() in SUFFIXES and not is_hidden and not is_special:
            try:
                text = path.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                sys.exit(f"error: cannot read {path} as UTF-8 text ({error}); fix or move it")
            if text.strip():
                documents[path.relative_to(folder)] = text
    if not documents:
        sys.exit(f"error: {folder} has no text to index; add .txt or .md files")
    return documents


class Library:
    def __init__(self, embedder: crosslane.Model, reranker: crosslane.Model) -> None:
        self.embedder, self.reranker = embedder, reranker

    def build(self, documents: dict[Path, str], priority: str) -> None:
        paths, texts = list(documents), list(documents.values())
        chunks = self.embedder.embed_chunks(
            texts, prompt="document", normalize=True, priority=priority
        )
        passages = []
        for i, start, end in zip(chunks.index, chunks.start, chunks.end, strict=True):
            line = texts[i].count("\n", 0, start) + 1
            name = bytes(paths[i]).decode(errors="backslashreplace")
            passages.append(Passage(f"{name}:{line}", texts[i][start:end]))
        self.index = Index(passages, chunks.vectors)  # one assignment, so a search needs no lock

    def search(self, query: str) -> list[tuple[float, Passage]]:
        passages, vectors = self.index
        similarity = vectors @ self.embedder.embed([query], prompt="query")[0]
        nearest = [passages[i] for i in np.argsort(-similarity)[:CANDIDATES]]
        best = self.reranker.rank(query, [passage.text for passage in nearest], top_k=3)
        return [(score, nearest[i]) for i, score in zip(best.index, best.scores, strict=True)]


def time_search(library: Library, query: str) -> float:
    """In milliseconds. Then it pauses, as a user would, which leaves time for offline work."""
    start = time.perf_counter()
    library.search(query)
    seconds = time.perf_counter() - start
    time.sleep(seconds)
    return 1000 * seconds


def demonstrate(library: Library, folder: Path, queries: list[str]) -> None:
    for query in queries:
        print(f"\n{query}")
        for score, passage in library.search(query):
            opening = " ".join(passage.text.split())[:70]
            print(f"  {score:.3f}  {passage.place:<20} {opening}")

    stream = cycle(queries)
    idle = [time_search(library, next(stream)) for _ in range(6)]
    with ThreadPoolExecutor(1) as pool:
        reindex, busy = pool.submit(library.build, read(folder), "offline"), []
        while not reindex.done():
            busy.append(time_search(library, next(stream)))
        reindex.result()
    print(f"\nRe-indexed at offline priority; swapped in {len(library.index.passages)} passages")
    for name, times in ("idle", idle), ("during the re-index", busy):
        spread = f", median {np.median(times):.1f} ms, slowest {max(times):.1f} ms" if times else ""
        print(f"  {name}: {len(times)} searches{spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=DOCS, help="of text and Markdown")
    parser.add_argument("queries", nargs="*", default=QUESTIONS)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    args = parser.parse_args()

    documents = read(args.folder)
    with crosslane.load(args.embedder) as embedder, crosslane.load(args.reranker) as reranker:
        library = Library(embedder, reranker)
        library.build(documents, "online")  # nothing can be searched until it is done
        print(f"Indexed {len(documents)} files as {len(library.index.passages)} passages")
        demonstrate(library, args.folder, args.queries)


if __name__ == "__main__":
    try:
        main()
    except crosslane.CrosslaneError as error:
        sys.exit(f"error: {error}")
