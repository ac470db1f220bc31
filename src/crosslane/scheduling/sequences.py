"""Which tokens go into each step of a decoder, and which sequences hold its cache's pages.

An online and an offline lane share the cache. Each plans a step, runs it and finishes it, in its
own time: the offline step may be suspended while any number of online ones come and go.

Online sequences are senior to offline ones, and older ones to newer. Pages are taken only from a
junior, so the most senior always gets to its end. An evicted sequence keeps its tokens and its
place in the queue, and is computed again from as much of its prefix as is still there.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from crosslane.errors import InputError
from crosslane.program import PAGE_TOKENS, Stretch
from crosslane.scheduling.pages import Pages, key_after

LEAST_PAGES = 2  # one for a sequence, and one in reserve
_RESERVED = 8  # one page in so many
# Beside online decodes, prompts get one token in so many of a step's budget, or a matrix tile.
_BESIDE_DECODES, _TILE = 16, 16

_seniority = attrgetter("number")


def longest_in(pages: int) -> int:
    """The most tokens of a sequence that is sure to fit, at either priority."""
    return (pages - max(pages // _RESERVED, 1)) * PAGE_TOKENS


def pages_for(tokens: int) -> int:
    """A size of cache whose `longest_in` is at least this."""
    pages = -(-tokens // PAGE_TOKENS)
    return pages + max(pages // (_RESERVED - 1), 1)


class Sequence:
    """Its owner appends to `ids` the token that it makes of a step's pick, or drops it."""

    def __init__(self, ids: list[int], most: int, offline: bool, wanted: int) -> None:
        self.ids, self.offline = ids, offline
        self.most = most  # that `ids` may grow to
        self.wanted = wanted  # the first position whose logits it has yet to get
        self.number = -1  # in the order of arrival
        self.pages: list[int] = []  # none while it waits
        self.written = 0  # how many of its tokens those hold
        self.in_flight = False
        self._keys: list[bytes] = []

    def key(self, page: int) -> bytes:
        keys = self._keys
        while len(keys) <= page:
            start = len(keys) * PAGE_TOKENS
            keys.append(key_after(keys[-1] if keys else b"", self.ids[start : start + PAGE_TOKENS]))
        return keys[page]


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Budget:
    """The most that one step holds."""

    tokens: int
    picks: int


@dataclass
class _Lane(Generic[S]):
    budget: Budget
    waiting: list[S] = field(default_factory=list)  # by seniority
    running: list[S] = field(default_factory=list)  # likewise. These have pages.
    step: dict[S, Stretch] = field(default_factory=dict)  # in flight
    # The pages of sequences that were dropped or evicted while in that step.
    pinned: list[list[int]] = field(default_factory=list)


class Sequences(Generic[S]):
    def __init__(self, pages: int, online: Budget, offline: Budget) -> None:
        self.pages = Pages(pages)
        self.longest = longest_in(pages)
        # Offline work leaves these free, so a query need not wait for a suspended step's pages.
        self.reserve = pages - self.longest // PAGE_TOKENS
        self.evictions = 0
        # Set when a lane that could plan nothing may now do better. Whoever wakes it clears this.
        self.stirred = False
        self._lanes: tuple[_Lane[S], _Lane[S]] = _Lane(online), _Lane(offline)
        self._arrivals = 0
        self._online_is_short = False  # of pages. Offline work takes none meanwhile.

    def has_work(self, offline: bool) -> bool:
        lane = self._lanes[offline]
        return bool(lane.running or lane.waiting)

    def add(self, sequence: S) -> None:
        if sequence.most > self.longest:
            raise InputError(
                f"a sequence of {sequence.most:,} tokens cannot fit in a cache that holds "
                f"{self.longest:,}; shorten it, or load the model with a larger cache"
            )
        sequence.number, self._arrivals = self._arrivals, self._arrivals + 1
        self._lanes[sequence.offline].waiting.append(sequence)

    def drop(self, sequence: S) -> None:
        """It has ended, or is no longer wanted. This may be done at any time, and twice."""
        lane = self._lanes[sequence.offline]
        line = lane.running if sequence.pages else lane.waiting
        place = bisect_left(line, sequence.number, key=_seniority)
        if place == len(line) or line[place] is not sequence:
            return
        del line[place]
        pages, sequence.pages, sequence.written = sequence.pages, [], 0
        if pages and sequence.in_flight:
            lane.pinned.append(pages)
        elif pages:
            self._release(pages)

    def plan(self, offline: bool) -> dict[S, Stretch]:
        """The lane's next step, which is in flight until `finish`. It is empty if none can run."""
        lane, is_short = self._lanes[offline], False
        step: dict[S, Stretch] = {}
        prompts: list[S] = []
        for sequence in lane.running.copy():
            start = sequence.written
            if not sequence.pages:  # a senior has just evicted it
                continue
            if len(sequence.ids) - start > 1:
                prompts.append(sequence)
            elif start < len(sequence.pages) * PAGE_TOKENS or self._grow(sequence):
                step[sequence] = Stretch(sequence.ids[start:], start, sequence.pages, 1)
            else:
                is_short = True
        if prompts or lane.waiting:
            is_short = self._add_prompts(step, prompts, offline, is_short)
        if not offline:
            self.stirred |= self._online_is_short and not is_short
            self._online_is_short = is_short
        for sequence in step:
            sequence.in_flight = True
        lane.step = step
        return step

    def finish(self, offline: bool, failed: bool = False) -> None:
        """The step is over. If it failed, its sequences are dropped and nothing is shared."""
        lane = self._lanes[offline]
        for sequence, (ids, start, pages, _) in lane.step.items():
            sequence.in_flight = False
            if failed:
                self.drop(sequence)
                continue
            end = start + len(ids)
            for filled in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
                self.pages.publish(pages[filled], sequence.key(filled))
            sequence.wanted = max(sequence.wanted, end)
            if sequence.pages:
                sequence.written = end
        lane.step = {}
        while lane.pinned:
            self._release(lane.pinned.pop())

    def _add_prompts(
        self, step: dict[S, Stretch], prompts: list[S], offline: bool, is_short: bool
    ) -> bool:
        """Fill what the decodes leave, a chunk of each. Returns whether anyone lacks pages."""
        lane = self._lanes[offline]
        budget = lane.budget
        tokens, picks = budget.tokens - len(step), budget.picks - len(step)
        if step and not offline:
            tokens = min(tokens, max(budget.tokens // _BESIDE_DECODES, _TILE, len(step)))
        while tokens and picks:
            if prompts:
                sequence = prompts.pop(0)
            elif (
                is_short
                or not lane.waiting
                or len(lane.running) >= min(budget.tokens, budget.picks)
            ):
                break
            elif not self._admit(sequence := lane.waiting[0]):
                return True
            start, wanted = sequence.written, sequence.wanted
            end = min(len(sequence.ids), start + tokens, wanted + picks)
            picked = max(end - wanted, 0)
            step[sequence] = Stretch(sequence.ids[start:end], start, sequence.pages, picked)
            tokens, picks = tokens - (end - start), picks - picked
        return is_short

    def _admit(self, sequence: S) -> bool:
        """It gets pages for all its tokens or for none, so two half-read prompts cannot jam."""
        lane, pages = self._lanes[sequence.offline], []
        for index in range(sequence.wanted // PAGE_TOKENS):
            if (page := self.pages.share(sequence.key(index))) is None:
                break
            pages.append(page)
        needed = -(-len(sequence.ids) // PAGE_TOKENS) - len(pages)
        # Bulk work would fill the cache to the brim, and be evicted as soon as a senior grew.
        margin = len(lane.running) if sequence.offline else 0
        if not self._make_room(sequence, needed + margin):
            self.pages.release(pages)
            return False
        sequence.written = len(pages) * PAGE_TOKENS
        sequence.pages = pages + [self.pages.take() for _ in range(needed)]
        insort(lane.running, lane.waiting.pop(0), key=_seniority)
        return True

    def _grow(self, sequence: S) -> bool:
        if has_room := self._make_room(sequence, 1):
            sequence.pages.append(self.pages.take())
        return has_room

    def _make_room(self, sequence: S, needed: int) -> bool:
        """Evict as few as will do, or none if that would not help. Returns if there is room."""
        if sequence.offline:
            if self._online_is_short:
                return False
            needed += self.reserve
        if needed <= self.pages.available:
            return True
        victims = self._victims(sequence)
        holdings = (pages for _, pages in victims)
        count = self.pages.releases_to_free(needed - self.pages.available, holdings)
        for victim, _ in victims[: count or 0]:
            if victim is not None:
                self.drop(victim)
                insort(self._lanes[victim.offline].waiting, victim, key=_seniority)
                self.evictions += 1
        return needed <= self.pages.available

    def _victims(self, sequence: S) -> list[tuple[S | None, list[int]]]:
        """Those whose pages it may have, in the order that it takes them."""
        victims: list[tuple[S | None, list[int]]] = []
        if not sequence.offline:
            # The pages of a step in flight come free only when it ends, so they come last.
            bulk = self._lanes[True]
            victims += [(each, each.pages) for each in bulk.running[::-1] if not each.in_flight]
            victims += [(None, pages) for pages in bulk.pinned]
            victims += [(each, each.pages) for each in bulk.running[::-1] if each.in_flight]
        if sequence.pages:  # one that has not begun waits for its own lane's to end
            peers = self._lanes[sequence.offline].running[::-1]
            victims += [(each, each.pages) for each in peers if each.number > sequence.number]
        return victims

    def _release(self, pages: list[int]) -> None:
        self.pages.release(pages)
        self.stirred = True
