from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule

from crosslane.server.admission import Admission, Claim
from crosslane.server.faults import Refusal
from crosslane.server.settings import Limits

LIMITS = Limits(requests=3, queue=100)
SIZES = st.sampled_from([10, 2**20, 2**29, 2**30])


@dataclass(eq=False)
class Request:
    claim: Claim
    size: int
    offline: bool | None = None
    model: str | None = None
    tokens: int = 0


def is_admitted(step, *arguments):
    with suppress(Refusal):
        step(*arguments)
        return True
    return False


class Requests(RuleBasedStateMachine):
    """Whether one is let in depends only on those at its own priority."""

    live = Bundle("live")

    def __init__(self):
        super().__init__()
        self.room, self.all = Admission(LIMITS), []

    def at(self, offline, but=None):
        return [each for each in self.all if each.offline is offline and each is not but]

    @rule(target=live, size=SIZES)
    def arrive(self, size):
        self.all.append(request := Request(Claim(self.room), size))
        fits = size == 10 or sum(each.size for each in self.at(None)) <= self.room.memory
        assert is_admitted(request.claim.arrive, size) == fits
        return request

    @rule(request=live, offline=st.booleans())
    def enter(self, request, offline):
        if request.model is None:
            others = self.at(offline, but=request)
            fits = len(others) < LIMITS.requests and sum(r.size for r in others) < self.room.memory
            assert is_admitted(request.claim.enter, offline) == (fits or request.offline is offline)
            request.offline = offline if fits else request.offline

    @rule(request=live, model=st.sampled_from("ab"), tokens=st.integers(1, 150), size=SIZES)
    def queue(self, request, model, tokens, size):
        if request.offline is not None and request.model is None:
            others = self.at(request.offline, but=request)
            has_room = sum(each.tokens for each in others if each.model == model) < LIMITS.queue
            assert has_room == ((model, request.offline) not in self.room.full_queues())
            fits = has_room and sum(each.size for each in others) < self.room.memory
            assert is_admitted(request.claim.queue, model, tokens, size, False) == fits
            if fits:
                request.model, request.tokens, request.size = model, tokens, request.size + size

    @rule(request=live)
    def advance(self, request):
        request.claim.advance(done := request.tokens // 2)
        request.tokens -= done

    @rule(request=consumes(live))
    def release(self, request):
        request.claim.release()
        self.all.remove(request)

    @invariant()
    def the_counts_are_the_sums(self):
        tokens = Counter()
        for each in self.all:
            tokens[each.model, each.offline, False] += each.tokens
        assert +self.room.tokens == +tokens
        assert self.room.requests == [len(self.at(offline)) for offline in (False, True)]
        sizes = [sum(each.size for each in self.at(offline)) for offline in (None, False, True)]
        assert [self.room.arriving, *self.room.bytes] == sizes


TestRequests = Requests.TestCase
TestRequests.settings = settings(derandomize=True, max_examples=100, deadline=None)
