"""Lists the images that a user points at: files, folder trees and shards."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from medvlfm.data.dataset import TAR_ENDINGS, open_dataset
from medvlfm.data.images import EXTENSIONS, check_file_size, decode_image, is_image_name, without_extension
from medvlfm.data.locations import Location
from medvlfm.data.shards import Split
from medvlfm.errors import BadSample, UserError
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

    def _read(self) -> bytes:
        try:
            check_file_size(self.path.stat().st_size, str(self.path))
            return self.path.read_bytes()
        except OSError as error:
            raise BadSample(f"{self.path} cannot be read ({error.strerror}). Check the file.") from None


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


Input = FileInput | ShardInput


def split_inputs(split: Split) -> list[Input]:
    return [ShardInput(split, number) for number in range(len(split))]


def find_inputs(paths: Sequence[str | Path]) -> list[Input]:
    by_id: dict[str, Input] = {}
    for path in paths:
        found = list(_inputs_at(location := Location.of(path)))
        if not found:
            raise UserError(
                f"{location} holds no images. Their names must end in {' '.join(sorted(EXTENSIONS))}."
            )
        for image in found:
            if (other := by_id.setdefault(image.id, image)) != image:
                raise UserError(
                    f"{other} and {image} would both get the ID {image.id}. "
                    "Rename one, or name only one of their folders or splits."
                )
    return list(by_id.values())


def _inputs_at(location: Location) -> Iterator[Input]:
    path = Path(location.text)
    names = sorted(filter(is_image_name, _files_below(path))) if path.is_dir() else []
    has_tars = not names and any(any(path.glob(pattern)) for pattern in ("*.tar", "*/*.tar"))
    if location.is_remote or path.name.endswith(TAR_ENDINGS) or has_tars:
        dataset = open_dataset(location.text, Ranks())
        for name in dataset.openers:
            yield from split_inputs(dataset.split(name))
    elif path.is_dir():
        yield from (FileInput(without_extension(name), path / name) for name in names)
    elif path.exists():
        yield FileInput(without_extension(path.name), path)
    else:
        raise UserError(f"{path} does not exist. Give an image, a folder of images, or shards.")


def _files_below(top: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Follows linked folders, which data sets are often made of, but not around a circle."""
    if (real := top.resolve()) not in above:
        for entry in os.scandir(top):
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in _files_below(Path(entry), above | {real}))
            else:
                yield entry.name
