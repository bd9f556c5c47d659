import json

import pytest

from medvlfm.errors import UserError
from medvlfm.evaluation.scoring import Evaluator, read_pairs
from medvlfm.runtime.ranks import Ranks
from tests.support import needs_java, shared


@needs_java
def test_the_reference_cases_match():
    cases = json.loads(shared("reference/metric_cases.json").read_bytes())
    sides = ([case[side] for case in cases["cases"]] for side in ("candidate", "reference"))
    scores = Evaluator(None, Ranks()).score(*sides).metrics
    expected = {
        name: value for name, value in cases["corpus"]["challenge"].items() if "bertscore" not in name
    }
    assert scores == pytest.approx(expected, abs=cases["tolerance"]["lexical"])


@needs_java
def test_pclmeds_2023_predictions_score_as_the_reference_tools_score_them():
    text = shared("data/text")
    pairs = read_pairs(text / "pclmed2023/valid_predictions.csv", text / "imageclef2023/valid_captions.csv")
    scores = Evaluator(None, Ranks()).score(*pairs)
    bleu = {"bleu1": 0.234752, "bleu2": 0.133295, "bleu3": 0.075142, "bleu4": 0.043966}
    assert scores.samples == 10_437
    assert scores.metrics == pytest.approx(
        bleu | {"rouge1": 0.271726, "meteor": 0.100774, "cider": 0.288536}, abs=1e-6
    )


def test_without_java_meteor_is_refused_or_announced_before_any_work(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"needs Java.*apt install.*leave meteor out"):
        Evaluator(["meteor"], Ranks())
    evaluator = Evaluator(None, Ranks())
    assert "meteor will be missing. METEOR needs Java" in capsys.readouterr().err
    scores = evaluator.score(["a mass"], ["a mass"])
    assert (list(scores.missing), scores.metrics["rouge1"]) == (["meteor"], 1)
    assert "meteor" not in scores.metrics


def test_a_metric_that_fails_is_missing_and_not_zero():
    scores = Evaluator(["ROUGE-1", "cider"], Ranks()).score(["a"], ["..."])
    assert scores.metrics == {"rouge1": 0}
    assert "every reference is empty" in scores.missing["cider"]


def test_captions_pair_by_id_and_strays_are_listed(tmp_path):
    predictions, references = tmp_path / "predictions.csv", tmp_path / "references.csv"
    references.write_text("ID,Caption\na,A\nb,B\n")
    predictions.write_text("ID,Caption\nb.jpg,second\na.jpg,first\n")
    assert read_pairs(predictions, references) == (["first", "second"], ["A", "B"])
    predictions.write_text("ID,Caption\na,first\nc,third\n")
    with pytest.raises(UserError, match="lacks b and has the unknown IDs c"):
        read_pairs(predictions, references)
