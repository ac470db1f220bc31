"""The cache's policy under any order of events, against a cache that records what it holds."""

from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from crosslane.program import PAGE_TOKENS
from crosslane.scheduling.sequences import Budget, Sequence, Sequences

ONLINE, OFFLINE = False, True
SEEN = Counter()  # the rare events, which the examples must reach


def history(ids):
    """For each position, a number that stands for all the tokens up to it."""
    marks = [0]
    for id_ in ids:
        marks.append(hash((marks[-1], id_)))
    return marks[1:]


def slots(stretch, start, stop):
    return [(stretch.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(start, stop)]


def pages_of(stretch):
    return stretch.pages[: -(-(stretch.start + len(stretch.ids)) // PAGE_TOKENS)]


class Machine(RuleBasedStateMachine):
    """A lane plans only when the real loop would be awake. Its step is suspended until `ends`."""

    sequences = None

    @initialize(
        pages=st.integers(2, 10),
        tokens=st.sampled_from([7, 40, 200]),
        picks=st.sampled_from([2, 5, 64]),
    )
    def begin(self, pages, tokens, picks):
        self.budget = Budget(tokens, picks)
        self.sequences = Sequences(pages, self.budget, self.budget)
        self.cache = {}  # by page and row
        self.live = {}  # each sequence, and the position of the next row that it must get
        self.scoring = set()
        self.steps = {ONLINE: {}, OFFLINE: {}}
        self.awake = set()

    @rule(
        offline=st.booleans(),
        fork=st.sampled_from([0, 31, 32, 70, 999]),
        branch=st.integers(1, 2),
        length=st.sampled_from([1, 2, 30, 31, 32, 33, 63, 64, 65, 95, 128, 999]),
        new=st.sampled_from([0, 1, 3, 40, 70]),
    )
    def arrives(self, offline, fork, branch, length, new):
        """Prompts are alike up to `fork`. One with no new tokens is scored."""
        longest = self.sequences.longest
        ids = [branch * (at >= fork) for at in range(min(length, longest - 1))]
        most = min(len(ids) + new, longest)
        sequence = Sequence(ids, most, offline, len(ids) - 1 if new else 0)
        self.sequences.add(sequence)
        self.live[sequence] = sequence.wanted
        if not new:
            self.scoring.add(sequence)
        self.awake.add(offline)
        self.plans(offline)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 9))
    def leaves(self, index):
        sequence = list(self.live)[index % len(self.live)]
        SEEN["left in flight"] += sequence in self.steps[sequence.offline]
        del self.live[sequence]
        self.sequences.drop(sequence)
        self.sequences.drop(sequence)
        self.awake.add(sequence.offline)
        self.attend()

    @rule(offline=st.booleans(), count=st.sampled_from([1, 2, 10, 35]))
    def runs(self, offline, count):
        for _ in range(count):
            self.ends(offline, failed=False)
            self.plans(offline)

    @rule(offline=st.booleans())
    def plans(self, offline):
        if self.steps[offline] or offline not in self.awake:
            return
        holders = [each for each in self.live if each.pages]
        available = self.sequences.pages.available
        self.steps[offline] = step = dict(self.sequences.plan(offline))
        if not step:
            self.awake.discard(offline)
        self.attend()

        for evicted in (each for each in holders if not each.pages):
            assert evicted.offline or not offline
            SEEN[f"evicted {'offline' if evicted.offline else 'online'}"] += 1
            SEEN["evicted while suspended"] += evicted in self.steps[OFFLINE]
        if offline and self.sequences.pages.available < available:
            assert self.sequences.pages.available >= self.sequences.reserve
        assert sum(len(each.ids) for each in step.values()) <= self.budget.tokens
        assert sum(each.picked for each in step.values()) <= self.budget.picks
        for sequence, stretch in step.items():
            start, end = stretch.start, stretch.start + len(stretch.ids)
            assert (sequence in self.live, sequence.offline) == (True, offline)
            assert start < end
            assert stretch.picked <= end - start
            assert stretch.ids == sequence.ids[start:end]
            self.check_earlier(sequence, stretch)
            self.cache.update(dict.fromkeys(slots(stretch, start, end), sequence))  # half written
            SEEN["shared"] += sequence not in holders and start > 0

    @rule(offline=st.booleans(), failed=st.sampled_from([False, False, True]))
    def ends(self, offline, failed):
        step, self.steps[offline] = self.steps[offline], {}
        if not step:
            return
        done = []
        for sequence, stretch in step.items():
            start, end = stretch.start, stretch.start + len(stretch.ids)
            self.check_earlier(sequence, stretch)
            assert all(self.cache[slot] is sequence for slot in slots(stretch, start, end))
            if failed:
                self.live.pop(sequence, None)
                continue
            marks = history(sequence.ids[:end])
            self.cache.update(zip(slots(stretch, start, end), marks[start:], strict=True))
            if sequence in self.live and stretch.picked:
                assert self.live[sequence] == end - stretch.picked  # each row comes once, in order
                self.live[sequence] = end
                if sequence not in self.scoring:
                    assert (stretch.picked, end) == (1, len(sequence.ids))
                    sequence.ids.append(marks[-1] % 2)
                if (end if sequence in self.scoring else len(sequence.ids)) == sequence.most:
                    done.append(sequence)
        self.sequences.finish(offline, failed)
        for sequence in done:
            del self.live[sequence]
            self.sequences.drop(sequence)
        self.attend()

    def attend(self):
        if self.sequences.stirred:
            self.sequences.stirred = False
            self.awake |= {ONLINE, OFFLINE}

    def check_earlier(self, sequence, stretch):
        held = [self.cache.get(slot) for slot in slots(stretch, 0, stretch.start)]
        assert held == history(sequence.ids[: stretch.start])

    @invariant()
    def pages_are_held_by_the_living_and_by_steps_alone(self):
        flying = [stretch for step in self.steps.values() for stretch in step.values()]
        held = {page for each in [*self.live, *flying] for page in each.pages}
        assert len(held) == self.sequences.pages.count - self.sequences.pages.available
        assert all(0 <= page < self.sequences.pages.count for page in held)
        bulk = [each for each in self.live if each.offline] + [*self.steps[OFFLINE].values()]
        bulk_pages = {page for each in bulk for page in each.pages}
        assert len(bulk_pages) <= self.sequences.pages.count - self.sequences.reserve

    @invariant()
    def nobody_else_uses_a_page_that_is_being_written(self):
        flying = [stretch for step in self.steps.values() for stretch in step.values()]
        users = Counter(page for stretch in flying for page in pages_of(stretch))
        for stretch in flying:
            assert all(
                users[page] == 1 for page in pages_of(stretch)[stretch.start // PAGE_TOKENS :]
            )

    def teardown(self):
        """Left alone, every sequence gets to its end, and gives its pages back."""
        if self.sequences is None:
            return
        for _ in range(2 * self.sequences.longest * len(self.live) + 2):
            for offline in (ONLINE, OFFLINE):
                self.runs(offline, 1)
            if not self.awake:
                break
        assert not self.live
        assert self.sequences.pages.available == self.sequences.pages.count


def test_any_order_of_events_keeps_the_cache_right_and_ends_every_sequence():
    quick = settings(
        max_examples=120,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=quick)
    rare = (
        "shared",
        "left in flight",
        "evicted online",
        "evicted offline",
        "evicted while suspended",
    )
    assert all(SEEN[event] for event in rare), SEEN
