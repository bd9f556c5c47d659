"""The reference libraries, called one after another. Usage: PREDICTIONS REFERENCES MODEL LAYER."""

import csv
import json
import re
import string
import sys
from pathlib import Path
from statistics import fmean

from bert_score import BERTScorer
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from rouge_score.rouge_scorer import RougeScorer


def read_cleaned(path: str) -> list[str]:
    with Path(path).open(encoding="utf-8", newline="") as file:
        texts = [re.sub(r"\d+", "number", row["Caption"].lower()) for row in csv.DictReader(file)]
    return [text.translate(str.maketrans("", "", string.punctuation)) for text in texts]


def score(predictions: str, truth: str, model: str, layer: str) -> dict[str, float]:
    candidates, references = read_cleaned(predictions), read_cleaned(truth)
    rouge = RougeScorer(["rouge1"])
    keyed = [{at: [" ".join(t.split())] for at, t in enumerate(side)} for side in (references, candidates)]
    bleu, _ = Bleu(4).compute_score(*keyed, verbose=0)
    return {
        "bertscore": BERTScorer(model, int(layer)).score(candidates, references)[2].mean().item(),
        "rouge1": fmean(rouge.score(*p)["rouge1"].fmeasure for p in zip(references, candidates, strict=True)),
        **{f"bleu{order}": value for order, value in enumerate(bleu, start=1)},
        "meteor": Meteor().compute_score(*keyed)[0],
        "cider": Cider().compute_score(*keyed)[0],
    }


if __name__ == "__main__":
    print(json.dumps(score(*sys.argv[1:])))
