"""The `caption` and `evaluate` commands."""

from collections.abc import Sequence
from pathlib import Path

from medvlfm.console import say
from medvlfm.data.inputs import find_inputs, split_inputs
from medvlfm.data.shards import open_split
from medvlfm.evaluation.captioning import Captioned, caption_and_score, caption_inputs
from medvlfm.evaluation.scoring import Evaluator, Scores
from medvlfm.inference import Captioner
from medvlfm.runtime.ranks import Ranks


def caption(
    model: str, paths: Sequence[Path], overrides: Sequence[str], ranks: Ranks
) -> tuple[list[Captioned], list[str]]:
    with ranks.together():
        inputs = find_inputs(paths)
    captioner = Captioner.load(model, overrides, ranks)
    say(f"Captioning {len(inputs):,} images with step {captioner.step} of {model} ({captioner.execution}).")
    return caption_inputs(captioner, inputs, ranks)


def evaluate(
    model: str, data: Path, split: str, evaluator: Evaluator, overrides: Sequence[str], ranks: Ranks
) -> tuple[list[Captioned], Scores, Captioner]:
    with ranks.together():
        inputs = split_inputs(open_split(data, split))
    captioner = Captioner.load(model, overrides, ranks)
    say(f"Evaluating step {captioner.step} of {model} on {len(inputs):,} images ({captioner.execution}).")
    return *caption_and_score(captioner, inputs, evaluator, ranks), captioner
