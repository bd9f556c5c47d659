"""A split's captions by a trained model, safe on disk before any metric runs."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medvlfm.data.sample import Sample, check_any_sound, check_bad_samples
from medvlfm.data.shards.split import Split
from medvlfm.distributed.device import plan_execution
from medvlfm.distributed.memory import free_gpu_memory
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import SharedError, UserError, some_of
from medvlfm.evaluation.breakdown import append_breakdown
from medvlfm.evaluation.control import with_control
from medvlfm.evaluation.leakage import Leaks, find_leaks, image_records
from medvlfm.evaluation.pairs import Pairs, noun_for
from medvlfm.evaluation.scores import Scores
from medvlfm.evaluation.stored_pairs import write_pairs
from medvlfm.evaluation.subgroups import SubgroupScores, subgroups_of
from medvlfm.inference.captioner import Captioner, check_index
from medvlfm.inference.journal import Journal, locked_journal
from medvlfm.inference.outputs import Caption, as_table
from medvlfm.inference.predict import caption_samples, made_by
from medvlfm.inference.tower_features import lasting_cache_folder
from medvlfm.runs.records import shareable
from medvlfm.runs.run import FEATURES_NAME, Run
from medvlfm.runs.trained_images import UNKNOWN
from medvlfm.runs.trained_model import TrainedModel
from medvlfm.runs.untuned import UntunedRun
from medvlfm.utils.atomic import atomic_write
from medvlfm.utils.cache import digest, private_cache_folder
from medvlfm.utils.console import log
from medvlfm.utils.wording import count_of


@dataclass(frozen=True)
class SplitCaptions:
    # By ID, for every sound sample.
    captions: dict[str, Caption]
    # Those that count in a score.
    pairs: Pairs
    folder: Path
    context: dict[str, Any]
    # The training captions, which these may quote.
    index: Path

    @classmethod
    def of(
        cls,
        model: str,
        trained: TrainedModel,
        split: Split,
        ranks: Ranks,
        *,
        details: bool = False,
        keep_trained: bool = False,
        by: Sequence[str] = (),
    ) -> SplitCaptions:
        """`model` is the name that `trained` was opened by."""
        run, recipe, step = trained.run, trained.recipe, trained.step
        labels = recipe.predicts_labels
        with ranks.sharing_errors():
            execution = plan_execution(recipe.runtime, ranks)
            check_index(trained, details=details)
        ranks.check_same({"the data": split.content_sha256, "--keep-trained": keep_trained})
        samples, bad_samples = split.read_all(ranks)
        check_any_sound(samples, bad_samples, split.name)
        if not any(sample.labels if labels else sample.targets for sample in samples):
            raise SharedError(
                f"The split {split.name} has no references. Use `medvlfm caption --split {split.name}`."
            )
        subgroups_of(samples, by)  # A wrong column must not wait for the captions.
        # An image that an untuned model retrieves from would bring its own caption.
        retrievable = [sample for each in trained.retrieved_splits for sample in each.read_all(ranks)[0]]
        leaks = ranks.on_main(lambda: _leaks(run, image_records(retrievable), samples, keep_trained))
        # With neighbours at hand they cost about a millisecond an image.
        details = details or (recipe.decode.neighbours > 0 and trained.index_path.is_file())
        key = digest([made_by(trained, execution), details, split.content_sha256])[:12]
        # The main rank's view counts, since training may be going on.
        details, folder = ranks.all_gather((details, _home(run) / f"{split.name}-step-{step}-{key}"))[0]

        with (
            locked_journal(folder, f"Another command is captioning into {folder}. Wait for it.", ranks),
            closing(_Captioning(model, trained, folder, ranks)) as captioning,
        ):
            captions, errors = captioning.run(samples, details)
            bad_samples |= {samples[at].key: why for at, why in errors.items()}
            check_any_sound(captions, bad_samples, split.name)
            check_bad_samples(bad_samples, recipe.runtime.max_bad_samples or 0)
            for why in bad_samples.values():
                log(f"Skipping a bad sample. {why}")

            counted = [at for at in captions if keep_trained or samples[at].key not in leaks.keys]
            pairs = Pairs.of_model(recipe, samples, {at: captions[at].text for at in counted})
            pairs = with_control(pairs, captioning.run_control)
        by_id = {samples[at].id: caption for at, caption in captions.items()}
        has_record = run.trained_images.folder.is_dir()
        context = {
            "model": model,
            "step": step,
            "split": split.name,
            "skipped": len(bad_samples),
            "trained_on": len(leaks.keys) if has_record else None,
            "images_seen": leaks.images_seen if has_record else None,
            "left_out": len(captions) - len(counted),
            "decode": recipe.decode.model_dump(),
        }
        table = as_table(by_id.items(), details=False, labels=labels)
        ranks.on_main(lambda: atomic_write(folder / "captions.csv", table))
        ranks.on_main(lambda: write_pairs(folder / "samples.json", split, pairs, step=step))
        log(f"The {recipe.output_noun} are in {folder / 'captions.csv'}.")
        return cls(by_id, pairs, folder, context, trained.index_path)

    def record(self, scores: Scores, by: SubgroupScores | None = None) -> None:
        append_breakdown(self.folder, scores, by or {})
        with (self.folder / "scores.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(shareable(self.context | scores.summary())) + "\n")


class _Captioning:
    """Captions what the folder's journal lacks. The model is loaded only if something is, and then once."""

    def __init__(self, name: str, trained: TrainedModel, folder: Path, ranks: Ranks) -> None:
        self._name, self._trained, self._folder, self._ranks = name, trained, folder, ranks
        self._captioner: Captioner | None = None
        self._own_features = folder / FEATURES_NAME

    def run(self, samples: list[Sample], details: bool) -> tuple[dict[int, Caption], dict[int, str]]:
        return self._run(samples, [str(sample.number) for sample in samples], noun_for(samples), details)

    def run_control(self, swapped: list[Sample]) -> dict[int, Caption]:
        # Their IDs say whose images they have.
        keys = [f"{sample.number} {digest(sample.id)[:12]}" for sample in swapped]
        return self._run(swapped, keys, "prompts with wrong images", details=False)[0]

    def close(self) -> None:
        self._captioner = None
        free_gpu_memory()
        if self._ranks.local_rank == 0:
            shutil.rmtree(self._own_features, ignore_errors=True)

    def _run(
        self, samples: list[Sample], keys: list[str], noun: str, details: bool
    ) -> tuple[dict[int, Caption], dict[int, str]]:
        trained, ranks, size = self._trained, self._ranks, len(samples)
        journal = Journal(self._folder, keys, ranks)
        if known := journal.captions:
            log(f"{len(known):,} of {size:,} captions are already in {self._folder}.")
        if len(known) == size:
            return known, {}
        # Questions share their images, and the control reads them again.
        recur = len({sample.prompt for sample in samples}) > 1
        features = lasting_cache_folder() or (self._own_features if recur else None)
        self._captioner = captioner = self._captioner or Captioner.from_trained(
            trained, ranks, size, features
        )
        inputs = count_of(size, noun)
        log(f"Evaluating step {trained.step} of {self._name} on {inputs} ({captioner.execution}).")
        return caption_samples(captioner, samples, ranks, details=details, known=known, on_batch=journal.add)


def _home(run: Run) -> Path:
    """In the run, unless that is someone else's, or an export that must stay fit to share."""
    own = not run.is_export and os.access(
        run.evaluations_path if run.evaluations_path.exists() else run.folder, os.W_OK
    )
    return run.evaluations_path if own else private_cache_folder("evaluations")


def _leaks(run: Run, retrievable: set[str], samples: list[Sample], keep: bool) -> Leaks:
    seen = run.trained_images.read() | retrievable
    if isinstance(run, UntunedRun):
        log("evaluate cannot tell whether this model's makers trained it on these images.")
    elif UNKNOWN in seen:
        log(
            f"{run.folder} has no full record of its training images, so evaluate cannot tell "
            "whether it trained on these. An export has that record only with --include-training-data."
        )
    found, images_seen = leaks = find_leaks(samples, seen)
    if len(found) == len(samples) and not keep:
        raise UserError(
            f"The model trained on all of the split {samples[0].split}. "
            "Choose another, or add --keep-trained."
        )
    if (noun := noun_for(samples)) == "questions" and images_seen:
        log(f"The model trained on {images_seen:,} of these images. A new question about one still counts.")
    if found:
        fate = "still count" if keep else "are left out of the scores"
        names = some_of((sample.id for sample in samples if sample.key in found), 3)
        log(f"The model trained on {len(found):,} of these {noun}, which {fate}: {names}.")
    return leaks
