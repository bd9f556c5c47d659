"""The base class of model families, which is all that other code knows of one. `families/` has them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from medvlfm.builders.fingerprint import frozen_fingerprints
from medvlfm.builders.model_source import check_access
from medvlfm.builders.optimize import optimize_frozen
from medvlfm.builders.towers.build import fetch_towers
from medvlfm.config.caption import CaptionRecipe
from medvlfm.config.registry import FAMILIES
from medvlfm.config.schema import Recipe
from medvlfm.config.tree import locate_key
from medvlfm.data.sample import Sample
from medvlfm.data.transforms import Resizer, Stretch
from medvlfm.distributed.device import Execution
from medvlfm.distributed.process_group import Ranks
from medvlfm.distributed.sharded_llm import while_loading
from medvlfm.errors import UserError
from medvlfm.models.base import Model
from medvlfm.models.text.template import Template
from medvlfm.models.text.vocabulary import Vocabulary
from medvlfm.models.vision import CLIP_MEAN, CLIP_STD
from medvlfm.planning.footprint import Footprint
from medvlfm.retrieval.index import IndexedImage, Retrieval, RetrievalIndex
from medvlfm.runs.checkpoint import Checkpoint
from medvlfm.runs.run import Run

if TYPE_CHECKING:
    from medvlfm.inference.outputs import Predictor
    from medvlfm.training.context import TrainContext
    from medvlfm.training.tasks.base import Task

META = torch.device("meta")


class Family(ABC):
    """`vocabulary` is whatever `read_vocabulary` or the task gives: None for a family that has no text."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        # It builds the model's modules, which takes a second.
        self.footprint = cache(self.estimate_footprint)

    @staticmethod
    def of(recipe: Recipe) -> Family:
        return resolve_name(FAMILIES[recipe.family].family)(recipe)

    def fetch(self, *, new_run: bool) -> None:
        """Makes sure that every file is at hand, so that none is found missing after an hour of loading."""
        check_access(self.recipe.model.parts.values())
        fetch_towers(self.recipe)

    @property
    def image_size(self) -> int:
        """The side of a resized image, or of a typical one. It needs no model's files."""
        return self.recipe.model.image_size

    def resizer(self) -> Resizer:
        return Stretch(self.image_size)

    def read_vocabulary(self, run: Run) -> Any:
        return None

    @abstractmethod
    def build(self, vocabulary: Any, execution: Execution) -> Model:
        """Frozen weights come in the execution's precision, and new ones in fp32, alike on every rank."""

    def init_weights(self, model: Any) -> None:  # noqa: B027
        """For a new run that starts from no trained model."""

    def load(
        self,
        vocabulary: Vocabulary | None,
        execution: Execution,
        ranks: Ranks,
        set_weights: Callable[[Model, dict[str, str]], None],
        *,
        training: bool,
    ) -> tuple[Model, dict[str, str]]:
        """The one way to a model that is ready to run. Also gives its frozen parts' fingerprints."""
        with while_loading(execution, ranks):
            model = self.build(vocabulary, execution)
            set_weights(model, fingerprints := frozen_fingerprints(model))
            optimize_frozen(model, self.recipe, execution, training=training)
        return model, fingerprints

    def build_on_meta(self, dtype: torch.dtype, vocabulary: Vocabulary | None = None) -> Model:
        """The same modules without storage, which needs no weights."""
        tree = self.recipe.model_dump()
        for key in self.recipe.model.parts:
            node, slot = locate_key(tree, key)
            node[slot]["weights"] = "random"
        for tower in tree["model"].get("towers", ()):
            tower |= {"mean": CLIP_MEAN, "std": CLIP_STD}
        execution = Execution(META, dtype, "sdpa", compile=False, workers=0)
        with META:
            return type(self)(self.recipe.model_validate(tree)).build(vocabulary, execution)

    @abstractmethod
    def estimate_footprint(self, dtype: torch.dtype) -> Footprint: ...

    def check_training(self, ranks: Ranks, *, has_weights: bool) -> None:  # noqa: B027
        """Refuses settings that cannot train, before any data is read. All ranks call it."""

    @abstractmethod
    def task(self, context: TrainContext, origin: Run | None) -> Task:
        """`origin` is the run whose weights it goes on from."""

    @abstractmethod
    def predictor(
        self, model: Any, vocabulary: Any, retrieval: Retrieval, execution: Execution, ranks: Ranks
    ) -> Predictor: ...

    def export_for_transformers(self, form: str, checkpoint: Checkpoint, run: Run, folder: Path) -> None:
        """Writes `hf` or `peft`."""
        raise UserError(
            f"transformers has no class for a model of the family {self.recipe.family}, so --format {form} "
            "is only for recipes such as smolvlm. Leave --format out."
        )

    def check_validated(self, thresholds_path: Path) -> None:  # noqa: B027
        """That a step has what validation fits, if it cannot do without."""

    def reads_prompts(self, vocabulary: Any) -> bool:
        """Whether a sample's own prompt means something to the model."""
        return False

    def template(self, vocabulary: Any) -> Template | None:
        """How its samples are laid out as tokens, if they are."""
        return None

    @property
    def needs_index(self) -> bool:
        """Whether its captions draw on the training captions."""
        return False

    @property
    def without_index(self) -> str:
        """The overrides with which it does without its retrieval index, if that is a choice."""
        return ""

    def index_size(self, samples: int) -> int:
        """How many of so many training images its retrieval index takes."""
        return 0

    def build_index(self, samples: Sequence[Sample], descriptors: Tensor) -> RetrievalIndex:
        entries = [IndexedImage(sample.id, sample.targets[0], 0) for sample in samples]
        return RetrievalIndex.of(entries, descriptors, 1, centred=True)


class CaptionFamily(Family):
    """One that writes its captions with a language model."""

    recipe: CaptionRecipe

    def read_vocabulary(self, run: Run) -> Vocabulary:
        return run.read_vocabulary()

    @abstractmethod
    def new_vocabulary(self, survey: Sequence[Sample]) -> Vocabulary:
        """For a run that starts from no trained model."""

    @abstractmethod
    def template(self, vocabulary: Vocabulary) -> Template: ...

    @property
    def needs_index(self) -> bool:
        """CIDEr takes its word weights from there."""
        decode = self.recipe.decode
        weighs_words = any("cider" in term.lower() for term in decode.agreement)
        uses_mbr = decode.strategy == "consensus" and (decode.neighbours > 0 or weighs_words)
        return uses_mbr or self.recipe.data.retrieved_captions > 0

    @property
    def without_index(self) -> str:
        return "" if self.recipe.data.retrieved_captions else "decode.neighbours=0 decode.agreement=rouge1"

    def index_size(self, samples: int) -> int:
        return min(samples, self.recipe.index_images)
