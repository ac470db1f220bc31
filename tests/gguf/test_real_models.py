"""Real models, quantized by llama.cpp, against llama.cpp and against their own checkpoints."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import crosslane
from benchmarks.generation.converting import convert, quantize
from crosslane.checkpoints import open_checkpoint
from tests.gguf.writer import TEXTS, their_logits, their_tokenizer
from tests.tiny_checkpoints import cosines

pytestmark = pytest.mark.hub

LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text()
# Written for this test, as SmolLM2 knows the licence by heart. Both sides round activations, which
# moves a token's logprob by about 0.1, so a perplexity needs over a thousand tokens to settle.
PARAGRAPHS = [
    " ".join(paragraph.split())
    for paragraph in Path(__file__).with_name("story.txt").read_text().split("\n\n")
]
STORY = "\n\n".join(PARAGRAPHS)


def converted(name, path, pre):
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = Path(hf_hub_download(name, file)).parent
    return convert(folder, path, pre)


@pytest.fixture(scope="module")
def smol(hub_model, tmp_path_factory):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    yield (path := converted(name, tmp_path_factory.mktemp("smol") / "f16.gguf", "smollm"))
    path.unlink()


def test_smollm2s_ids_equal_llama_cpps(smol):
    ours, theirs = open_checkpoint(smol, None).read_dialect().tokenizer, their_tokenizer(smol)
    for text in (*TEXTS, LICENSE, STORY, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>"):
        assert ours.encode(text).ids == theirs(text)


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_smollm2s_perplexity_is_within_a_hundredth_of_llama_cpps(smol, path, mix):
    ids = their_tokenizer(quantize(smol, path, mix))(STORY)
    logits = their_logits(path, ids)[:-1]
    theirs = logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1))
    with crosslane.load(path, "cpu") as model:
        ours = model.logprobs(STORY)
        answer = model.generate([{"role": "user", "content": "What is the capital of France?"}])
    path.unlink()
    assert np.exp(-ours.mean()) == pytest.approx(np.exp(-theirs.mean()), rel=0.01)
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"


def test_minilm_in_q8_0_embeds_as_its_checkpoint_does(hub_model, tmp_path, path):
    name = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    quantize(converted(name, tmp_path / "f16.gguf", "default"), path, "Q8_0")
    texts = [*TEXTS, *PARAGRAPHS]
    with crosslane.load(path, "cpu") as ours, crosslane.load(name, "cpu", "fp32") as original:
        assert cosines(ours.embed(texts), original.embed(texts)).min() > 0.998
    tokenizer, theirs = (
        open_checkpoint(path, None).read_tokenizer().tokenizer,
        their_tokenizer(path),
    )
    for text in (LICENSE, STORY):
        assert tokenizer.encode(text).ids == theirs(text)[1:-1]
