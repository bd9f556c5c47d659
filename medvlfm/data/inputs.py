"""Lists the images that a user points at: files, folder trees and shards."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from medvlfm.data.dataset import TAR_ENDINGS, open_dataset
from medvlfm.data.files import File, files_below
from medvlfm.data.images import EXTENSIONS, decode_image, without_extension
from medvlfm.data.locations import Location
from medvlfm.data.shards import Split
from medvlfm.errors import UserError
from medvlfm.runtime.ranks import Ranks


class FileInput(NamedTuple):
    id: str
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def load(self) -> Image.Image:
        return decode_image(self._read(), str(self.path))[0]

    def fingerprint(self) -> str:
        return hashlib.sha256(self._read()).hexdigest()

    def stamp(self) -> str:
        """It changes with the file, and takes no reading."""
        return "{}-{}".format(*File(self.path.name, self.path.parent).stamp())

    def _read(self) -> bytes:
        return File(self.path.name, self.path.parent).read()


class ShardInput(NamedTuple):
    split: Split
    number: int

    def __str__(self) -> str:
        return f"a sample of the split {self.split.name}"

    @property
    def id(self) -> str:
        return self.split.id(self.number)

    def load(self) -> Image.Image:
        return self.split.image(self.number)

    def fingerprint(self) -> str:
        return f"{self.split.content_sha256} {self.number}"

    def stamp(self) -> str:
        return self.split.content_sha256


Input = FileInput | ShardInput


def split_inputs(split: Split) -> list[Input]:
    return [ShardInput(split, number) for number in range(len(split))]


def find_inputs(paths: Sequence[str | Path], split: str | None = None) -> list[Input]:
    """Of shards, only `split` if it is given."""
    by_id: dict[str, Input] = {}
    for path in paths:
        found = list(_inputs_at(location := Location.of(path), split))
        if not found:
            raise UserError(
                f"{location} holds no images. Unless they are DICOM, their names must end in "
                f"{' '.join(sorted(EXTENSIONS))}."
            )
        for image in found:
            if (other := by_id.setdefault(image.id, image)) != image:
                raise UserError(
                    f"{other} and {image} would both get the ID {image.id}. "
                    "Rename one, or name one of their folders, or one --split."
                )
    return list(by_id.values())


def _inputs_at(location: Location, split: str | None) -> Iterator[Input]:
    path = Path(location.text)
    names = [file.name for file in files_below(path) if file.is_image] if path.is_dir() else []
    has_tars = not names and any(any(path.glob(pattern)) for pattern in ("*.tar", "*/*.tar"))
    if location.is_remote or path.name.endswith(TAR_ENDINGS) or has_tars:
        dataset = open_dataset(location.text, Ranks())
        for name in [split] if split else dataset.openers:
            yield from split_inputs(dataset.split(name))
    elif split and path.exists():
        raise UserError(f"--split is for shards, and {path} holds none. Name that split's folder instead.")
    elif path.is_dir():
        yield from (FileInput(without_extension(name), path / name) for name in names)
    elif path.exists():
        yield FileInput(without_extension(path.name), path)
    else:
        raise UserError(f"{path} does not exist. Give an image, a folder of images, or shards.")
