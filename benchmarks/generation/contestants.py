"""The sides of generation-speed. Each runs in a worker, and gives the seconds of a piece of work.

`decode` is a prompt of a few tokens and then one step for each token. `prefill` is a long prompt
that has never been seen, up to the logits that follow it.
"""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partialmethod
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.generation.decoders import Decoder

SHORT_PROMPT = 8
_TRIES = 20
_COPIED = 2**30  # bytes


@dataclass(frozen=True)
class Setup:
    decoder: Decoder
    device: str
    threads: int
    kernels: str | None
    tokens: int  # to decode

    @property
    def prefill(self) -> int:
        return 4 * self.tokens

    @property
    def context(self) -> int:
        return self.prefill + 128


class Prompts:
    """Random ids, so that none is answered from an earlier one's pages."""

    def __init__(self, decoder: Decoder, seed: int = 0) -> None:
        self._random, self._vocabulary = np.random.default_rng(seed), decoder.vocabulary

    def __call__(self, length: int) -> list[int]:
        return self._random.integers(self._vocabulary, size=length).tolist()


def load(setup: Setup, cache: int | None = None):
    import crosslane
    from crosslane.backends.cpu import _native
    from crosslane.backends.cpu.backend import CpuBackend

    precision = "bf16" if setup.decoder.folder else "auto"
    if setup.kernels:
        usable = {kernels.name: kernels for kernels in _native.usable_kernels()}
        if (kernels := usable.get(setup.kernels)) is None:
            raise BenchmarkError(f"this CPU has no {setup.kernels}; use {', '.join(usable)}")
        CpuBackend.__init__ = partialmethod(CpuBackend.__init__, kernels=kernels)
        if precision == "auto" and not kernels.native_bf16:
            precision = "fp32"  # what auto means on such a CPU
    source = setup.decoder.folder or setup.decoder.gguf
    return crosslane.load(source, setup.device, precision, setup.threads, cache=cache)


def _resident() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


class _Side:
    _cache = 0  # bytes

    def _begin(self, setup: Setup, *modules: str) -> None:
        """Libraries are imported first, so that they do not count as the model's memory."""
        for module in modules:
            import_module(module)
        self._setup, self._prompts = setup, Prompts(setup.decoder)
        self._before = _resident()

    def memory(self) -> int:
        """What the load and the work so far have added, less the cache."""
        return _resident() - self._before - self._cache


class Ours(_Side):
    def open(self, setup: Setup) -> str:
        self._begin(setup, "crosslane.engine", "crosslane.checkpoints.gguf")
        self._cache = max(4 * setup.decoder.cached_width * setup.context, 2**20)  # enough in fp32
        self._model = model = load(setup, self._cache)
        for _ in range(3):  # until every page has been written, in 16 bits too
            self.prefill()
        for _ in range(_TRIES):
            self._endless = self._prompts(SHORT_PROMPT)
            if model.generate(self._endless, setup.tokens).finish_reason == "length":
                return f"{model.precision}, {setup.kernels or 'its own choice of'} kernels"
        raise BenchmarkError(f"the model ended {_TRIES} answers early; lower --tokens")

    def decode(self) -> float:
        return self._time(self._endless, self._setup.tokens)

    def prefill(self) -> float:
        return self._time(self._prompts(self._setup.prefill), 1)

    def _time(self, prompt: list[int], tokens: int) -> float:
        start = time.perf_counter()
        answer = self._model.generate(prompt, tokens)
        seconds = time.perf_counter() - start
        if len(answer.token_ids) < tokens > 1:
            raise BenchmarkError("an answer ended early")
        return seconds


class LlamaCpp(_Side):
    """Its C interface, fed with ready tokens: it neither samples nor spells."""

    def open(self, setup: Setup, flash: bool) -> str:
        self._begin(setup, "llama_cpp")
        self._api = api = import_module("llama_cpp")
        self._model = api.Llama(
            str(setup.decoder.gguf),
            n_ctx=setup.context,
            n_batch=setup.prefill,
            n_ubatch=setup.prefill,
            n_threads=setup.threads,
            n_threads_batch=setup.threads,
            flash_attn=flash,
            use_mmap=False,  # or what it repacks would count twice
            verbose=False,
        )
        self._cache = 2 * setup.decoder.cached_width * self._model.n_ctx()
        self.prefill()
        self.decode()
        features = api.llama_print_system_info().decode()
        has = [
            name for name in ("AMX_INT8", "AVX512", "AVX_VNNI", "AVX2") if f"{name} = 1" in features
        ]
        return f"flash attention {'on' if flash else 'off'}, built for {(has or ['this CPU'])[0]}"

    def decode(self) -> float:
        steps = [[id_] for id_ in self._prompts(self._setup.tokens - 1)]
        return self._time([self._prompts(SHORT_PROMPT), *steps])

    def prefill(self) -> float:
        return self._time([self._prompts(self._setup.prefill)])

    def _time(self, steps: list[list[int]]) -> float:
        api, context = self._api, self._model.ctx
        arrays = [(ctypes.c_int32 * len(ids))(*ids) for ids in steps]
        batches = [api.llama_batch_get_one(array, len(array)) for array in arrays]
        api.llama_memory_clear(api.llama_get_memory(context), False)
        start = time.perf_counter()
        for batch in batches:
            if status := api.llama_decode(context, batch):
                raise BenchmarkError(f"llama_decode gave {status}")
        api.llama_synchronize(context)
        return time.perf_counter() - start


class PyTorch(_Side):
    def open(self, setup: Setup) -> str:
        self._begin(setup, "torch", "transformers")
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(setup.threads)
        self._model = AutoModelForCausalLM.from_pretrained(setup.decoder.folder, dtype="bfloat16")
        self.prefill()
        return "bf16"

    def prefill(self) -> float:
        import torch

        ids = torch.tensor([self._prompts(self._setup.prefill)])
        start = time.perf_counter()
        with torch.inference_mode():
            self._model(ids, logits_to_keep=1)
        return time.perf_counter() - start


class Floor:
    """A step reads every weight, so it takes as long as the threads take to read so many bytes."""

    def open(self, setup: Setup) -> str:
        self._steps, share = setup.tokens, setup.decoder.size // setup.threads // 4
        self._pool = ThreadPoolExecutor(setup.threads)
        self._parts = list(self._pool.map(np.ones, [share] * setup.threads, ["u4"] * setup.threads))
        rate = setup.decoder.size * self._steps / self.decode()
        return f"NumPy reads the file's size at about {rate / 1e9:.0f} GB/s"

    def decode(self) -> float:
        return self._steps * min(self._read() for _ in range(5))

    def _read(self, times: int = 4) -> float:
        start = time.perf_counter()
        list(self._pool.map(lambda part: [part.max() for _ in range(times)], self._parts))
        return (time.perf_counter() - start) / times


class GpuFloor:
    """The same at the GPU's rate for a large copy, which counts what it reads and writes."""

    def open(self, setup: Setup) -> str:
        import torch

        self._bytes = setup.decoder.size * setup.tokens
        self._pair = torch.ones(2, _COPIED, dtype=torch.uint8, device=setup.device.split(",")[0])
        return f"a copy moves about {self._bytes / self.decode() / 1e9:.0f} GB/s"

    def decode(self) -> float:
        return self._bytes / (2 * _COPIED) * min(self._copy() for _ in range(5))

    def _copy(self, times: int = 20) -> float:
        import torch

        torch.cuda.synchronize(self._pair.device)
        start = time.perf_counter()
        for _ in range(times):
            self._pair[0].copy_(self._pair[1])
        torch.cuda.synchronize(self._pair.device)
        return (time.perf_counter() - start) / times
