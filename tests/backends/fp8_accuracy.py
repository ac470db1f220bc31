"""Prints what fp8's rounding alone costs real models, against fp32. It needs no GPU."""

import numpy as np
import torch

from crosslane.architectures import build_encoder, build_vision, takes_images
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.images.interface import ImageInterface
from crosslane.program import Batch
from tests.architectures.real_texts import TEXTS
from tests.architectures.test_real_checkpoints import CLASSIFIER, EMBEDDERS, QUERY, RERANKER
from tests.backends.fp8_model import values_of
from tests.tiny_checkpoints import cosines
from tests.tiny_vision import photographs


def results(name, query=None):
    """In fp8, and in fp32."""
    checkpoint = open_checkpoint(name, None)
    if takes_images(checkpoint):
        program, signature = build_vision(checkpoint)
        batches = [ImageInterface(name, "fp8", signature).pack([each]) for each in photographs(16)]
    else:
        program, signature = build_encoder(checkpoint)
        batches = [_batch(query, text, signature) for text in TEXTS]
    return torch.tensor(
        np.array(
            [
                [
                    values_of(program, each, in_fp8)[program.output][0, : signature.width]
                    for each in batches
                ]
                for in_fp8 in (True, False)
            ]
        )
    )


def _batch(query, text, signature):
    tokenization = signature.tokenization
    before, after = tokenization.template.before, tokenization.template.after
    ids = tokenization.tokenizer.encode(text, add_special_tokens=False).ids
    if query:
        asked = tokenization.tokenizer.encode(query, add_special_tokens=False).ids
        before = [*before, *asked, *tokenization.template.between]
    batch = Batch.of(
        [[*before, *ids[: tokenization.max_length - len(before) - len(after)], *after]]
    )
    if query:
        batch.tokens[1, len(before) :] = tokenization.template.second_type
    if signature.position_pad is not None:
        batch.tokens[2] += signature.position_pad + 1
    return batch


if __name__ == "__main__":
    others = "google-bert/bert-base-uncased", "google/vit-base-patch16-224", "facebook/dinov2-small"
    for name in [*EMBEDDERS, *others]:
        found = cosines(*results(name))
        print(f"{name}: cosine {found.min():.4f} ({found.mean():.4f})", flush=True)
    scores = {
        RERANKER: results(RERANKER, QUERY).sigmoid(),
        CLASSIFIER: results(CLASSIFIER).softmax(2),
    }
    for name, (rounded, exact) in scores.items():
        print(f"{name}: error {(rounded - exact).abs().max():.4f}")
