"""`Captioner`: a trained model, ready to caption. It is the Python API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property
from heapq import nlargest
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, overload

import torch

from medvlfm.config.caption import INDEX_IMAGES
from medvlfm.config.compare import shared_by_ranks
from medvlfm.config.load import check_paths_given
from medvlfm.config.tree import as_override
from medvlfm.data.batch import Batch
from medvlfm.data.loader import load_batch
from medvlfm.data.sample import Sample
from medvlfm.distributed.device import checked_device, explaining_oom, on_chosen_device
from medvlfm.distributed.process_group import Ranks
from medvlfm.distributed.sharded_llm import in_lockstep
from medvlfm.errors import UserError
from medvlfm.family import Family
from medvlfm.inference.evidence import Evidence, WeighsWords
from medvlfm.inference.image_inputs import Input, as_sample, is_single
from medvlfm.inference.mbr import mbr_utility
from medvlfm.inference.outputs import Caption, log_cut_captions
from medvlfm.inference.tower_features import TowerFeatures, cache_within, describe_samples
from medvlfm.inference.untuned_index import ensure_untuned_index
from medvlfm.models.base import Model
from medvlfm.models.text.vocabulary import Vocabulary
from medvlfm.planning.checks.fast_paths import without_failing_paths
from medvlfm.planning.placement import plan_placement
from medvlfm.retrieval.familiarity import Familiarity
from medvlfm.retrieval.index import Neighbour, Retrieval, RetrievalIndex
from medvlfm.runs.trained_model import TrainedModel
from medvlfm.utils.console import log

# An estimate: ten seconds of compiling, for a gain of half a millisecond an image.
IMAGES_WORTH_COMPILING = 20_000
# Few of a batch's images are new to a cache, and the towers' last batch is filled up.
STATIC_BATCH_OF_MISSES = 8


class Captioner:
    def __init__(
        self,
        family: Family,
        towers: TowerFeatures,
        vocabulary: Vocabulary | None,
        retrieval: Retrieval,
        ranks: Ranks,
        step: int,
    ) -> None:
        model, execution = towers.model, towers.execution
        self.resize, self._towers = family.resizer(), towers
        self.model, self.recipe, self.execution, self.step = model, family.recipe, execution, step
        self._predict = family.predictor(model, vocabulary, retrieval, execution, ranks)
        self.vocabulary, self.reads_prompts = vocabulary, family.reads_prompts(vocabulary)
        self.template = family.template(vocabulary)
        self._retrieval, self._ranks = retrieval, ranks

    @classmethod
    def load(
        cls,
        model: str | Path,
        overrides: Sequence[str] | Mapping[str, Any] = (),
        *,
        device: str | int | torch.device | None = None,
    ) -> Captioner:
        """A run, an export or `hf-hub:owner/name`. Overrides are KEY=VALUE texts, or a dictionary."""
        if isinstance(overrides, Mapping):
            overrides = [as_override(key, value) for key, value in overrides.items()]
        overrides = [overrides] if isinstance(overrides, str) else overrides
        ranks = Ranks(device="" if device is None else checked_device(device))
        with on_chosen_device(ranks):
            return cls.from_trained(TrainedModel.open(model, overrides, ranks), ranks)

    def __repr__(self) -> str:
        parts = " + ".join(Path(part.name).name for part in self.recipe.model.parts.values())
        return f"<Captioner: {parts}, step {self.step:,} ({self.execution})>"

    @classmethod
    def from_trained(
        cls, trained: TrainedModel, ranks: Ranks, images: int = 0, features_folder: Path | None = None
    ) -> Captioner:
        """All ranks must call it. `images` is how many it will caption, if that is known.

        With a `features_folder`, frozen towers run once for an image.
        """
        recipe, checkpoint, family = trained.recipe, trained.checkpoint, Family.of(trained.recipe)
        with ranks.sharing_errors():
            check_paths_given(recipe)
            checkpoint.verify(ranks)
            if recipe.decode.strategy == "consensus":
                mbr_utility(recipe, ranks)
            check_index(trained, details=False)
            familiarity = Familiarity.read(trained.familiarity_path)
        ranks.check_same(shared_by_ranks(recipe) | {"the checkpoint": checkpoint.identity})
        execution = plan_placement(recipe, family.footprint, ranks, training=False)
        worthwhile = bool(recipe.runtime.compile) or images >= IMAGES_WORTH_COMPILING
        execution = replace(execution, compile=execution.may_compile and worthwhile)
        execution = without_failing_paths(execution, recipe, ranks)
        with ranks.sharing_errors():
            family.fetch(new_run=False)
            vocabulary = family.read_vocabulary(trained.run)

        def set_weights(model: Model, fingerprints: dict[str, str]) -> None:
            checkpoint.check_fits(model, fingerprints)
            for name, weight in model.trainable_weights().items():
                weight.data = checkpoint.weight(name).to(execution.device, execution.dtype)

        @cache
        def index() -> RetrievalIndex | None:
            check_index(trained, details=True)
            path = trained.index_path  # `trained` stays alive, since that may lie in its checkpoint.
            return RetrievalIndex.read(path).to(execution.device) if path.is_file() else None

        model, _ = family.load(vocabulary, execution, ranks, set_weights, training=False)
        towers = TowerFeatures(model.eval(), execution)
        if not model.feature_size or recipe.model.towers_train or recipe.data.cache_features is False:
            features_folder = None
        if features_folder and execution.on_gpu:
            model.static_batch = min(STATIC_BATCH_OF_MISSES, execution.tower_batch)
        if execution.compile:
            model.compile_frozen_towers(model.static_batch or execution.tower_batch)
        if features_folder:
            with ranks.sharing_errors():
                kept = cache_within(features_folder, family, model, execution)
            towers = replace(towers, cache=kept, reproducible=True)
        if trained.retrieved_splits:
            ensure_untuned_index(trained, family, towers, ranks)
        with ranks.sharing_errors():
            retrieval = Retrieval(index, familiarity, trained.thresholds_path)
            captioner = cls(family, towers, vocabulary, retrieval, ranks, trained.step)
        return captioner

    @overload
    def caption(self, images: Input, prompt: str | None = None) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def caption(self, images: Iterable[Input], prompt: str | None = None) -> list[str]: ...

    def caption(self, images: Input | Iterable[Input], prompt: str | None = None) -> str | list[str]:
        """One caption for a file, PIL image, array, tensor or `Study`, and a list for several.

        `prompt` is for each input that has none of its own.
        """
        captions = self._caption_all(images, prompt, details=False)
        log_cut_captions((f"image {number}", caption) for number, caption in enumerate(captions))
        texts = [caption.text for caption in captions]
        return texts[0] if is_single(images) else texts

    __call__ = caption

    def details(self, images: Input | Iterable[Input], prompt: str | None = None) -> Caption | list[Caption]:
        """The same captions, each with its confidence and any source."""
        captions = self._caption_all(images, prompt, details=True)
        return captions[0] if is_single(images) else captions

    def _caption_all(self, inputs: Any, prompt: str | None, details: bool) -> list[Caption]:
        numbered = enumerate([inputs] if is_single(inputs) else inputs)
        samples = (
            as_sample(each, f"image {number}", prompt, self.recipe, self.resize) for number, each in numbered
        )
        most = self.execution.tower_batch
        batches, captions = map(self._load, batched(samples, most)), []
        while made := self.caption_batches(islice(batches, self.execution.largest_round // most), details):
            captions += made
        return captions

    def _load(self, samples: Sequence[Sample]) -> Batch:
        return self.load_batch(self.as_read(samples), range(len(samples)))

    def load_batch(self, samples: Sequence[Sample], places: Sequence[int]) -> Batch:
        with_keys = self._towers.cache is not None
        return load_batch(samples.__getitem__, places, self.recipe, self.resize, with_keys=with_keys)

    def as_read(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Says what the model does not take. A prompt would garble one that never learned to read any."""
        most = self.recipe.data.images_per_sample
        if longer := sum(len(sample.images) > most for sample in samples):
            log(
                f"Inputs with more images than the model takes: {longer:,}. Each gives {most}, evenly spaced."
            )
        if self.reads_prompts or not any(sample.prompt for sample in samples):
            return samples
        log("This model was trained without prompts, so it reads only the images.")
        return [replace(sample, prompt="") for sample in samples]

    def in_lockstep_with(self, ranks: Ranks) -> AbstractContextManager[None]:
        """Around each rank's calls of `caption_batches`, however many it makes."""
        if self.execution.sharded and (llm := self.model.language_model()):
            return in_lockstep(llm.network, llm.idle_pass, ranks)
        return nullcontext()

    def caption_batches(self, batches: Iterable[Batch], details: bool = False) -> list[Caption]:
        with self._running():
            return self._predict(map(self._towers.added_to, batches), details)

    @cached_property
    def gives_details(self) -> bool:
        """Not if its confidence needs an index that the run lacks."""
        try:
            if self.recipe.decode.neighbours:
                self._retrieval.read_index()
        except UserError:
            return False
        return True

    def similar(self, sample: Sample, count: int) -> list[Neighbour]:
        """The nearest training images, of any group. A model that does without its index has none."""
        if not (
            self.recipe.decode.neighbours and self.gives_details and (index := self._retrieval.read_index())
        ):
            return []
        with self._running():
            groups, own = index.group_sizes.nonzero()[:, 0], self._describe(self.load_batch([sample], [0]))
            found = chain(*index.search(own.expand(len(groups), -1), count, groups))
        return nlargest(count, found, key=lambda neighbour: neighbour.similarity)

    @property
    def weighs_words(self) -> bool:
        return isinstance(self._predict, WeighsWords)

    @property
    def word_separator(self) -> str:
        return ";" if self.recipe.predicts_labels else " "

    def evidence(self, intact: Batch, caption: str) -> Evidence:
        """A model without odds for words picks its caption by a descriptor, so that must stay alike."""
        with self._running():
            if isinstance(self._predict, WeighsWords):
                return self._running()(self._predict.evidence(intact, caption.split(self.word_separator)))
            own = self._describe(intact)
        return self._running()(
            lambda batch: torch.cosine_similarity(self._describe(batch), own)[:, None].cpu()
        )

    def _describe(self, batch: Batch) -> torch.Tensor:
        return describe_samples(self.model, batch, self.execution)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), explaining_oom("runtime.caption_batch"), on_chosen_device(self._ranks):
            yield


def check_index(trained: TrainedModel, *, details: bool) -> None:
    """That there is one, if the decoding needs it."""
    if trained.index_path.is_file() or trained.retrieved_splits:
        return
    family, folder = Family.of(trained.recipe), trained.run.folder
    missing = (
        f"Step {trained.step} of {folder} has no index of its training images. Each validation makes one."
    )
    if not family.without_index or (trained.recipe.predicts_labels and not trained.run.is_export):
        if family.needs_index:
            raise UserError(f"{missing} Name a validated step, or repeat `train` and name {folder}@last.")
    elif trained.run.is_export:
        if family.needs_index:
            raise UserError(
                f"{folder} holds no training {trained.recipe.output_noun}. "
                f"Export with --include-training-data, or do without: {family.without_index}."
            )
    elif family.needs_index or (details and trained.recipe.decode.neighbours):
        then = f" and name {folder}@last" if trained.recipe.model.towers_train else ""
        raise UserError(
            f"{missing} Repeat `train` with train.index_images={INDEX_IMAGES}{then}, "
            f"or do without: {family.without_index}."
        )
