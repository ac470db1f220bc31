"""The routes that take a body. Each API's module has its shapes, and how to fill them."""

from crosslane.server.apis import cohere, cohere_embed, completions, openai, tei, tei_tokens
from crosslane.server.apis.endpoint import Endpoint

__all__ = ["ENDPOINTS", "Endpoint"]

# The router tries them in this order.
ENDPOINTS: dict[str, Endpoint] = {
    endpoint.path: endpoint
    for api in (openai, tei, cohere, cohere_embed, tei_tokens, completions)
    for endpoint in api.ENDPOINTS
}
