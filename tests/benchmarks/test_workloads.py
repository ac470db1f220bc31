import string

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from benchmarks import workloads
from benchmarks.contestants.batching import embed_sorted


@pytest.fixture(scope="module")
def tokenizer():
    letters = string.ascii_lowercase
    pieces = [*letters, *(a + b for a in letters for b in letters)]
    words = ["[UNK]", "[CLS]", "[SEP]", *pieces, *(f"##{piece}" for piece in pieces)]
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer


@pytest.mark.parametrize(
    ("make", "mean_length"),
    [
        (workloads.queries, 16),
        (workloads.queries_as_ids, 16),
        (lambda tokenizer: workloads.ladder(tokenizer, 32), 128),
        (lambda tokenizer: workloads.corpus(tokenizer, 64), 128),
        (lambda tokenizer: workloads.full_batches(tokenizer, mixed=True), 128),
    ],
)
def test_texts_are_distinct_and_hold_the_tokens_claimed(tokenizer, make, mean_length):
    work = make(tokenizer)
    texts = [text for call in work.calls for text in call]
    assert len(set(texts)) == len(texts)
    assert not all(map(str.isascii, texts))
    assert work.is_query == (mean_length == 16)
    for call in work.calls:
        lengths = [len(tokenizer.encode(text)) for text in call]
        assert sum(lengths) == work.tokens == mean_length * len(call)
        assert max(lengths) <= workloads.MAX_LENGTH


def test_texts_are_seeded(tokenizer):
    assert workloads.ladder(tokenizer, 8) == workloads.ladder(tokenizer, 8)


def test_peers_get_no_padding_and_answer_in_input_order(tokenizer):
    def infer(feeds):
        assert all(feed["attention_mask"].all() for feed in feeds)
        return [feed["input_ids"].sum(axis=1, keepdims=True) for feed in feeds]

    texts = workloads.ladder(tokenizer, 32).calls[0]
    expected = [[sum(tokenizer.encode(text).ids)] for text in texts]
    np.testing.assert_array_equal(embed_sorted(tokenizer, infer, 4, texts), expected)
