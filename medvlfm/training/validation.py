"""Captions and scores the validation split with the model as it is now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from medvlfm.config.schema import Recipe
from medvlfm.data.sample import BadSamples, Sample, check_any_sound
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import SharedError
from medvlfm.evaluation.control import with_control
from medvlfm.evaluation.evaluator import Evaluator
from medvlfm.evaluation.leakage import find_leaks
from medvlfm.evaluation.pairs import Pairs
from medvlfm.evaluation.scores import Scores
from medvlfm.evaluation.stored_pairs import write_pairs
from medvlfm.inference.captioner import Captioner
from medvlfm.inference.mbr import mbr_utility
from medvlfm.inference.predict import caption_samples
from medvlfm.metrics.protocols import find_protocol
from medvlfm.metrics.registry import ALL, canonical_name
from medvlfm.retrieval.index import Retrieval, RetrievalIndex
from medvlfm.runs.run import THRESHOLDS_NAME
from medvlfm.training.tasks.base import Task
from medvlfm.utils.console import log


@dataclass(frozen=True)
class Validation:
    # None if the deciding metric has no meaning for this split.
    score: float | None
    scores: Scores
    pairs: Pairs
    extra_metrics: dict[str, float]


def validation_evaluator(recipe: Recipe, ranks: Ranks) -> Evaluator:
    if canonical_name(recipe.train.select_by) == ALL:
        raise SharedError("train.select_by: all is not one metric. Name one, such as rouge1.")
    with ranks.sharing_errors():
        find_protocol(recipe.train.protocol, "train.protocol: ")
        if recipe.decode.strategy == "consensus":
            mbr_utility(recipe, ranks)
    metrics = [*recipe.train.metrics, recipe.train.select_by]
    return Evaluator(metrics, ranks, recipe.train.protocol, labels=recipe.predicts_labels)


def validate(task: Task, step: int, skip: Callable[[BadSamples], None]) -> Validation | None:
    """Runs on all ranks. A higher score is better. Bad samples go to `skip`, which may refuse them."""
    context, evaluator, ranks = task.context, task.context.evaluator, task.context.ranks
    if (valid := context.valid) is None:
        return None
    samples, bad_samples = valid.read_all(ranks)
    trained_on, retrieval = ranks.on_main(lambda: _trained_on(task, samples)), _retrieval(task, step)
    task.calibrate([sample for sample in samples if sample.key not in trained_on] or samples, retrieval)
    # Each one is dropped after its pass, and its KV cache with it.
    captioner = partial(Captioner, task.family, task.towers, task.vocabulary, retrieval, ranks, step)
    captions, errors = caption_samples(captioner(), samples, ranks)
    bad_samples |= {samples[at].key: why for at, why in errors.items()}
    check_any_sound(captions, bad_samples, valid.name)
    skip(bad_samples)
    if not (counted := [at for at in captions if samples[at].key not in trained_on]):
        return None
    pairs = Pairs.of_model(task.recipe, samples, {at: captions[at].text for at in counted})
    pairs = with_control(pairs, lambda swapped: caption_samples(captioner(), swapped, ranks)[0])
    scores, deciding = evaluator.score(pairs), evaluator.label(task.recipe.train.select_by)
    if deciding in scores.meaningless:
        log(f"train.select_by: {deciding} is missing, so the last step wins. {scores.missing[deciding]}")
    elif deciding in scores.missing:
        raise SharedError(  # Going on would prune the checkpoint that may be the best.
            f"train.select_by: {deciding} is missing. {scores.missing[deciding]} "
            f"Step {step} is saved, and the same command validates it again."
        )
    ranks.on_main(lambda: write_pairs(context.run.validation_samples_path, valid, pairs, step=step))
    extra = task.extra_metrics(pairs.samples, [captions[at] for at in counted])
    left_out = {"left_out": len(trained_on)} if trained_on else {}
    return Validation(scores.metrics.get(deciding), scores, pairs, extra | left_out)


def _retrieval(task: Task, step: int) -> Retrieval:
    context, execution, index = task.context, task.context.execution, None
    if task.family.needs_index:
        with context.ranks.sharing_errors():
            index = RetrievalIndex.read(context.run.index_path(task.recipe, step)).to(execution.device)
    return Retrieval(lambda: index, thresholds_path=context.run.checkpoints.path(step) / THRESHOLDS_NAME)


def _trained_on(task: Task, samples: Sequence[Sample]) -> set[str]:
    if task.recipe.old_defaults:  # Its earlier validations scored all, and later ones compete with those.
        return set()
    if found := find_leaks(samples, task.context.run.trained_images.read()).keys:
        log(f"Validation leaves out the {len(found):,} of its {len(samples):,} samples that were trained on.")
    return found
