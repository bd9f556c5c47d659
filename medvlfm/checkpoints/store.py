"""Sharded checkpoints. Each rank writes its own slices by name, and any number of ranks can read them."""

import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, StringConstraints
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from medvlfm.checkpoints.files import PARTIAL, flush_to_disk, write_whole
from medvlfm.errors import UserError
from medvlfm.runtime.ranks import Ranks

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"


class Best(BaseModel):
    step: int
    metric: str
    score: float


class Progress(BaseModel):
    """All of a run's state besides tensors. The step fixes the data position, the rate and the dropout."""

    step: int
    validated_step: int = 0
    best: Best | None = None
    frozen: dict[str, str]
    data: str


class RankFile(BaseModel):
    sha256: str
    slices: dict[str, tuple[int, int]]


class Manifest(Progress):
    format_version: int
    shapes: dict[str, list[int]]
    files: dict[Annotated[str, StringConstraints(pattern=r"^rank-\d+\.safetensors$")], RankFile]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST_NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} has the newer format {fields['format_version']}. Upgrade medvlfm.")
            self.manifest = Manifest.model_validate(fields)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise self._damaged(path) from None
        self._slices: dict[str, list[tuple[int, int, Path]]] = defaultdict(list)
        for file, contents in self.manifest.files.items():
            for name, (start, stop) in contents.slices.items():
                self._slices[name].append((start, stop, folder / file))

    def verify(self, ranks: Ranks) -> None:
        """Checks this rank's share of the files."""
        for name, contents in list(self.manifest.files.items())[ranks.rank :: ranks.size]:
            path = self.folder / name
            if not path.is_file() or _sha256(path) != contents.sha256:
                raise self._damaged(path)

    def check_fits(self, frozen: dict[str, str], shapes: dict[str, list[int]]) -> None:
        for key, fingerprint in self.manifest.frozen.items():
            if frozen.get(key) != fingerprint:
                raise UserError(
                    f"{self.folder} was trained with other frozen weights for {key}. "
                    f"Set {key}.name to the original model."
                )
        for name in shapes | self.manifest.shapes:
            if (wanted := shapes.get(name)) != (saved := self.manifest.shapes.get(name)):
                raise UserError(
                    f"{self.folder} holds {name} as {saved}, but the recipe builds it as {wanted}. "
                    "Restore the run's recipe.yaml and vocabulary.json."
                )

    def read(self, kind: str, name: str, start: int, stop: int) -> Tensor:
        """Values `start` to `stop` of a flattened weight, or of one of its optimizer moments."""
        pieces = []
        for first, last, path in sorted(self._slices[name]):
            if first < stop and start < last:
                with safe_open(path, "pt") as file:
                    piece = file.get_slice(f"{kind}/{name}")
                    pieces.append(piece[max(start, first) - first : min(stop, last) - first])
        return torch.cat(pieces)

    def weight(self, name: str) -> Tensor:
        shape = torch.Size(self.manifest.shapes[name])
        return self.read("weight", name, 0, shape.numel()).view(shape)

    def _damaged(self, path: Path) -> UserError:
        return UserError(
            f"{path} is missing or damaged. Copy it again, "
            f"or delete {self.folder} to use an earlier checkpoint."
        )


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def open(self, step: int) -> Checkpoint:
        if step not in (steps := self.steps()):
            raise UserError(f"{self.folder} has no step {step}. Choose from: {', '.join(map(str, steps))}.")
        return Checkpoint(self._path(step))

    def last(self) -> Checkpoint | None:
        return self.open(steps[-1]) if (steps := self.steps()) else None

    def save(
        self,
        progress: Progress,
        state: Mapping[str, Iterable[tuple[str, int, Tensor]]],
        shapes: dict[str, list[int]],
        ranks: Ranks,
    ) -> None:
        """`state` has this rank's slices of each kind. The folder gets its name once all ranks are done."""
        final = self._path(progress.step)
        draft = final.with_name(final.name + PARTIAL)
        path = draft / f"rank-{ranks.rank:05d}.safetensors"
        with ranks.together():
            tensors, slices = {}, {}
            for kind, pieces in state.items():
                for name, start, values in pieces:
                    tensors[f"{kind}/{name}"] = values.cpu()
                    slices[name] = (start, start + len(values))
            draft.mkdir(parents=True, exist_ok=True)
            try:
                save_file(tensors, path)
            except SafetensorError as error:
                raise UserError(f"{path} cannot be written ({error}). Free some space and resume.") from None
            flush_to_disk(path)
            written = (path.name, RankFile(sha256=_sha256(path), slices=slices))
        files = dict(ranks.gather(written))

        def publish() -> None:
            manifest = Manifest(**dict(progress), format_version=FORMAT_VERSION, shapes=shapes, files=files)
            write_whole(draft / MANIFEST_NAME, manifest.model_dump_json())
            draft.rename(final)
            flush_to_disk(self.folder)

        ranks.on_first(publish)

    def amend(self, progress: Progress) -> None:
        """Adds the outcome of validation to that step's checkpoint."""
        manifest = self.open(progress.step).manifest.model_copy(update=dict(progress))
        write_whole(self._path(progress.step) / MANIFEST_NAME, manifest.model_dump_json())

    def prune(self, keep_last: int, best: Best | None) -> None:
        for step in self.steps()[:-keep_last]:
            if best is None or step != best.step:
                # Renamed first, so that a half-deleted folder never passes for a checkpoint.
                self._path(step).rename(self._path(step).with_suffix(PARTIAL))
        self.remove_drafts()

    def remove_drafts(self) -> None:
        for draft in self.folder.glob(f"step-*{PARTIAL}"):
            shutil.rmtree(draft)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"
