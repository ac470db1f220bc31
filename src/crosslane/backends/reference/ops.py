"""Each op in plain NumPy."""

import math
from functools import partial
from itertools import pairwise

import numpy as np

from crosslane.backends.reference.activations import ACTIVATIONS
from crosslane.backends.reference.items import evaluate_item_op
from crosslane.program import (
    PAGE_TOKENS,
    Attention,
    Batch,
    Embed,
    Floats,
    Input,
    Linear,
    Lookup,
    Norm,
    Op,
    Pick,
    Pool,
    Pooling,
    Program,
    Rope,
    Step,
    Value,
    floats,
)


class Held:
    """What a model's lanes share: its matrices in fp32, and the cache of each Attention."""

    def __init__(self, program: Program, pages: int) -> None:
        self.pages = pages
        self.matrices: dict[Op, Floats] = {}
        self.caches: dict[Op, Floats] = {}  # [pages, PAGE_TOKENS, a token's keys and values]
        for op in program.ops:
            if isinstance(op, Lookup | Linear):
                self.matrices[op] = floats(op.words if isinstance(op, Lookup) else op.weight)
            elif isinstance(op, Attention) and program.paged:
                shape = pages, PAGE_TOKENS, op.qkv.width - op.out.width
                self.caches[op] = np.zeros(shape, np.float32)


def evaluate(
    op: Op, values: dict[Value, Floats], held: Held, batch: Batch, rows: Floats | None
) -> Floats:
    inputs = [values[value] for value in op.inputs]
    match op:
        case Input():
            return np.array(rows)
        case Embed():
            ids, types, positions = batch.tokens
            return np.asarray(op.words[ids] + op.types[types] + op.positions[positions])
        case Lookup():
            return np.asarray(held.matrices[op][batch.tokens[0]])
        case Norm():
            x = np.sum(inputs, axis=0)
            if op.centred:
                x -= x.mean(axis=1, keepdims=True)
            return np.asarray(_unit_rms(x, op.epsilon) * op.weight + op.bias)
        case Linear():
            y = ACTIVATIONS[op.activation](inputs[0] @ held.matrices[op].T + op.bias)
            y = y if op.gate is None else y * values[op.gate]
            return y if op.residual is None else y + values[op.residual]
        case Rope():
            return _rotate(op, inputs[0], batch)
        case Attention():
            queries, pairs = np.split(inputs[0], [op.out.width], axis=1)
            seen = _sequences(pairs, batch)
            if isinstance(batch, Step):
                seen = _with_earlier(seen, held.caches[op], batch)
            return np.concatenate(list(map(partial(_attend, op), _sequences(queries, batch), seen)))
        case Pick():
            assert isinstance(batch, Step)
            return inputs[0][batch.picks]
        case Pool():
            return np.stack(
                [
                    np.concatenate([_pool(mode, x, batch.pool_from) for mode in op.modes])
                    for x in _sequences(inputs[0], batch)
                ]
            )
    return evaluate_item_op(op, values, batch)


def _sequences(x: Floats, batch: Batch) -> list[Floats]:
    return [x[start:stop] for start, stop in pairwise(batch.offsets)]


def _unit_rms(x: Floats, epsilon: float) -> Floats:
    return np.asarray(x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon))


def _rotate(op: Rope, qkv: Floats, batch: Batch) -> Floats:
    heads = qkv.reshape(len(qkv), -1, op.head_width)
    turned, values = np.split(heads, [op.heads + op.kv_heads], axis=1)
    if op.norms is not None:
        turned = _unit_rms(turned, op.epsilon) * op.norms.repeat((op.heads, op.kv_heads), axis=0)
    angles = batch.tokens[2].astype(np.float32)[:, None, None] * op.frequencies
    cos, sin = np.cos(angles) * op.magnitude, np.sin(angles) * op.magnitude
    a, b = np.split(turned, 2, axis=2)
    turned = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)
    return np.concatenate([turned, values], axis=1).reshape(qkv.shape)


def _with_earlier(sequences: list[Floats], cache: Floats, step: Step) -> list[Floats]:
    """Write each sequence's new keys and values to its pages, and read back all that it has."""
    seen = []
    for new, pages, end in zip(sequences, step.pages, step.offsets[1:], strict=True):
        page, row = np.divmod(np.arange(step.tokens[2, end - 1] + 1), PAGE_TOKENS)
        cache[pages[page[-len(new) :]], row[-len(new) :]] = new
        seen.append(cache[pages[page], row])
    return seen


def _attend(op: Attention, queries: Floats, pairs: Floats) -> Floats:
    """The queries are those of the last tokens."""
    length, keys = len(queries), len(pairs)
    q = queries.reshape(length, op.heads, -1).transpose(1, 0, 2)  # [heads, length, width]
    by_head = pairs.reshape(keys, 2, op.kv_heads, -1).transpose(1, 2, 0, 3)
    k, v = by_head.repeat(op.heads // op.kv_heads, axis=1)
    scores = q @ k.transpose(0, 2, 1) * op.scale
    distance = np.arange(keys) - np.arange(keys - length, keys)[:, None]
    if op.distance_bias is not None:
        scores += op.distance_bias[:, op.distance_bias.shape[1] // 2 + distance]
    if op.behind is not None:
        scores[:, distance < -op.behind] = -np.inf
    if op.ahead is not None:
        scores[:, distance > op.ahead] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    return np.asarray(weights @ v).transpose(1, 0, 2).reshape(length, -1)


def _pool(mode: Pooling, x: Floats, pool_from: int) -> Floats:
    start = min(pool_from, len(x) - 1)
    x = x[start:]
    match mode:
        case Pooling.FIRST:
            row = x[0]
        case Pooling.LAST:
            row = x[-1]
        case Pooling.MAX:
            row = x.max(axis=0)
        case Pooling.MEAN:
            row = x.mean(axis=0)
        case Pooling.MEAN_SQRT:
            row = x.sum(axis=0) / math.sqrt(len(x))
        case Pooling.WEIGHTED_MEAN:
            row = np.average(x, axis=0, weights=start + 1 + np.arange(len(x)))
    return np.asarray(row)
