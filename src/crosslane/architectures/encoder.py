"""Models that give one row for each text, or pair: a body, with a head that embeds or scores."""

from dataclasses import dataclass, replace
from hashlib import sha256

from crosslane.architectures.bert import Bert
from crosslane.architectures.configs import has_head, read_labels, refuse_own_code, refuse_quantized
from crosslane.architectures.decoder import Decoder, context_length
from crosslane.architectures.families import DECODERS, FAMILIES, IMAGE_PROCESSORS
from crosslane.architectures.judges import PairPrompt, is_judge, read_pair_prompt, read_verdict
from crosslane.architectures.modernbert import ModernBert
from crosslane.architectures.quantizing import quantized
from crosslane.checkpoints import Checkpoint, Modules, Tokenization, Weights
from crosslane.checkpoints.tokenizer import decoder_tokenization
from crosslane.errors import CheckpointError
from crosslane.program import Builder, Format, Pooling, Program, Value

# A lane has room for a whole sequence, so a decoder's full context would cost gigabytes.
_MAX_DECODER_LENGTH = 32_768

# The heads that are not run, by how their architectures' names end.
_OTHER_HEADS = {
    "ForTokenClassification": "token classification",
    "ForQuestionAnswering": "question answering",
    "ForMultipleChoice": "multiple choice",
}


@dataclass(frozen=True)
class Signature:
    """What a Program takes and gives: all that the engine must know once it is compiled."""

    tokenization: Tokenization  # its length and token types are within the Program's tables
    # If set, positions count from this id + 1, and a pad token in a text has this position.
    position_pad: int | None
    vocabulary: int  # how many token ids there are
    width: int  # of a row of the result
    token_width: int  # of a token's row, before pooling
    labels: tuple[str, ...]  # empty for an embedder
    multi_label: bool
    regression: bool  # the head gives quantities, not the logits of classes
    other_head: str | None  # what the checkpoint's head is for, if it is one that is not run
    weights_digest: bytes
    pair_prompt: PairPrompt | None = None  # if set, it replaces the tokenization's template


def build_encoder(
    checkpoint: Checkpoint, quantize: Format | None = None
) -> tuple[Program, Signature]:
    config, modules = checkpoint.config, checkpoint.modules
    kinds = (*FAMILIES, "modernbert", *DECODERS)
    if (kind := config.require("model_type", str)) in IMAGE_PROCESSORS:
        raise CheckpointError(f"{checkpoint.folder.name} takes images; use a model for texts here")
    if kind not in kinds:
        raise config.unsupported("model_type", kind, ", ".join((*kinds, *IMAGE_PROCESSORS)))
    refuse_own_code(config, "AutoModel")
    position_pad = None
    if kind in FAMILIES:
        config.expect("position_embedding_type", "absolute")
        config.expect("is_decoder", False)
        position_pad = (
            config.get("pad_token_id", 1) if FAMILIES[kind].positions_follow_pad else None
        )
    else:
        refuse_quantized(config)
    if position_pad is not None and position_pad < 0:
        raise config.error(f"pad_token_id is {position_pad}; set it to the pad token's id")
    if modules.verdict and kind not in DECODERS:
        raise config.unsupported("LogitScore after model_type", kind, ", ".join(DECODERS))
    judges = is_judge(checkpoint)
    labels = ("yes",) if judges else read_labels(config) if is_classifier(checkpoint) else ()
    pair_prompt = read_pair_prompt(checkpoint, labels) if kind in DECODERS else None
    tokenization = _fit_tokenization(checkpoint, kind, position_pad)

    builder = Builder(tokenization.max_length)
    body: Bert | ModernBert | Decoder
    if kind in FAMILIES:
        body = Bert(checkpoint, builder, tokenization.max_length)
    else:
        body = (Decoder if kind in DECODERS else ModernBert)(checkpoint, builder)
    x, sources = body.tokens(), [body.weights]
    if judges and isinstance(body, Decoder):
        out = body.judge(x, *read_verdict(checkpoint, tokenization.tokenizer))
    else:
        out = body.classifier(x, len(labels)) if labels else _embed(builder, x, modules, sources)

    digest = sha256(b"".join(each.checksums() for each in sources))
    digest.update(quantize.name.encode() if quantize else b"")
    digest.update(repr(modules.verdict).encode() if modules.verdict else b"")
    problem = config.get("problem_type", "")
    others = (task for ending, task in _OTHER_HEADS.items() if has_head(config, ending))
    signature = Signature(
        tokenization,
        position_pad,
        config.count("vocab_size"),
        out.width,
        x.width,
        labels,
        multi_label=problem == "multi_label_classification",
        regression=problem == "regression",
        other_head=None if modules.pooling or labels else next(others, None),
        weights_digest=digest.digest(),
        pair_prompt=pair_prompt,
    )
    return quantized(builder.build(), quantize, checkpoint.folder.name), signature


def is_classifier(checkpoint: Checkpoint) -> bool:
    has_labels = has_head(checkpoint.config, "ForSequenceClassification")
    return is_judge(checkpoint) or (has_labels and not checkpoint.modules.pooling)


def _embed(builder: Builder, x: Value, modules: Modules, sources: list[Weights]) -> Value:
    """The weights of any dense layers are added to `sources`."""
    x = builder.pool(x, *(modules.pooling or (Pooling.MEAN,)))
    for dense in modules.dense:
        sources.append(weights := Weights(dense.folder))
        weight = weights.read("linear.weight", dense.width, x.width)
        bias = weights.read("linear.bias", dense.width) if dense.bias else None
        x = builder.linear(x, weight, bias, dense.activation)
    return x


def _fit_tokenization(checkpoint: Checkpoint, kind: str, position_pad: int | None) -> Tokenization:
    config, family = checkpoint.config, FAMILIES.get(kind)
    if kind in DECODERS:
        stated = _decoder_tokenization(checkpoint)
        positions = min(context_length(checkpoint), _MAX_DECODER_LENGTH)
    else:
        stated = checkpoint.read_tokenizer()
        positions = config.count("max_position_embeddings", 512 if family else 8192)
    max_length = min(
        stated.max_length, positions - (0 if position_pad is None else position_pad + 1)
    )
    template = stated.template
    if max_length < len(template.before + template.between + template.after) + 2:
        raise CheckpointError(
            f"{checkpoint.folder.name} allows {max_length} tokens, which leaves no room for text; "
            "correct max_seq_length, model_max_length or max_position_embeddings"
        )
    if not (family and family.token_types) or config.count("type_vocab_size", 2) == 1:
        template = replace(template, second_type=0)
    return replace(stated, template=template, max_length=max_length)


def _decoder_tokenization(checkpoint: Checkpoint) -> Tokenization:
    tokenizer, module = checkpoint.read_dialect().tokenizer, checkpoint.modules.transformer
    stated = decoder_tokenization(tokenizer, checkpoint.folder, module)
    after, pad = stated.template.after, checkpoint.config.values.get("pad_token_id")
    if is_classifier(checkpoint) and not is_judge(checkpoint) and after[-1:] == [pad]:
        # Transformers scores the last token that is not padding.
        return replace(stated, template=replace(stated.template, after=after[:-1]))
    return stated
