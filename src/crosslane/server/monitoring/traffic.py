"""The metrics of requests that have ended."""

from crosslane.server.monitoring.series import Count, Histogram, heading
from crosslane.server.record import Record

# In seconds, and closest together where queries fall.
_LATENCIES = (
    *(0.00025, 0.0005, 0.00075, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025),
    *(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
)
_STAGE_TIMES = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10, 60)

_REQUESTS = "crosslane_requests_total"
_LATENCY = "crosslane_request_duration_seconds"
_STAGES = "crosslane_stage_duration_seconds"
_INPUTS = "crosslane_inputs_total"
_TOKENS = "crosslane_tokens_total"
_GENERATED = "crosslane_generated_tokens_total"
_TRUNCATED = "crosslane_truncated_inputs_total"


class _Work:
    """Of one model at one priority."""

    def __init__(self, **labels: str) -> None:
        self.labels = labels
        self.latencies: dict[str, Histogram] = {}  # by lane
        self.stages = self.tokenizing, self.queueing, self.computing = [
            Histogram(_STAGES, _STAGE_TIMES, **labels, stage=stage)
            for stage in ("tokenize", "queue", "compute")
        ]
        self.inputs, self.tokens = Count(_INPUTS, **labels), Count(_TOKENS, **labels)
        self.truncated, self.generated = Count(_TRUNCATED, **labels), Count(_GENERATED, **labels)

    def add(self, record: Record) -> None:
        if (latency := self.latencies.get(record.lane)) is None:
            latency = Histogram(_LATENCY, _LATENCIES, **self.labels, lane=record.lane)
            self.latencies[record.lane] = latency
        latency.observe(record.total)
        self.tokenizing.observe(record.tokenizing)
        self.queueing.observe(record.queueing)
        self.computing.observe(record.computing)
        self.inputs.value += record.inputs
        self.tokens.value += record.tokens
        self.truncated.value += record.truncated


class Traffic:
    def __init__(self) -> None:
        self._requests: dict[tuple[str, bool, int], Count] = {}
        self._work: dict[tuple[str, bool], _Work] = {}

    def add(self, record: Record) -> None:
        key = record.route, record.offline, record.status
        if (count := self._requests.get(key)) is None:
            labels = {"route": record.route, "priority": record.priority}
            count = self._requests[key] = Count(_REQUESTS, **labels, status=str(record.status))
        count.value += 1
        if record.status == 200:  # or quick refusals would flatter an overloaded server
            self.of(record.model, record.offline).add(record)
        if record.generated:  # a client that leaves a stream has had those
            self.of(record.model, record.offline).generated.value += record.generated

    def of(self, model: str, offline: bool) -> _Work:
        if (work := self._work.get((model, offline))) is None:
            priority = "offline" if offline else "online"
            work = self._work[model, offline] = _Work(model=model, priority=priority)
        return work

    def lines(self) -> list[bytes]:
        work = self._work.values()
        return [
            heading(_REQUESTS, "counter", "Requests that have ended."),
            *(count.lines() for count in self._requests.values()),
            heading(_LATENCY, "histogram", "From a successful request's arrival to its reply."),
            *(latency.lines() for each in work for latency in each.latencies.values()),
            heading(_STAGES, "histogram", "The stages of successful requests."),
            *(stage.lines() for each in work for stage in each.stages),
            heading(_INPUTS, "counter", "Inputs of successful requests."),
            *(each.inputs.lines() for each in work),
            heading(_TOKENS, "counter", "Tokens of successful requests."),
            *(each.tokens.lines() for each in work),
            heading(_GENERATED, "counter", "Tokens generated for requests that have ended."),
            *(each.generated.lines() for each in work),
            heading(_TRUNCATED, "counter", "Inputs of successful requests that were cut."),
            *(each.truncated.lines() for each in work),
        ]
