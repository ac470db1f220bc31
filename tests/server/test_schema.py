"""The server does what /openapi.json says, for requests that schemathesis makes from it."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from crosslane.server.apis import ENDPOINTS
from tests.server.bodies import GENERATING, GOOD

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
VIEWS = ["/", "/health", "/ping", "/info", "/v1/models", "/v1/models/{name}", "/metrics", "/status"]


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def statuses(operation, mode, count, adjust=lambda case: None):
    found = []

    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def run(case):
        adjust(case)
        found.append(case.call_and_validate(checks=CHECKS).status_code)

    run()
    return found


def make_likely(case):
    """A schema cannot say which models and prompts there are, or which ids.

    It does not say that inputs may not be empty either, since that has an error of its own.
    """

    def mend(value, key=None):
        if key in ("model", "prompt_name", "rank_fields"):
            return None
        if key == "documents":
            value = [item | {"text": "cat"} if isinstance(item, dict) else item for item in value]
        if isinstance(value, dict):
            return {name: mend(part, name) for name, part in value.items()}
        if isinstance(value, list):
            parts = [mend(part) for part in value] or [7 if key in ("ids", None) else "cat"]
            return [part for part in parts if type(part) is type(parts[0])]
        if value == "":
            return "cat"
        return (value - 1) % 64 + 1 if type(value) is int and key != "priority" else value

    if case.path.endswith("/embeddings") and "{" in str(case.body["input"]):
        case.body["input"] = [{"text": "cat"}]
    if case.path in ("/v1/embed", "/v2/embed"):  # it takes only one kind of input
        case.body |= {"texts": case.body.get("texts") or [], "images": None, "inputs": None}
        case.body["embedding_types"] = ["base64"] if case.body.get("embedding_types") else None
    case.body = mend(case.body)
    if case.path in ("/tokenize", "/decode"):
        case.body["model"] = "embedder"


def test_every_route_is_described(schema):
    paths = schema.raw_schema["paths"]
    assert {path for path in paths if "post" in paths[path]} == set(ENDPOINTS)
    assert {path for path in paths if "get" in paths[path]} == set(VIEWS)
    schema.validate()


@pytest.mark.parametrize("path", GENERATING)
def test_bodies_that_fit_a_generators_schema(generating, path):
    def make_brief(case):
        """Streams are left to the real client."""
        case.body |= {"model": None, "max_tokens": 2, "n": None, "stream": False}

    operation = schemathesis.openapi.from_url(f"{generating.url}/openapi.json")[path]["POST"]
    assert set(statuses(operation, GenerationMode.POSITIVE, 20, make_brief)) <= {200, 400}
    case = operation.Case(body=GENERATING[path])
    assert case.call_and_validate(checks=CHECKS).status_code == 200


@pytest.mark.parametrize("path", GOOD)
def test_bodies_that_fit_the_schema(schema, path):
    found = statuses(schema[path]["POST"], GenerationMode.POSITIVE, 20, make_likely)
    assert found.count(200) >= len(found) / 3, found


@pytest.mark.parametrize("path", ENDPOINTS)
def test_bodies_that_do_not(schema, path):
    found = statuses(schema[path]["POST"], GenerationMode.NEGATIVE, 8)
    assert {400, 422} & set(found)


@pytest.mark.parametrize("path", VIEWS)
def test_views(schema, path):
    operation = schema[path]["GET"]
    if "{name}" in path:
        assert 404 in statuses(operation, GenerationMode.POSITIVE, 10)
    case = operation.Case(path_parameters={"name": "embedder"} if "{name}" in path else None)
    assert case.call_and_validate(checks=CHECKS).status_code == 200
