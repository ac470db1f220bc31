"""Embeddings from Ray Serve. In this folder:

serve run ray_serve:build model=sentence-transformers/all-MiniLM-L6-v2
curl localhost:8000 -d '["How long do you boil an egg?"]'
"""

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import crosslane


# The engine merges concurrent calls into batches, so let many in, and leave out `serve.batch`.
@serve.deployment(max_ongoing_requests=256, ray_actor_options={"num_cpus": 1})
class Embeddings:
    def __init__(self, model: str) -> None:
        # For a GPU, ask for "num_gpus": 1 above, and for device="cuda" here.
        self.model = crosslane.load(model, device="cpu", threads=1)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            vectors = await self.model.aembed(await request.json())
        except ValueError as error:  # the body is not JSON, or not a list of strings
            return JSONResponse({"error": str(error)}, 400)
        except crosslane.OverloadError as error:
            return JSONResponse({"error": str(error)}, 429)
        return JSONResponse(vectors.tolist())


def build(arguments: dict[str, str]) -> serve.Application:
    return Embeddings.bind(arguments["model"])
