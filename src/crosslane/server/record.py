"""What is known of one request: for its headers, the log, the metrics and the status page."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Record:
    """Every string is one of the server's own, so nothing here is a user's text."""

    id: str
    route: str  # with no prefix, such as /v1/embeddings
    began: float  # on the clock of `time.monotonic`
    offline: bool = False
    stage: str = "reading"  # then tokenizing, running, perhaps generating, and replying
    model: str = ""  # once that is known
    lane: str = ""  # the plan that ran its last batch, such as cpu, cuda:0 or cpu+cuda:0
    status: int = 0  # 499 if the client left
    fault: str = ""  # the kind, if it was refused or failed
    size: int = 0  # of its body, in bytes
    inputs: int = 0
    characters: int = 0
    truncated: int = 0  # inputs
    tokens: int = 0
    tokens_done: int = 0
    generated: int | None = None  # tokens, if it asks for that. `tokens` are then its prompts'.
    # In seconds.
    tokenizing: float = 0.0  # and parsing
    queueing: float = 0.0  # for a generation, until its first token
    computing: float = 0.0
    total: float = 0.0  # until the reply began, or a stream ended

    @property
    def priority(self) -> str:
        return "offline" if self.offline else "online"
