"""Which models to serve, under which names, and from where."""

import os
from collections import Counter
from pathlib import Path

from huggingface_hub import constants

from crosslane.cli.job import from_shell
from crosslane.cli.loading import refuse_graph
from crosslane.cli.serve import values
from crosslane.cli.serve.tei import Translation
from crosslane.cli.wording import count
from crosslane.errors import InputError
from crosslane.server.settings import Source


def choose_sources(
    given: Translation,
    models: list[str],
    names: list[str],
    revision: str | None,
    pooling: str | None,
    prompt: str | None,
    prompt_name: str | None,
) -> tuple[Source, ...]:
    if not models or not all(models):
        raise InputError("no model was given; add a name on the Hugging Face Hub, or a folder")
    for model in models:
        refuse_graph(model)
    for_one = {
        "--revision": revision,
        "--pooling": pooling,
        "--default-prompt": prompt,
        "--default-prompt-name": prompt_name,
    }
    for flag, value in for_one.items():
        if value is not None and len(models) > 1:
            raise InputError(
                f"{given.origin(flag)} is for one model, and {len(models)} were given; leave it "
                "out, or start a server for each"
            )
    if pooling is not None:
        pooling = values.pooling(given.origin("--pooling"), pooling)
    if prompt is not None:
        origin, other = given.origin("--default-prompt"), given.origin("--default-prompt-name")
        if prompt_name is not None:
            raise InputError(f"both {origin} and {other} were given; leave one out")
        prompt = from_shell(prompt, origin)
    return tuple(
        Source(model, name, revision, pooling, prompt, prompt_name)
        for model, name in zip(models, _names(given.origin("--name"), names, models), strict=True)
    )


def _names(origin: str, names: list[str], models: list[str]) -> list[str]:
    if names and len(names) != len(models):
        raise InputError(
            f"{origin} gave {count(len(names), 'name')} for {count(len(models), 'model')}; give "
            "--name once for each model, in order"
        )
    if not all(name.strip() for name in names):
        raise InputError(f"{origin} is empty; give what clients are to call the model")
    names = [from_shell(name, origin if names else "MODEL") for name in names or models]
    [(commonest, times)] = Counter(names).most_common(1)
    if times > 1:
        raise InputError(f"{times} models are called {commonest!r}; give each its own --name")
    return names


def point_hub(given: Translation) -> None:
    if token := given.hub.get("--hf-token"):
        os.environ["HF_TOKEN"] = token
    if folder := given.hub.get("--huggingface-hub-cache"):
        # The client has read the variable already.
        constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"] = str(Path(folder).absolute())
