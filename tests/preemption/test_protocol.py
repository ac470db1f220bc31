"""The gate's protocol: the real page on a fake clock, and a model of it in single atomic steps."""

import heapq
from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from crosslane.preemption._gate import Gate

LEASE, TICK, SHORTEST_TURN, BITS = 0.1, 0.02, 0.002, 32
START, ROUNDING = 1000.0, 1e-9

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
HOLDS = st.sampled_from([0.0002, 0.001, 0.005, 0.03, 0.09])
PAUSES = st.sampled_from([0, 0.0001, 0.003, 0.02])


@dataclass(eq=False)
class Hold:
    raised: float
    has_bit: bool
    is_sound: bool  # it will be lowered within its lease


class Holders(RuleBasedStateMachine):
    """Each holder, and the watchdog, is a generator that yields the seconds until its next step."""

    def __init__(self):
        super().__init__()
        self.gate = Gate("")
        self.page = self.gate.page
        self.now, self.floor, self.owed = START, 0, 0
        self.events, self.order, self.holds = [], count(), set()
        self.start(self.watchdog())

    def start(self, steps, after=0):
        heapq.heappush(self.events, (self.now + after, next(self.order), steps))

    def watchdog(self):
        while True:
            self.page.expire(self.now)
            yield TICK

    def holder(self, seconds, pause=0, times=1, dies=False):
        for _ in range(times):
            wait = self.page.next_chance(self.now) - self.now
            assert 0 <= wait <= (1 if self.floor else 0) + ROUNDING
            yield wait
            has_bit = self.page.word.bit_count() < BITS
            self.holds.add(hold := Hold(self.now, has_bit, seconds < LEASE and not dies))
            ticket = self.page.raise_(self.now)
            assert self.page.word
            if dies:
                return
            yield seconds
            self.page.lower(ticket, self.now, self.floor)
            self.holds.remove(hold)
            yield pause

    @initialize(floor=st.sampled_from([0.1, 0.5, 0, 0.02, 0.75]))
    def set_floor(self, floor):
        self.floor = floor

    @rule(seconds=HOLDS, pause=PAUSES, times=st.sampled_from([1, 20, 200]))
    def query_again_and_again(self, seconds, pause, times):
        self.start(self.holder(seconds, pause, times))

    @rule(holders=st.integers(BITS - 2, BITS + 8), seconds=HOLDS, apart=PAUSES, dies=st.booleans())
    def crowd_in(self, holders, seconds, apart, dies):
        for i in range(holders):
            self.start(self.holder(seconds, dies=dies), i * apart)

    @rule(seconds=st.sampled_from([LEASE, 0.11, 0.15, 3]), dies=st.booleans())
    def stall(self, seconds, dies):
        self.start(self.holder(seconds, dies=dies))

    @rule(seconds=st.sampled_from([0.0005, 0.01, 0.1, 2]))
    def wait(self, seconds):
        end = self.now + seconds
        while self.events[0][0] <= end:
            time, _, steps = heapq.heappop(self.events)
            self.advance(time)
            if (after := next(steps, None)) is not None:
                self.start(steps, after)
            self.check()
        self.advance(end)

    def advance(self, time):
        """Time that is lost to a dead or stalled holder is not made up for."""
        is_held = self.page.word and any(hold.is_sound for hold in self.holds)
        share = 0 if is_held else 1
        self.owed = max(0, self.owed + (time - self.now) * (self.floor - share))
        self.now = time

    def check(self):
        ages = [self.now - hold.raised for hold in self.holds if hold.has_bit]
        leased = sum(age < LEASE - ROUNDING for age in ages)
        unexpired = sum(age <= LEASE + TICK + ROUNDING for age in ages)
        assert leased <= self.page.word.bit_count() <= unexpired
        # A hold is paid for only once it ends, and the debt grows until a turn outlasts those left.
        assert self.owed <= LEASE * (1 + 2 * self.floor) + SHORTEST_TURN

    def teardown(self):
        self.wait(3)  # a shortfall takes time to show
        self.page.expire(self.now + LEASE + ROUNDING)
        assert self.page.word == 0
        for _ in range(BITS):
            self.page.raise_(self.now + 1)
        assert self.page.word.bit_count() == BITS


TestHolders = Holders.TestCase
TestHolders.settings = settings(SEEDED, max_examples=100, stateful_step_count=25)


@pytest.mark.parametrize("floor", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("seconds", [0.0002, 0.005, 0.09])
def test_a_saturating_caller_leaves_the_floor_and_no_more(floor, seconds):
    gate, now, held = Gate(""), START, 0
    while now < START + 2:
        now = gate.page.next_chance(now)
        ticket = gate.page.raise_(now)
        now += seconds
        held += gate.page.lower(ticket, now, floor)
    assert 1 - held / (gate.page.next_chance(now) - START) == pytest.approx(floor, abs=0.002)


def test_holds_that_overlap_are_counted_once_and_in_full():
    gate = Gate("")
    outer, inner = gate.page.raise_(START), gate.page.raise_(START + 0.04)
    held = gate.page.lower(inner, START + 0.045, 0) + gate.page.lower(outer, START + 0.05, 0)
    assert held == pytest.approx(0.05)


class Model:
    """page.hpp's raise, release and expire. Each yields before every atomic load or store."""

    def __init__(self, bits):
        self.word, self.leases = 0, [0] * bits

    def raise_(self, now):
        for bit in range(len(self.leases)):
            yield
            if self.leases[bit] == 0:
                self.leases[bit] = now
                yield
                self.word |= 1 << bit
                return bit
        return None

    def release(self, bit, lease):
        if bit is None:
            return
        yield
        if self.leases[bit] != lease:
            return
        yield
        self.word &= ~(1 << bit)
        yield
        if self.leases[bit] == lease:
            self.leases[bit] = 0

    def expire(self, now):
        for bit in range(len(self.leases)):
            yield
            is_up = self.word >> bit & 1
            yield
            lease = self.leases[bit]
            if is_up and lease == 0:
                yield
                self.word &= ~(1 << bit)
            if lease != 0 and not now < lease + LEASE <= now + 2 * LEASE:
                yield from self.release(bit, lease)


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


# Who goes, and what it does: some steps, or a death. Or else the clock moves on.
MOVES = st.tuples(st.integers(0, 4), st.sampled_from([1, 1, 2, 2, 3, 7, "die"])) | st.tuples(
    st.none(), st.sampled_from([0.001, 0.11, 0.11])
)


@settings(SEEDED, max_examples=300)
@given(st.integers(1, 2), st.lists(MOVES, min_size=20, max_size=60))
def test_after_any_interleaving_and_any_deaths_every_bit_comes_back(bits, moves):
    page, now = Model(bits), START

    def holder():
        while True:
            raised = now
            bit = yield from page.raise_(raised)
            yield from page.release(bit, raised)

    def watchdog():
        while True:
            yield from page.expire(now)

    roles = [holder, holder, holder, watchdog, watchdog]
    processes = [role() for role in roles]
    for who, move in moves:
        if who is None:
            now += move
        elif move == "die":
            processes[who] = roles[who]()
        else:
            for _ in range(move):
                next(processes[who])

        # Were all to die here, one look by a new watchdog, a lease later, must mend the page.
        left = Model(bits)
        left.word, left.leases = page.word, page.leases.copy()
        finish(left.expire(now + LEASE))
        assert (left.word, left.leases) == (0, [0] * bits)


@settings(SEEDED, max_examples=100)
@given(st.lists(st.tuples(st.integers(-3, 40), st.sampled_from([0, 0.001, 0.06])), min_size=30))
def test_the_model_does_what_the_page_does(calls):
    gate, model, now, holds = Gate(""), Model(BITS), START, []
    for choice, pause in calls:
        now += pause
        if choice < 0:
            gate.page.expire(now)
            finish(model.expire(now))
        elif choice < len(holds):
            ticket, bit, raised = holds.pop(choice)
            gate.page.lower(ticket, now, 0)
            finish(model.release(bit, raised))
        else:
            for _ in range(choice // 4):
                holds.append((gate.page.raise_(now), finish(model.raise_(now)), now))
        assert gate.page.word == model.word
