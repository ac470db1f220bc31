"""From a row of logits to a token.

This runs between two decode steps. So it makes few passes over the vocabulary, never sorts it, and
calls nothing in BLAS, whose threads would spin on the cores that the next step needs.
"""

import itertools
import math
from collections.abc import Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray

from crosslane.engine.generation.grammar import Grammar
from crosslane.engine.generation.options import MANY, Options, TokenLogprobs
from crosslane.errors import NumericalError
from crosslane.program import Draw, Floats, Ints

_COLDEST = 1e-5  # a lower temperature is greedy, and its inverse could overflow
_BLOCK = 512
_GREEDY = Draw(1.0, 1, 1.0, 0)

Indices = NDArray[np.intp]


class Sampler:
    """Picks the tokens of one sequence. What it draws depends on its own seed alone."""

    def __init__(
        self, options: Options, prompt_ids: Sequence[int], grammar: Grammar | None = None
    ) -> None:
        self._options = o = options
        greedy = o.temperature < _COLDEST or o.top_k == 1 or o.top_p == 0
        self._random = None if greedy else Random(o.seed and o.seed % 2**64)
        penalized = o.repetition_penalty != 1 or o.presence_penalty or o.frequency_penalty
        self._penalties = _Penalties(o, prompt_ids) if penalized else None
        self._matcher = None if grammar is None else grammar.start()
        self.needs_logits = bool(penalized) or grammar is not None or o.logprobs is not None

    def draw(self) -> Draw:
        """How to pick the next token. Unless it `needs_logits`, a lane can do so for `pick`."""
        if self._random is None:
            return _GREEDY
        o = self._options
        return Draw(1 / o.temperature, o.top_k or MANY, o.top_p, self._random.getrandbits(32))

    def pick(self, logits: Floats) -> tuple[int, TokenLogprobs | None]:
        """The next token, which counts as generated from here on. `logits` is left as it is."""
        token = int(logits.argmax())  # a NaN wins
        highest = float(logits[token])
        if not math.isfinite(highest):
            raise not_finite()

        scores, ids = logits, None
        if self._penalties is not None:
            scores = self._penalties.applied_to(scores)
        if self._matcher is not None:
            ids = self._matcher.allowed()
            scores = scores[ids]
        if self._random is not None:
            token = _sample(scores, self.draw())
        elif scores is not logits:
            token = int(scores.argmax())
        if ids is not None:
            token = int(ids[token])

        if self._penalties is not None:
            self._penalties.count(token)
        if self._matcher is not None:
            self._matcher.take(token)
        if self._options.logprobs is None:
            return token, None
        return token, _logprobs(logits, highest, token, self._options.logprobs)


def logprobs_of(logits: Floats, ids: Sequence[int] | Ints) -> Floats:
    """For each row, the log of the probability that it gives to its id."""
    out = np.empty(len(logits), np.float32)
    for index, (row, token) in enumerate(zip(logits, ids, strict=True)):  # a row fits the cache
        highest = float(row.max())
        if not math.isfinite(highest):
            raise not_finite()
        out[index] = float(row[token]) - _log_total(row, highest)
    return out


class _Penalties:
    """Repetition counts the prompt too, as in Transformers. The others do not, as at OpenAI."""

    def __init__(self, options: Options, prompt_ids: Sequence[int]) -> None:
        self._options = options
        seen = dict.fromkeys(prompt_ids if options.repetition_penalty != 1 else ())
        self._places = {token: place for place, token in enumerate(seen)}
        self._ids = np.fromiter(seen, np.intp, len(seen))
        self._fines = np.zeros(len(seen), np.float32)
        self._generated: set[int] = set()

    def applied_to(self, logits: Floats) -> Floats:
        scores, seen, factor = logits.copy(), logits[self._ids], self._options.repetition_penalty
        scores[self._ids] = np.where(seen < 0, seen * factor, seen / factor) - self._fines
        return scores

    def count(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._ids))
        if place == len(self._ids):
            self._ids = np.append(self._ids, token)
            self._fines = np.append(self._fines, np.float32(0))
        self._fines[place] += self._options.frequency_penalty
        if token not in self._generated:
            self._generated.add(token)
            self._fines[place] += self._options.presence_penalty


def _sample(scores: Floats, draw: Draw) -> int:
    """Temperature, then top-k, then top-p, in the order of Transformers."""
    kept = None
    if draw.top_k < len(scores):
        kept = _best(scores, draw.top_k)
        scores = scores[kept]
    highest = float(scores.max())
    if not math.isfinite(highest):  # a penalty or a grammar can leave it so
        raise not_finite()
    weights = scores - highest
    weights *= draw.coldness
    np.exp(weights, out=weights)

    index = _land(weights, draw.point(0))
    if draw.top_p < 1:
        # A token is in the nucleus if the likelier ones hold less than top_p. If the one drawn is
        # not, neither is any below it, so draw again from those above. Each miss halves what is
        # left, on average, and a hit is a fair draw from the nucleus.
        share = draw.top_p * float(weights.sum())
        for tries in itertools.count(1):
            weights *= weights > weights[index]
            if float(weights.sum()) < share:
                break
            index = _land(weights, draw.point(tries))
    return index if kept is None else int(kept[index])


def _land(weights: Floats, point: float) -> int:
    """A block, and then one of its tokens: a running sum over them all would take far longer."""
    start = 0
    if len(weights) > _BLOCK:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
        block = int(sums.searchsorted(target := point * sums[-1]))
        before = sums[block - 1] if block else 0.0
        start, point = _BLOCK * block, (target - before) / (sums[block] - before)
    sums = weights[start : start + _BLOCK].cumsum(dtype=np.float64)
    # The point is above 0 and at most 1, so it never falls on a weight of 0.
    return start + int(sums.searchsorted(point * sums[-1]))


def _best(scores: Floats, count: int) -> Indices:
    """Where the `count` highest scores are, and any that tie with the last of them."""
    if len(scores) < count * _BLOCK:
        return np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    # The peaks of the best `count` blocks set a floor that few scores reach.
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK))
    near = np.flatnonzero(scores >= np.partition(peaks, -count)[-count])
    found = scores[near]
    return np.compress(found >= np.partition(found, -count)[-count], near)


def _logprobs(logits: Floats, highest: float, token: int, count: int) -> TokenLogprobs:
    total = _log_total(logits, highest)
    top = []
    if count:
        ids = _best(logits, min(count, len(logits)))
        ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
        top = [(id_, float(logits[id_]) - total) for id_ in ids.tolist()]
    return TokenLogprobs(float(logits[token]) - total, top)


def _log_total(logits: Floats, highest: float) -> float:
    shifted = logits - highest
    return highest + math.log(np.exp(shifted, out=shifted).sum())


def not_finite() -> NumericalError:
    return NumericalError(
        0, "gets NaN or infinity from the model; try fp32, or check the model's weights"
    )
