"""The frozen towers' output for each image, kept on disk."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from medvlfm.data.sample import ImageSource
from medvlfm.errors import UserError
from medvlfm.utils.cache import GIB, digest, read_checksummed, write_checksummed

# Checkpoints need room too.
MAX_OF_FREE_SPACE, UNASKED_OF_FREE_SPACE = 0.8, 0.5


class CachedImage(NamedTuple):
    # [tokens, width] for each tower.
    features: list[Tensor]
    # Its height and width, as resized.
    shape: tuple[int, int]


def cache_key(image: ImageSource) -> str:
    """A split's fingerprint alone is also that of its copy in grey."""
    return f"{image.fingerprint()} {image.stamp()}"


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.absolute().parents)))).free


@dataclass(frozen=True)
class FeatureCache:
    folder: Path
    dtype: torch.dtype
    # It takes no further features once the disk has only so many bytes left.
    keep_free: float = 0

    @classmethod
    def of_unknown_size(cls, folder: Path, dtype: torch.dtype) -> FeatureCache:
        return cls(folder, dtype, (1 - UNASKED_OF_FREE_SPACE) * _free_bytes(folder))

    def begin(self, made_by: object, *, resumed: bool) -> None:
        """Drops what anything else has made. Only a checkpoint vouches for the towers' weights."""
        note, key = self.folder / "made-by", digest([made_by, str(self.dtype), version("medvlfm")]).encode()
        if not resumed or read_checksummed(note) != key:
            if self.folder.exists():
                self.delete()
            write_checksummed(note, key)

    def has_room(self, size: int, *, asked: bool) -> bool:
        """If the user has `asked` for it, it raises instead of saying no."""
        missing = size - sum(path.stat().st_size for path in self.folder.glob("*/*"))
        free = _free_bytes(self.folder)
        if asked and missing > MAX_OF_FREE_SPACE * free:
            raise UserError(
                f"data.cache_features needs {missing / GIB:.1f} GiB in {self.folder}, which has "
                f"{free / GIB:.1f} free. Put --out on a larger disk, or set that key to false."
            )
        return asked or missing <= UNASKED_OF_FREE_SPACE * free

    def read(self, key: str) -> CachedImage | None:
        if (data := read_checksummed(self._path(key))) is None:
            return None
        tensors = safetensors.torch.load(data)
        height, width = tensors.pop("shape").tolist()
        return CachedImage([tensors[str(tower)] for tower in range(len(tensors))], (height, width))

    def write(
        self, keys: Sequence[str | None], features: Sequence[Tensor], shapes: Sequence[Sequence[int]]
    ) -> None:
        if self.keep_free and _free_bytes(self.folder) < self.keep_free:
            return
        on_cpu = [tower.cpu() for tower in features]
        for at, key in enumerate(keys):
            if key:
                tensors = {str(number): tower[at].contiguous() for number, tower in enumerate(on_cpu)}
                tensors["shape"] = torch.tensor(shapes[at][:2])
                write_checksummed(self._path(key), safetensors.torch.save(tensors))

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, key: str) -> Path:
        name = digest(key)
        return self.folder / name[:2] / f"{name}.{self.dtype}"
