"""Our own part of a server's /info, which both ends import."""

from dataclasses import dataclass

from crosslane.jobs.reading import Noun


@dataclass(frozen=True)
class Particulars:
    """What `crosslane embed --server` needs, to get the vectors of a local run."""

    digest: str
    precision: str
    dimensions: int
    normalize: bool
    prompts: dict[str, str]
    default_prompt: str
    pools_prompt: bool
    empty_text_ids: list[int]
    max_body_bytes: int
    overrides: list[str]  # the server's flags that change the checkpoint's vectors
    input: Noun = "text"
