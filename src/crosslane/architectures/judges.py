"""Decoders that rerank. A judge reads a prompt, and scores by how surely it would answer yes."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from crosslane.architectures.configs import has_head
from crosslane.checkpoints import Checkpoint
from crosslane.checkpoints.modules import opens_answer
from crosslane.errors import CheckpointError

# The words that Qwen3-Reranker was trained on, for copies of it that do not bring them.
_QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class PairPrompt(NamedTuple):
    """Its messages are an optional system one, then one each in the roles query and document."""

    source: str  # Jinja
    special_tokens: dict[str, str]


def is_judge(checkpoint: Checkpoint) -> bool:
    config, modules = checkpoint.config, checkpoint.modules
    if modules.verdict:
        return True
    has_own_head = modules.pooling or has_head(config, "ForSequenceClassification")
    return not has_own_head and _is_named_qwen3_reranker(checkpoint)


def read_verdict(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[int, int | None]:
    """The id that says yes, and any that says no."""
    yes, no = checkpoint.modules.verdict or map(tokenizer.token_to_id, ("yes", "no"))
    size = checkpoint.config.count("vocab_size")
    if yes is None or (no is None and not checkpoint.modules.verdict):
        raise CheckpointError(
            f"{checkpoint.folder.name} is named as Qwen3-Reranker is, but lacks the token yes or "
            "no; if it is another model, rename it"
        )
    if not (0 <= yes < size and 0 <= (no or 0) < size):
        raise CheckpointError(
            f"{checkpoint.folder.name} scores by the tokens {yes} and {no}, but has only {size}; "
            "correct true_token_id and false_token_id"
        )
    return yes, no


def read_pair_prompt(checkpoint: Checkpoint, labels: tuple[str, ...]) -> PairPrompt | None:
    """None if the decoder's texts go in as its tokenizer gives them."""
    module = checkpoint.modules.transformer
    if "message" not in module.section("modality_config").values:
        is_qwen3 = len(labels) == 1 and _is_named_qwen3_reranker(checkpoint)
        return PairPrompt(_QWEN3_PROMPT, {}) if is_qwen3 else None
    dialect = checkpoint.read_dialect()
    if len(labels) != 1 or dialect.chat_template is None:
        raise module.error(
            "modality_config puts texts through a chat template, which is supported only for a "
            "reranker that has one; use a model with the text modality alone"
        )
    opens = str(opens_answer(module)).lower()
    source = f"{{% set add_generation_prompt = {opens} %}}{{{{ '' }}}}{dialect.chat_template}"
    return PairPrompt(source, dialect.special_tokens)


def _is_named_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    """Without sentence-transformers' files, nothing else tells it from a chat model."""
    path = Path(os.path.abspath(checkpoint.folder.name))  # noqa: PTH100 (a link keeps its name)
    name = path.parents[1].name if path.parent.name == "snapshots" else path.name  # in the cache
    is_qwen3 = checkpoint.config.get("model_type", "") == "qwen3"
    return is_qwen3 and re.search(r"qwen3[-_. ]?reranker", name, re.IGNORECASE) is not None
