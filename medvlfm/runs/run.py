"""The files of a run folder."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from medvlfm.config.compare import changes_to_result, changes_to_training
from medvlfm.config.load import dump_recipe, load_recipe
from medvlfm.config.schema import Recipe
from medvlfm.errors import UserError
from medvlfm.models.text.vocabulary import Vocabulary
from medvlfm.runs.checkpoint_store import CheckpointStore
from medvlfm.runs.manifest import MANIFEST_NAME
from medvlfm.runs.trained_images import TrainedImages
from medvlfm.utils.atomic import PARTIAL, atomic_write
from medvlfm.utils.locks import LOCK_NAME, exclusive_lock

RETRIEVAL_INDEX_NAME = "index.safetensors"
FAMILIARITY_NAME = "familiarity.safetensors"
THRESHOLDS_NAME = "thresholds.json"
FEATURES_NAME = "cached-features"

Status = Literal["running", "stopped", "failed", "finished"]


class Run:
    _status_lock = threading.Lock()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recipe_path = folder / "recipe.yaml"
        self.log_path = folder / "log.jsonl"
        self.validation_path = folder / "validation.jsonl"
        self.tensorboard_path = folder / "tensorboard"
        self.trackers_path = folder / "trackers"
        self.evaluations_path = folder / "evaluations"
        self.features_path = folder / FEATURES_NAME
        self.neighbours_path = folder / "neighbours.npy"
        self.status_path = folder / "status.json"
        self.stop_paths = folder / "stop", folder / "STOP"
        self.checkpoints = CheckpointStore(folder / "checkpoints")
        self.trained_images = TrainedImages(folder / "trained-images")
        self.validation_samples_path = folder / "validation-samples.json"
        self._recorded_path = folder / "recipe-as-trained.yaml"
        self.vocabulary_path = folder / "vocabulary.json"
        self._sources_path = folder / "sources.json"
        self._data_path = folder / "data.sha256"
        self._ancestry_path = folder / "ancestry.json"
        self._has_failed = False

    @contextmanager
    def claimed(self, recipe: Recipe, data: str) -> Iterator[None]:
        """Holds the folder for one job. The lock dies with its process, so a killed job blocks nothing."""
        self._check_is_own(recipe, data)
        refusal = f"Another job is training in {self.folder}. Stop it, or choose another --out."
        with exclusive_lock(self.folder, refusal):
            self._check_is_own(recipe, data)  # The job that held the lock may have begun another run.
            yield

    def trained_recipe(self) -> Recipe:
        """The recipe as training recorded it, whatever has been done to `recipe.yaml` since."""
        return load_recipe(self._recorded_path if self._recorded_path.is_file() else self.recipe_path)

    def check_recipe(self) -> None:
        """That `recipe.yaml` still describes the weights."""
        if (
            self._recorded_path.is_file()
            and self._recorded_path.read_bytes() != self.recipe_path.read_bytes()
        ):
            changes = changes_to_training(self.trained_recipe(), load_recipe(self.recipe_path))
            if changes:
                raise UserError(
                    f"{self.recipe_path} was edited after training: {'; '.join(changes)}. "
                    f"Copy {self._recorded_path} over it."
                )

    def _check_is_own(self, recipe: Recipe, data: str) -> None:
        if not (self.recipe_path.is_file() and self._data_path.is_file()):
            # A job killed while it started leaves these.
            leftovers = {LOCK_NAME, self._data_path.name, "lost+found"}
            if self.folder.is_file() or any(
                path.name not in leftovers and path.suffix != PARTIAL and not path.match(".job-*")
                for path in self.folder.glob("*")
            ):
                raise UserError(
                    f"{self.folder} exists and is not a run. Choose a new or empty folder for --out."
                )
            return
        changes = changes_to_result(self.trained_recipe(), recipe)
        if self.read_data_identity() != data:
            changes.append("it was trained on other data")
        if changes:
            raise UserError(
                f"{self.folder} holds another run: {'; '.join(changes)}. "
                "Choose another --out, or repeat that run's settings to resume it."
            )
        if self.status() == "finished" and not self.checkpoints.steps():
            raise UserError(
                f"{self.folder} holds a finished run whose checkpoints are gone. Choose another --out."
            )

    def record(self, recipe: Recipe, data: str) -> None:
        for draft in self.folder.glob(f"*{PARTIAL}"):
            draft.unlink()
        atomic_write(self._data_path, data + "\n")
        for path in (self.recipe_path, self._recorded_path):
            atomic_write(path, dump_recipe(recipe))

    def read_data_identity(self) -> str:
        return self._data_path.read_text().strip() if self._data_path.is_file() else ""

    def record_vocabulary(self, vocabulary: Vocabulary) -> None:
        atomic_write(self.vocabulary_path, vocabulary.to_json())

    def index_path(self, recipe: Recipe, step: int) -> Path:
        """Frozen towers give every checkpoint the same index."""
        own = recipe.model.towers_train and not self.is_export
        return (self.checkpoints.path(step) if own else self.folder) / RETRIEVAL_INDEX_NAME

    @property
    def is_export(self) -> bool:
        return (self.folder / MANIFEST_NAME).is_file()

    def record_sources(self, splits: list[dict[str, Any]]) -> None:
        atomic_write(self._sources_path, json.dumps(splits, indent=2) + "\n")

    def read_sources(self) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self._sources_path.read_bytes())
        return []

    def record_ancestry(self, ancestors: list[dict[str, Any]]) -> None:
        atomic_write(self._ancestry_path, json.dumps(ancestors, indent=2) + "\n")

    def read_ancestry(self) -> list[dict[str, Any]]:
        try:
            return json.loads(self._ancestry_path.read_bytes())
        except FileNotFoundError, ValueError:
            raise UserError(f"{self._ancestry_path} is missing or damaged. Copy the run again.") from None

    def read_status(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return json.loads(self.status_path.read_bytes()) | {}  # JSON that is no object fails here.
        return {}

    def status(self) -> Status | None:
        return self.read_status().get("status")

    def write_status(self, status: Status, **details: Any) -> None:
        """A watchdog's thread may report a failure while the loop still runs."""
        with self._status_lock:
            if not (self._has_failed and status == "running"):
                self._has_failed = status == "failed"
                atomic_write(self.status_path, json.dumps({"status": status, **details}, indent=2) + "\n")

    def read_vocabulary(self) -> Vocabulary:
        try:
            return Vocabulary.from_json(self.vocabulary_path.read_text(encoding="utf-8"))
        except FileNotFoundError, ValueError, KeyError, TypeError:
            raise UserError(f"{self.vocabulary_path} is missing or damaged. Copy the run again.") from None
