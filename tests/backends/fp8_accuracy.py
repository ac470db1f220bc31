"""Prints what fp8's rounding alone costs real models, against fp32. It needs no GPU."""

from crosslane.architectures import build_encoder, build_vision, takes_images
from crosslane.checkpoints import open_checkpoint
from crosslane.engine.images.interface import ImageInterface
from crosslane.program import Batch
from tests.architectures.real_texts import TEXTS
from tests.architectures.test_real_checkpoints import EMBEDDERS
from tests.backends.fp8_model import values_of
from tests.tiny_checkpoints import cosines
from tests.tiny_vision import photographs


def similarity(name):
    checkpoint = open_checkpoint(name, None)
    if takes_images(checkpoint):
        program, signature = build_vision(checkpoint)
        batches = [ImageInterface(name, "fp8", signature).pack([each]) for each in photographs(16)]
    else:
        program, signature = build_encoder(checkpoint)
        batches = [_batch(text, signature) for text in TEXTS]
    rounded, exact = (
        [values_of(program, each, in_fp8)[program.output][0, : signature.width] for each in batches]
        for in_fp8 in (True, False)
    )
    return cosines(rounded, exact)


def _batch(text, signature):
    tokenization = signature.tokenization
    before, after = tokenization.template.before, tokenization.template.after
    ids = tokenization.tokenizer.encode(text, add_special_tokens=False).ids
    batch = Batch.of([[*before, *ids[: tokenization.max_length - len(before + after)], *after]])
    if signature.position_pad is not None:
        batch.tokens[2] += signature.position_pad + 1
    return batch


if __name__ == "__main__":
    for name in [*EMBEDDERS, "google/vit-base-patch16-224", "facebook/dinov2-small"]:
        found = similarity(name)
        print(f"{name}: cosine {found.min():.4f} ({found.mean():.4f})", flush=True)
