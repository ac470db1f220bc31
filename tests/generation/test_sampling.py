"""Options, and the distribution that tokens are drawn from."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as hf

from crosslane.engine.generation.options import Options
from crosslane.engine.generation.sampling import Sampler, logprobs_of
from crosslane.errors import InputError, NumericalError

PROMPT = [3, 1, 3, 700]


def row(size=1500, spread=3.0, seed=0):
    logits = np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)
    logits.flags.writeable = False
    return logits


def sampler(prompt=PROMPT, **options):
    return Sampler(Options.checked(**options), prompt, None)


def expected(logits, history, temperature=1.0, top_k=None, top_p=1.0, repetition_penalty=1.0):
    steps = [
        hf.RepetitionPenaltyLogitsProcessor(float(repetition_penalty)),
        hf.TemperatureLogitsWarper(float(temperature)),
        hf.TopKLogitsWarper(top_k or len(logits)),
        hf.TopPLogitsWarper(top_p),
    ]
    scores = hf.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits)[None])
    return scores[0].double().softmax(0).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.5},
        {"temperature": 2, "top_k": 2},
        {"temperature": 2, "top_k": 40},
        {"temperature": 1, "top_p": 0.8},
        {"temperature": 3, "top_p": 0.1},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.6},
        {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(options):
    logits, draws = row(), 3000
    prompt = [*np.argsort(logits)[-3:].tolist(), *PROMPT]
    due = draws * expected(logits, prompt, **options)
    picks = [sampler(prompt, seed=seed, **options).pick(logits)[0] for seed in range(draws)]
    counts = np.bincount(picks, minlength=len(logits))
    assert not counts[due == 0].any()
    assert counts[due > 15].all()
    common = due >= 5  # the rest make one cell of the chi-squared test
    counts, due = (np.append(x[common], x[~common].sum()) for x in (counts, due))
    assert ((counts - due) ** 2 / np.maximum(due, 1)).sum() < len(due) + 5 * math.sqrt(2 * len(due))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from([1, 2, 511, 512, 513, 5000, 30_000]),
    st.floats(0.01, 20),
    st.none() | st.integers(1, 70),
    st.floats(0.01, 1),
    st.integers(0, 99),
)
def test_a_pick_is_one_that_transformers_keeps(size, temperature, top_k, top_p, seed):
    logits = row(size, seed=seed)
    kept = expected(logits, [0], temperature, top_k, min(top_p + 1e-5, 1)) > 0
    picker = sampler([0], temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    assert all(kept[picker.pick(logits)[0]] for _ in range(20))


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1e-30}, {"temperature": 5, "top_k": 1}, {"temperature": 5, "top_p": 0}],
    ids=str,
)
def test_the_limits_are_greedy(options):
    assert sampler(**options).pick(row()) == (row().argmax(), None)


@pytest.mark.parametrize("shift", [0, -20])
def test_repetition_counts_the_prompt_and_the_output(shift):
    logits, history = row() + shift, [int(row().argmax())]
    picker = sampler(list(history), repetition_penalty=1.2)
    for _ in range(30):
        due = expected(logits, history, repetition_penalty=1.2).argmax()
        history.append(picker.pick(logits)[0])
        assert history[-1] == due


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (0.7, 0.3), (-1, 0.5)])
def test_presence_and_frequency_count_only_the_output(presence, frequency):
    logits, counts = row(), np.zeros(1500)
    picker = sampler([int(logits.argmax())], presence_penalty=presence, frequency_penalty=frequency)
    for _ in range(40):
        due = (logits - frequency * counts - presence * (counts > 0)).argmax()
        assert picker.pick(logits)[0] == due
        counts[due] += 1
    assert np.count_nonzero(counts) > 1


def test_draws_depend_on_the_seed_and_on_nothing_else():
    def draws(seed, beside=False):
        picker, other = sampler(temperature=2, seed=seed), sampler(temperature=2, seed=seed)
        picks = []
        for _ in range(12):
            picks.append(picker.pick(row())[0])
            if beside:
                other.pick(row(seed=1))
        return tuple(picks)

    assert draws(0) == draws(0, beside=True)
    assert len({draws(seed) for seed in (0, 1, -1, 2**63, None, None)}) == 6


def test_tied_tokens_are_equally_likely():
    picker = sampler([0], temperature=1, top_p=0.3, top_k=2, seed=0)
    logits = np.array([1, -np.inf, 1, 1, -9], np.float32)
    counts = Counter(picker.pick(logits)[0] for _ in range(600))
    assert sorted(counts) == [0, 2, 3]
    assert min(counts.values()) > 150


@pytest.mark.parametrize(("size", "count"), [(1500, 0), (1500, 5), (30_000, 20), (4, 20)])
def test_logprobs_are_those_of_the_raw_distribution(size, count):
    logits = row(size)
    due = torch.tensor(logits).log_softmax(0)
    options = {"temperature": 3, "top_k": 9, "repetition_penalty": 2, "seed": 0}
    token, found = sampler([int(logits.argmax())], logprobs=count, **options).pick(logits)
    assert found.logprob == pytest.approx(due[token].item(), abs=1e-5)
    values, ids = due.topk(min(count, size))
    assert [id_ for id_, _ in found.top] == ids.tolist()
    assert [value for _, value in found.top] == pytest.approx(values.tolist(), abs=1e-5)


def test_logprobs_of_given_ids():
    logits = np.stack([row(seed=seed) + 500 for seed in range(4)])
    found, due = logprobs_of(logits, PROMPT), torch.tensor(logits).log_softmax(1).numpy()
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, due[range(4), PROMPT], atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(bad):
    logits = row().copy()
    logits[1234] = bad
    for options in ({}, {"temperature": 1, "top_k": 3}):
        with pytest.raises(NumericalError, match="NaN or infinity"):
            sampler(**options).pick(logits)
    with pytest.raises(NumericalError):
        logprobs_of(logits[None], [0])


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_penalty_that_overflows_is_an_error_too():
    with pytest.raises(NumericalError):
        sampler([0], temperature=1, top_p=0.5, repetition_penalty=0.01).pick(np.float32([3e38, 0]))


def test_options_take_their_plain_forms():
    assert Options.checked() == Options()
    found = Options.checked(max_tokens=None, stop="end", top_k=np.int64(4), json_schema={})
    assert found == Options(max_tokens=None, stop=("end",), top_k=4, json_schema={})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [0, 1.5, True, "9"]),
        ("temperature", [-1, math.nan, math.inf, None]),
        ("top_k", [0, -1, 0.5]),
        ("top_p", [-0.1, 1.1]),
        ("repetition_penalty", [0, math.nan]),
        ("presence_penalty", [2.1]),
        ("frequency_penalty", [-2.1]),
        ("seed", [2**64, 0.5]),
        ("stop", ["", [""], [1], 7, b"x", ["x"] * 65, "x" * 1001, "\ud800"]),
        ("logprobs", [-1, 21, True]),
        ("json_schema", ["{}", [], {"enum": {1}}, {"const": math.nan}, {"title": "x" * 200_000}]),
    ],
)
def test_a_bad_option_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            Options.checked(**{name: value})
