import json
from itertools import permutations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.meteor.meteor import Meteor
from rouge_score.rouge_scorer import RougeScorer

from medvlfm.metrics import meteor, rouge
from medvlfm.metrics.protocols import clean_like_challenge
from tests.support import needs_java, shared

texts = st.text("ab Aö1-\n", min_size=1, max_size=12)


def library_rouge(candidate, reference):
    return RougeScorer(["rouge1"]).score(reference, candidate)["rouge1"].fmeasure


@given(st.lists(st.tuples(texts, texts), min_size=2, max_size=5))
def test_rouge_equals_rouge_score_on_own_and_other_references(pairs):
    candidates, references = zip(*pairs, strict=True)
    own = fmean(library_rouge(*pair) for pair in pairs)
    other = fmean(library_rouge(one[0], another[1]) for one, another in permutations(pairs, 2))
    assert rouge.score(candidates, references)["rouge1"] == pytest.approx(own)
    assert rouge.score_against_other_images(candidates, references) == pytest.approx(other)


@pytest.mark.parametrize(("candidate", "reference", "score"), [("", "", 1), (" ", " ", 0), ("", "a", 0)])
def test_rouge_follows_the_challenge_on_empty_captions(candidate, reference, score):
    assert rouge.score([candidate], [reference]) == {"rouge1": score}


def test_cleaning_equals_the_reference_cases():
    for case in json.loads(shared("reference/metric_cases.json").read_bytes())["cases"]:
        for side in ("candidate", "reference"):
            assert clean_like_challenge(case[side]) == case["challenge"][side]


@needs_java
def test_meteor_equals_pycocoevalcap_whatever_breaks_the_lines():
    candidates = ["a mass in\rthe left lung", "", "größe of the\u2028effusions 🙂", "chest radiograph"]
    references = ["left lung\nmass", "nothing", "the effusion has a größe", "x ray of the chest"]
    keyed = [
        {at: [" ".join(text.split())] for at, text in enumerate(side)} for side in (references, candidates)
    ]
    expected, _ = Meteor().compute_score(*keyed)
    assert meteor.score(candidates, references)["meteor"] == pytest.approx(expected, abs=1e-9)
