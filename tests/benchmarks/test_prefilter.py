import numpy as np
import pytest

from benchmarks import BenchmarkError
from benchmarks.pipeline import faq
from benchmarks.pipeline.prefilter_quality import Change, agrees, compare
from crosslane.engine.scores import best, fused, sigmoid

PAGE = """\
General
=======

What is ``self``?
-----------------

See :ref:`the tutorial <tut>` and :func:`~len`, which say
a good deal more about *this*::

   print("code is not prose, however many words it may happen to hold")

.. a comment is not prose either, however many words it may happen to hold

Too short.
"""


@pytest.fixture
def ranking():
    generator = np.random.default_rng(0)
    logits = generator.standard_normal(200, np.float32)
    return logits, np.tanh(logits + generator.standard_normal(200, np.float32))


def prefiltered(logits, cosines, keep):
    kept = np.sort(best(cosines, keep))
    return fused(cosines, kept, sigmoid(logits[kept]), 0.0)


@pytest.mark.parametrize("keep", [10, 20, 50, 200])
def test_a_change_is_what_the_engines_own_ranking_shows(ranking, keep):
    full, real = best(ranking[0], 10), best(prefiltered(*ranking, keep), 10)
    assert compare(*ranking, keep) == Change(full[0] != real[0], len({*full} & {*real}) / 10)


def test_a_call_that_keeps_or_scores_otherwise_does_not_agree(ranking):
    logits, cosines = ranking
    assert agrees(prefiltered(logits, cosines, 20), logits, cosines, 20)
    assert not agrees(prefiltered(logits, cosines, 21), logits, cosines, 20)
    assert not agrees(prefiltered(logits, -cosines, 20), logits, cosines, 20)
    assert not agrees(prefiltered(-logits, cosines, 20), logits, cosines, 20)


def test_the_faq_is_its_questions_and_its_prose_without_markup():
    assert faq.parse(PAGE) == (
        ["What is self?"],
        ["See the tutorial and len, which say a good deal more about this:"],
    )


def test_missing_docs_say_where_to_get_them(tmp_path):
    with pytest.raises(BenchmarkError, match="--python-docs"):
        faq.read(tmp_path)
