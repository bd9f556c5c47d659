"""The files of a run folder."""

import errno
import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from medvlfm.checkpoints.files import PARTIAL, write_whole
from medvlfm.checkpoints.store import Checkpoint, CheckpointStore
from medvlfm.config import Recipe
from medvlfm.errors import UserError
from medvlfm.models.vocabulary import Vocabulary
from medvlfm.recipes import changes_to_result, dump_recipe, load_recipe

LOCK_NAME = ".lock"


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recipe_path = folder / "recipe.yaml"
        self.log_path = folder / "log.jsonl"
        self.validation_path = folder / "validation.jsonl"
        self.tensorboard_path = folder / "tensorboard"
        self.checkpoints = CheckpointStore(folder / "checkpoints")
        self._vocabulary_path = folder / "vocabulary.json"
        self._status_path = folder / "status.json"

    @contextmanager
    def claimed(self, recipe: Recipe) -> Iterator[None]:
        """Holds the folder for one job. The lock dies with its process, so a killed job blocks nothing."""
        self._check_is_own(recipe)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / LOCK_NAME).open("w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):  # Other codes: a file system without locks.
                    raise UserError(
                        f"Another job is training in {self.folder}. Stop it, or choose another --out."
                    ) from None
            yield

    def _check_is_own(self, recipe: Recipe) -> None:
        if self._status_path.is_file() and self.recipe_path.is_file():
            if changes := changes_to_result(load_recipe(self.recipe_path), recipe):
                raise UserError(
                    f"{self.folder} holds another run: {'; '.join(changes)}. "
                    "Choose another --out, or repeat that run's settings to resume it."
                )
            return
        # A job killed while it started leaves these.
        leftovers = {LOCK_NAME, self._status_path.name}
        if self.folder.is_file() or any(
            path.name not in leftovers and path.suffix != PARTIAL for path in self.folder.glob("*")
        ):
            raise UserError(f"{self.folder} exists and is not a run. Choose a new or empty folder for --out.")

    def record(self, recipe: Recipe, vocabulary: Vocabulary) -> None:
        write_whole(self.recipe_path, dump_recipe(recipe))
        write_whole(self._vocabulary_path, vocabulary.to_json())

    def write_status(
        self, status: Literal["running", "stopped", "failed", "finished"], **details: Any
    ) -> None:
        write_whole(self._status_path, json.dumps({"status": status, **details}, indent=2) + "\n")

    def read_vocabulary(self) -> Vocabulary:
        try:
            return Vocabulary.from_json(self._vocabulary_path.read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError, KeyError):
            raise UserError(f"{self._vocabulary_path} is missing or damaged. Copy the run again.") from None


def find_checkpoint(model: str | Path) -> tuple[Run, Checkpoint]:
    """`RUN@last`, `RUN@STEP`, or `RUN`: its best checkpoint, which is its last before any validation."""
    folder, which = Path(model), "best"
    if "@" in str(model) and not folder.exists():
        name, _, which = str(model).rpartition("@")
        folder = Path(name)
    run = Run(folder)
    if not run.recipe_path.is_file():
        cause = "has no recipe.yaml" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {cause}. Give the folder that `medvlfm train --out RUN` wrote.")
    if which.isdecimal():
        return run, run.checkpoints.open(int(which))
    if which not in ("best", "last"):
        raise UserError(f"{model}: {which} names no checkpoint. Write RUN, RUN@last or RUN@STEP.")
    if (last := run.checkpoints.last()) is None:
        raise UserError(f"{folder} has no checkpoint yet. Let it train until its first save.")
    best = last.manifest.best
    return run, run.checkpoints.open(best.step) if best and which == "best" else last
