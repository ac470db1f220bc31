"""The Model that users hold. Each call is written as its async form; `blocking` makes the other."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Self

import numpy as np

from crosslane.engine import arguments
from crosslane.engine.arguments import LongText, Priority
from crosslane.engine.calls import Call
from crosslane.engine.chunking import DEFAULT_OVERLAP, MAX_CHARACTERS, Chunker, pack_chunks
from crosslane.engine.deployment import Deployment
from crosslane.engine.feeding import BRIEF, feed, is_query
from crosslane.engine.generation.generator import Generator
from crosslane.engine.generation.methods import Generating
from crosslane.engine.graphs.methods import Running
from crosslane.engine.images.sources import Sources
from crosslane.engine.interface import Interface, Task
from crosslane.engine.offloading import Pack, pack_slice
from crosslane.engine.packing import Packed, Packer
from crosslane.engine.results import Chunks, Ranking, Status, Usage, add_usage
from crosslane.engine.scores import best, fused, sigmoid
from crosslane.engine.tokenizing import CHARACTERS_PER_TOKEN
from crosslane.engine.waiting import aside, blocking
from crosslane.errors import CrosslaneError, InputError, TextError
from crosslane.helpers import Shared
from crosslane.preemption.guest import is_guest
from crosslane.program import Batch, Floats
from crosslane.program._rows import deliver
from crosslane.scheduling.work import NEVER

_MOST = 2**31


class Model(Generating, Running):
    """A model on its devices, made by `crosslane.load`.

    Any number of threads and event loops may call it, and their texts share batches. A call that
    has a `timeout` raises DeadlineError once that many seconds have passed. One with the
    `priority` "offline" is suspended whenever an online call, to any model, needs its device.
    """

    _generator: Generator | None = None

    def __init__(self, deployment: Deployment, interface: Interface) -> None:
        self._deployment, self._interface, self._packer = deployment, interface, interface.packer
        self._shared = Shared(self._packer)
        self._prefix_end = lru_cache(maxsize=8)(self._packer.prefix_end)
        self._closed = False

    @property
    def device(self) -> str:
        """The main device: the first GPU, if there is one. `status` lists them all."""
        return self._deployment.backends[0].device

    @property
    def precision(self) -> str:
        return self._deployment.backends[0].precision

    @property
    def max_length(self) -> int:
        """The most tokens in one sequence, special tokens and prompt included."""
        return self._packer.max_length

    @property
    def dimensions(self) -> int | None:
        """The width of an embedding, or None if the model is not an embedder."""
        return None if self.labels else self._interface.width

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels of the classification head, if the model has one."""
        return self._interface.labels

    @property
    def prompts(self) -> dict[str, str]:
        """The text that each name for `prompt` stands for. It is empty if it adds nothing."""
        return {
            name: text for name, (text, _) in self._interface.prompts.items() if name is not None
        }

    async def aembed(
        self,
        texts: Sources,
        *,
        prompt: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> Floats:
        """Return one float32 vector for each text, as [texts, dimensions].

        `prompt` is a name: "query", "document", or another that the checkpoint defines.
        `prefix` is a prompt given as its text, in place of a name.
        `dimensions` keeps the start of each vector, before any normalizing. `normalize=None`
        does as the checkpoint says.
        """
        self._require("embed")
        width, normalize = self._interface.vector_options(dimensions, normalize)
        prefix, pool_from = self._prompt(prompt, prefix)
        return await self._answer(
            self._call(priority, timeout),
            arguments.text_list(texts),
            partial(Packer.pack_texts, prompt=prefix, pool_from=pool_from),
            len(prefix),
            width,
            normalize,
            long_text,
            usage,
        )

    async def aembed_chunks(
        self,
        texts: Iterable[str],
        *,
        overlap: int = DEFAULT_OVERLAP,
        prompt: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> Chunks:
        """Embed the whole of each text, as one or more chunks that share `overlap` tokens."""
        self._require("embed")
        width, normalize = self._interface.vector_options(dimensions, normalize)
        prefix, pool_from = self._prompt(prompt, prefix)
        overlap = arguments.whole_number("overlap", overlap, 0, self.max_length)
        Chunker(self._packer, prefix, overlap)  # which checks the overlap
        texts = arguments.text_list(texts)
        arguments.check_usage(usage)
        split = partial(pack_chunks, prompt=prefix, overlap=overlap, pool_from=pool_from)
        places = [np.empty((0, 3), np.int64)]

        def pack(part: list[str], first: int) -> Batch:
            batch, found = pack_slice(call, self._shared, split, part)
            found[:, 0] += first
            places.append(found)
            return batch

        parts = [np.empty((0, width), np.float32)]

        def receive(rows: Floats) -> None:
            vectors = np.empty((len(rows), width), np.float32)
            if (bad := deliver(rows, vectors, 0, normalize)) is not None:
                raise self._interface.not_finite(
                    int(np.concatenate(places)[sum(map(len, parts)) + bad, 0])
                )
            parts.append(vectors)

        def assemble() -> Chunks:
            index, start, end = np.concatenate(places).T.copy()
            return Chunks(np.concatenate(parts), index, start, end)

        with self._call(priority, timeout) as call:
            tokens = await feed(call, texts, pack, receive, len(prefix), MAX_CHARACTERS)
            chunks = await call.aside(assemble) if sum(map(len, places)) > BRIEF else assemble()
        add_usage(usage, tokens, 0)
        return chunks

    async def arerank(
        self,
        query: str,
        documents: Iterable[str],
        raw: bool = False,
        *,
        prefilter: "Model | None" = None,
        keep: int = 100,
        fusion: float = 0.0,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> Floats:
        """Score each document against the query, in input order: 0 to 1, or logits if `raw`.

        `prefilter` is an embedding model. It scores every document on the CPU, and only the best
        `keep` are reranked. The rest get scores below 0 and below all of those, in its order.
        `fusion`, from 0 to 1, is its share in the score of a document that is kept.
        """
        self._require("rerank")
        if not isinstance(query, str):
            raise InputError(f"query must be a string, not {type(query).__name__}")
        raw, fusion = arguments.flag("raw", raw), arguments.fraction("fusion", fusion)
        keep = arguments.whole_number("keep", keep, 1, _MOST)
        _check_prefilter(prefilter, fusion, raw)
        call = self._call(priority, timeout)
        documents = arguments.text_list(documents, "documents")

        tokenize = partial(self._packer.query_ids, self._interface.prompts[None][0] + query)
        ids = await call.aside(tokenize) if len(query) > BRIEF else tokenize()
        pack = partial(Packer.pack_pairs, query=ids)

        async def score(texts: list[str]) -> Floats:
            rows = await self._answer(call, texts, pack, len(query), 1, False, long_text, usage)
            return rows[:, 0] if raw else sigmoid(rows[:, 0]).astype(np.float32)

        if prefilter is None or (len(documents) <= keep and not fusion):
            return await score(documents)
        arguments.refuses_long_text(long_text)
        arguments.check_usage(usage)
        call.admit()
        similarities = await prefilter._similarities(query, documents, call)
        kept = np.sort(best(similarities, keep))
        try:
            scores = await score([documents[index] for index in kept.tolist()])
        except TextError as error:
            raise type(error)(int(kept[error.index]), error.reason) from None
        return fused(similarities, kept, scores, fusion)

    async def arank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int = 10,
        *,
        raw: bool = False,
        prefilter: "Model | None" = None,
        keep: int = 100,
        fusion: float = 0.0,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> Ranking:
        """The `top_k` documents that `rerank` scores highest, best first."""
        top_k = arguments.whole_number("top_k", top_k, 1, _MOST)
        scores = await self.arerank(
            query,
            documents,
            raw,
            prefilter=prefilter,
            keep=keep,
            fusion=fusion,
            long_text=long_text,
            usage=usage,
            timeout=timeout,
            priority=priority,
        )
        index = best(scores, top_k)
        return Ranking(index, scores[index])

    async def aclassify(
        self,
        texts: Sources,
        *,
        long_text: LongText = "truncate",
        usage: Usage | None = None,
        timeout: float | None = None,
        priority: Priority = "online",
    ) -> list[dict[str, float]]:
        """Return each text's probability for every label, in the order of `labels`."""
        labels = self.labels
        self._require("classify")
        prefix, _ = self._interface.prompts[None]
        call = self._call(priority, timeout)
        logits = await self._answer(
            call,
            arguments.text_list(texts),
            partial(Packer.pack_texts, prompt=prefix),
            len(prefix),
            len(labels),
            False,
            long_text,
            usage,
        )
        return await self._labelled(call, logits)

    embed = blocking(aembed)
    embed_chunks = blocking(aembed_chunks)
    rerank = blocking(arerank)
    rank = blocking(arank)
    classify = blocking(aclassify)

    def status(self) -> Status:
        """The health of each lane, the routes taken so far, and what is waiting."""
        return self._deployment.status()

    def close(self) -> None:
        """Free the weights and the working memory, once the batches in flight are done."""
        self._closed = True
        self._deployment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<crosslane.Model {self._interface.name} on {self.device} in {self.precision}>"

    def _call(self, priority: object, timeout: object) -> Call:
        offline = arguments.is_offline(priority) or is_guest()
        return Call(self._deployment.at(offline), arguments.deadline(timeout))

    async def _answer(
        self,
        call: Call,
        texts: list[str],
        pack: Pack[Packed],
        extra: int,
        width: int,
        normalize: bool,
        long_text: str,
        usage: Usage | None,
    ) -> Floats:
        """Run one sequence for each text, and keep the first `width` values of each result."""
        refuse = arguments.refuses_long_text(long_text)
        arguments.check_usage(usage)
        out = np.empty((len(texts), width), np.float32)
        if not is_query(texts, extra):
            counts = await self._fill(out, call, texts, pack, extra, normalize, refuse)
            add_usage(usage, *counts)
            return out
        batch, cut = pack(self._packer, texts)
        if cut and refuse:
            raise self._interface.too_long(cut[0])
        if (bad := deliver(await call.ask(batch), out, 0, normalize)) is not None:
            raise self._interface.not_finite(bad)
        add_usage(usage, batch.token_count, len(cut))
        return out

    async def _fill(
        self,
        out: Floats,
        call: Call,
        texts: list[str],
        pack: Pack[Packed],
        extra: int,
        normalize: bool,
        refuse: bool,
    ) -> tuple[int, int]:
        """A slice of the texts at a time. Returns the counts of tokens, and of texts cut."""
        done = truncated = 0

        def pack_and_count(part: list[str], _first: int) -> Batch:
            nonlocal truncated
            batch, cut = pack_slice(call, self._shared, pack, part)
            if cut and refuse:
                raise self._interface.too_long(cut[0])
            truncated += len(cut)
            return batch

        def receive(rows: Floats) -> None:
            nonlocal done
            if (bad := deliver(rows, out, done, normalize)) is not None:
                raise self._interface.not_finite(bad)
            done += len(rows)

        read = self._packer.max_length * CHARACTERS_PER_TOKEN
        with call:
            return await feed(call, texts, pack_and_count, receive, extra, read), truncated

    async def _labelled(self, call: Call, logits: Floats) -> list[dict[str, float]]:
        labels, step = self.labels, BRIEF // len(self.labels) + 1

        def label() -> list[dict[str, float]]:
            """In parts, since one long `tolist` would keep the GIL."""
            parts = (logits[at : at + step] for at in range(0, len(logits), step))
            rows = (row for part in parts for row in self._interface.probabilities(part).tolist())
            return [dict(zip(labels, row, strict=True)) for row in rows]

        if logits.size <= BRIEF:
            return label()
        return await aside(NEVER, label, call.deployment.is_offline)

    async def _similarities(self, query: str, documents: list[str], reranking: Call) -> Floats:
        """Each document's cosine with the query. It is worked out on the CPU, if we have that."""
        deployment = self._deployment.at(reranking.deployment.is_offline)
        on_cpu = [plan for plan in deployment.every_plan if plan.name in ("cpu", "cpu offline")]
        call = Call(deployment, reranking.deadline, on_cpu)

        async def vectors(texts: list[str], prompt: str) -> Floats:
            prefix, pool_from = self._interface.prompts[prompt]
            pack = partial(Packer.pack_texts, prompt=prefix, pool_from=pool_from)
            shape = len(prefix), self._interface.width
            return await self._answer(call, texts, pack, *shape, True, "truncate", None)

        (asked,) = await vectors([query], "query")
        # Not a matrix product: BLAS's threads would go on spinning, on the lane's cores.
        return np.einsum("ij,j->i", await vectors(documents, "document"), asked)  # type: ignore[no-any-return]

    def _require(self, task: Task) -> None:
        if self._closed:
            raise CrosslaneError("the model is closed; load it again")
        self._interface.require(task)

    def _generator_for(self, task: str) -> Generator:
        raise InputError(
            f"{self._interface.name} cannot {task}: it is not a text generator; use it to embed, "
            "rerank or classify, or load another model"
        )

    def _prompt(self, name: str | None, prefix: str | None) -> tuple[str, int]:
        """The prompt's text, and the token that pooling starts at."""
        if prefix is None:
            return self._interface.prompt(name, ", or give the prompt's text as a prefix")
        if name is not None:
            raise InputError("both prompt and prefix were given; leave one out")
        if not isinstance(prefix, str):
            raise InputError(f"prefix must be a string, not {type(prefix).__name__}")
        prefix = str.__str__(prefix)  # a helper process may not know a subclass
        end = self._prefix_end(prefix)
        return prefix, 0 if self._interface.pools_prompt else end


def _check_prefilter(prefilter: object, fusion: float, raw: bool) -> None:
    if prefilter is not None:
        if not isinstance(prefilter, Model):
            kind = type(prefilter).__name__
            raise InputError(f"prefilter must be a Model from crosslane.load, not {kind}")
        prefilter._require("prefilter")
    if fusion and (prefilter is None or raw):
        raise InputError("fusion mixes in a prefilter's score from 0 to 1; give one, and no raw")
