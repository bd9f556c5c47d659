import json
import random
from statistics import fmean, quantiles, stdev

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu

from medvlfm.evaluation.bootstrap import Measure, interval, p_value, replicates
from medvlfm.metrics.cleaning import clean_like_challenge
from medvlfm.metrics.scorer import mean_of
from tests.scoring_models import per_sample, scored, sentences, write_pairs


def test_a_means_interval_is_the_normal_one():
    scores = scored(["rouge1"], sentences(400, 1), sentences(400, 2))
    mean, margin = fmean(per_sample(scores)), 1.96 * stdev(per_sample(scores)) / 400**0.5
    assert scores.summary()["intervals"]["rouge1"] == pytest.approx(
        [mean - margin, mean + margin], abs=margin / 8
    )


def test_bleus_interval_resamples_the_corpus_and_not_the_pairs_scores():
    sides = [clean_like_challenge(sentences(60, seed, longest)) for seed, longest in ((1, 12), (2, 25))]
    draw, values = random.Random(0), []
    for rows in (draw.choices(range(60), k=60) for _ in range(400)):
        candidates, references = ({at: [side[row]] for at, row in enumerate(rows)} for side in sides)
        values.append(Bleu(1).compute_score(references, candidates, verbose=0)[0][0])
    low, *_, high = quantiles(values, n=40)
    assert scored(["bleu1"], *sides).summary()["intervals"]["bleu1"] == pytest.approx(
        [low, high], abs=(high - low) / 8
    )


def test_equal_systems_differ_significantly_about_once_in_twenty():
    draw, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        ease = draw.normal(size=80)
        systems = {name: np.stack([ease + draw.normal(size=80), np.ones(80)], 1) for name in "ab"}
        one, other = replicates({name: Measure(rows, mean_of(0)) for name, rows in systems.items()}).values()
        low, high = interval(one - other)
        alarms += p_value(one - other) < 0.05
        assert high - low < 0.8, "pairing must cancel what both systems find easy"
    assert 4 <= alarms <= 20


def test_a_paired_comparison_sees_a_gain_that_the_intervals_hide(medvlfm, tmp_path):
    references, worse = sentences(150, 1), sentences(150, 2)
    better = [
        f"{text} {reference.split()[0]}" if at % 6 == 0 else text
        for at, (text, reference) in enumerate(zip(worse, references, strict=True))
    ]
    baseline = write_pairs(tmp_path / "worse", worse, references)[1]
    arguments = [*write_pairs(tmp_path / "better", better, references), "--metrics=rouge1", "--against"]
    result = json.loads(medvlfm(*arguments, baseline).out)
    compared = result["against"]["metrics"]["rouge1"]
    assert compared["value"] == scored(["rouge1"], worse, references, "plain").metrics["rouge1"]
    assert result["intervals"]["rouge1"][0] < compared["value"]
    assert 0 < compared["interval"][0] < compared["difference"] < compared["interval"][1]
    assert compared["p_value"] < 0.01
    itself = json.loads(medvlfm(*arguments, arguments[1]).out)["against"]["metrics"]["rouge1"]
    assert (itself["difference"], itself["p_value"]) == (0, 1)


def test_shuffling_leaves_no_caption_with_its_own_image(medvlfm, tmp_path):
    words = [letter * 3 for letter in "abcdefg"]
    result = json.loads(
        medvlfm(*write_pairs(tmp_path, words, words), "--metrics=rouge1", "--against=shuffled").out
    )
    assert result["against"]["metrics"]["rouge1"]["value"] == result["other_images"]["rouge1"] == 0


def test_the_control_is_given_without_rouge1_too(medvlfm, tmp_path):
    words = [letter * 3 for letter in "abcdefg"]
    result = json.loads(medvlfm(*write_pairs(tmp_path, words, words), "--metrics=rougel").out)
    assert (result["metrics"], result["other_images"]) == ({"rougel": 1}, {"rougel": 0})


def test_one_patient_is_told_why_there_is_no_interval_or_test(medvlfm, tmp_path):
    (tmp_path / "true.csv").write_text("ID,Caption,Patient\na,left cyst,7\nb,right rib,7\n")
    (tmp_path / "ours.csv").write_text("ID,Caption\na,left rib\nb,right rib\n")
    tables = tmp_path / "ours.csv", tmp_path / "true.csv"
    printed = medvlfm("score", *tables, "--metrics", "rouge1", "--against", "shuffled").out
    assert "2 samples, no intervals" in printed
    assert "A paired test needs two or more patients" in printed
