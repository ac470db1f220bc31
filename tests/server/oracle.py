"""What Transformers makes of a checkpoint, where `tiny_checkpoints` has no answer."""

from functools import cache

import numpy as np
import torch
import transformers

from tests.tiny_checkpoints import WORDS

# Past the limit, and with a start unlike its end.
LONG = " ".join(WORDS * 2 + WORDS[:3] * 9)


def sentences(count):
    """All different, and of many lengths."""
    return [
        f"{i} " + " ".join(WORDS[i * j % len(WORDS)] for j in range(i % 31)) for i in range(count)
    ]


@cache
def tokenizer(folder, side="right"):
    return transformers.AutoTokenizer.from_pretrained(folder, truncation_side=side)


def token_count(folder, *texts):
    return sum(map(len, tokenizer(folder)(*texts, truncation=True).input_ids))


def hidden_states(folder, texts, side="right"):
    network = _network(transformers.AutoModel, folder)
    return [_run(network, folder, side, [text]).last_hidden_state[0].numpy() for text in texts]


def mean_vectors(folder, texts, side="right"):
    """They are not normalized."""
    return np.stack([states.mean(0) for states in hidden_states(folder, texts, side)])


def logits(folder, rows, side="right"):
    """Each row is one text or two."""
    network = _network(transformers.AutoModelForSequenceClassification, folder)
    return np.stack([_run(network, folder, side, row).logits[0].numpy() for row in rows])


def scores(folder, query, documents, side="right"):
    return sigmoid(logits(folder, [(query, document) for document in documents], side)[:, 0])


def sigmoid(values):
    return torch.tensor(values).sigmoid().numpy()


def softmax(values):
    return torch.tensor(values).softmax(-1).numpy()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@cache
def _network(kind, folder):
    return kind.from_pretrained(folder)


@torch.no_grad()
def _run(network, folder, side, row):
    texts = ([text] for text in row)
    return network(**tokenizer(folder, side)(*texts, truncation=True, return_tensors="pt"))
