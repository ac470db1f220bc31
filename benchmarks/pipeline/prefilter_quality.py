"""How often a prefilter changes the best results, with real models and real questions, on the CPU.

Each pair is reranked once. What each `keep` would give is worked out from those scores and the
prefilter's cosines, and the first two questions are checked against the real call.
"""

import random
from dataclasses import dataclass
from statistics import mean

import numpy as np

import crosslane
from benchmarks import BenchmarkError
from benchmarks.models import MINILM
from benchmarks.pipeline import Outcome, faq
from benchmarks.pipeline.rig import Rig
from benchmarks.results import Figure, Unit
from crosslane.program import Floats

_KEEPS = (20, 50, 100)
_TOP = 10
# In another batch a 16-bit cosine moves a little, and a document at the cut may swap with the next.
_COSINE_SLACK, _SCORE_SLACK = 0.002, 0.02


@dataclass(frozen=True)
class Change:
    """Between one question's best documents with a prefilter, and without."""

    first: bool
    overlap: float  # the share of the top that is still there


def measure(rig: Rig, cross_encoder: str) -> Outcome:
    options = rig.options
    if not rig.checkpoint.is_real:
        raise BenchmarkError(f"this needs the real {MINILM}; pass --minilm")
    questions, paragraphs = faq.read(options.python_docs)
    asked, documents = (
        _sample(questions, options.questions),
        _sample(paragraphs, options.candidates),
    )
    if len(documents) <= max(_KEEPS):
        raise BenchmarkError(f"this needs more than {max(_KEEPS)} candidates; see --candidates")

    figures, table = {}, [("prefilter", "keep", "top 1 changes", "top 10 changes", "mean overlap")]
    with crosslane.load(cross_encoder, "cpu") as reranker:
        scores = [reranker.rerank(question, documents, raw=True) for question in asked]
        for prefilter in (rig.cpu_only, rig.cpu_int8):
            vectors = prefilter.embed(documents, prompt="document", normalize=True)
            queries = prefilter.embed(asked, prompt="query", normalize=True)
            cosines = np.einsum("qd,nd->qn", queries, vectors)
            problem = None
            for index, keep in enumerate((_KEEPS[0], _KEEPS[-1])[: len(asked)]):
                real = reranker.rerank(asked[index], documents, prefilter=prefilter, keep=keep)
                if not agrees(real, scores[index], cosines[index], keep):
                    problem = f"the real call gives other results for {asked[index]!r}"
            for keep in _KEEPS:
                changes = [compare(*pair, keep) for pair in zip(scores, cosines, strict=True)]
                first = sum(change.first for change in changes)
                top = sum(change.overlap < 1 for change in changes)
                overlap = mean(change.overlap for change in changes)
                counts = (f"{count} of {len(asked)}" for count in (first, top))
                table.append((prefilter.precision, str(keep), *counts, f"{overlap:.1%}"))
                figures[f"top 10 kept, {prefilter.precision}, keep {keep}"] = Figure(
                    overlap, Unit.SHARE, problem=problem
                )
    next(iter(figures.values())).setting = (
        f"{len(asked)} of the {len(questions)} questions in Python's FAQ, each against "
        f"{len(documents)} of its {len(paragraphs)} paragraphs"
    )
    return Outcome(figures, table)


def compare(scores: Floats, cosines: Floats, keep: int) -> Change:
    """A top document that is kept is still in the top, so only those that are dropped matter."""
    survives = np.isin(_best(scores, _TOP), _best(cosines, keep))
    return Change(not survives[0], float(survives.mean()))


def agrees(real: Floats, logits: Floats, cosines: Floats, keep: int) -> bool:
    """Whether a prefiltered `rerank` kept the nearest documents, and gave them their scores."""
    kept = real >= 0
    return bool(
        kept.sum() == keep
        and cosines[kept].min() >= cosines[~kept].max() - _COSINE_SLACK
        and np.allclose(real[kept], 1 / (1 + np.exp(-logits[kept])), atol=_SCORE_SLACK)
    )


def _best(values: Floats, count: int) -> list[int]:
    return np.argsort(-values, kind="stable")[:count].tolist()


def _sample(texts: list[str], most: int) -> list[str]:
    return random.Random(0).sample(texts, min(most, len(texts)))
