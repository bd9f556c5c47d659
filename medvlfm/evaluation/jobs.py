"""The `caption` and `evaluate` commands."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from medvlfm.cache import digest
from medvlfm.checkpoints.files import write_whole
from medvlfm.checkpoints.run import find_checkpoint
from medvlfm.console import say
from medvlfm.data.inputs import find_inputs, split_inputs
from medvlfm.data.shards import Split, check_damage
from medvlfm.data.tables import write_captions
from medvlfm.evaluation.captioning import caption_inputs, split_pairs
from medvlfm.evaluation.journal import Journal, evaluation_folder
from medvlfm.evaluation.pairs import Pairs
from medvlfm.evaluation.scores import Scores
from medvlfm.inference import Captioner
from medvlfm.recipes import load_trained_recipe
from medvlfm.runtime.device import plan_execution
from medvlfm.runtime.memory import free_gpu_memory
from medvlfm.runtime.ranks import Ranks


def caption(
    model: str, paths: Sequence[str], overrides: Sequence[str], ranks: Ranks
) -> tuple[list[tuple[str, str]], list[str]]:
    """IDs with their captions, and a message for each unreadable image."""
    with ranks.together():
        inputs = find_inputs(paths)
    ranks.agree({"the number of images": len(inputs)})
    captioner = Captioner.load(model, overrides, ranks)
    say(f"Captioning {len(inputs):,} images with step {captioner.step} of {model} ({captioner.execution}).")
    captions, problems = caption_inputs(captioner, inputs, ranks)
    return [(inputs[number].id, text) for number, text in captions.items()], list(problems.values())


@dataclass(frozen=True)
class Evaluation:
    """A split's captions, safe on disk before any metric runs."""

    pairs: Pairs
    folder: Path
    context: dict[str, Any]

    @classmethod
    def of(cls, model: str, split: Split, overrides: Sequence[str], ranks: Ranks) -> "Evaluation":
        with ranks.together():
            run, checkpoint = find_checkpoint(model)
            # What training could skip says nothing about a score that will be published.
            recipe = load_trained_recipe(run.recipe_path, ["runtime.max_bad_samples=0", *overrides])
            execution = plan_execution(recipe.runtime, ranks)
        step, decode = checkpoint.manifest.step, recipe.decode.model_dump()
        ranks.agree({"the data": split.content_sha256})
        # All that decides the captions. The first rank's view counts, since training may be going on.
        made_by = [
            checkpoint.identity,
            recipe.model_dump(mode="json", exclude={"runtime"}),
            [version("medvlfm"), execution.device.type, str(execution.dtype), split.content_sha256],
        ]
        step, folder = ranks.gather(
            (step, evaluation_folder(run, f"{split.name}-step-{step}-{digest(made_by)[:12]}"))
        )[0]
        journal = Journal(folder, ranks)
        captions, problems = journal.captions, dict[int, str]()
        if captions:
            say(f"{len(captions):,} of {len(split):,} captions are already in {folder}.")
        if len(captions) < len(split):
            captioner = Captioner.load(f"{run.folder}@{step}", overrides, ranks)
            say(f"Evaluating step {step} of {model} on {len(split):,} images ({captioner.execution}).")
            captions, problems = caption_inputs(captioner, split_inputs(split), ranks, journal)
            del captioner
            free_gpu_memory()
        (pairs, damage), table = (
            split_pairs(split, dict(sorted(captions.items())), problems, ranks),
            io.StringIO(),
        )
        check_damage(damage, recipe.runtime.max_bad_samples or 0)
        for why in damage.values():
            say(f"Skipping a bad sample. {why}")
        write_captions(table, zip(pairs.ids, pairs.candidates, strict=True))
        ranks.on_first(lambda: write_whole(folder / "captions.csv", table.getvalue()))
        say(f"The captions are in {folder / 'captions.csv'}.")
        context = {
            "model": model,
            "step": step,
            "split": split.name,
            "skipped": len(damage),
            "decode": decode,
        }
        return cls(pairs, folder, context)

    def record(self, scores: Scores) -> None:
        with (self.folder / "scores.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.context | scores.summary()) + "\n")
