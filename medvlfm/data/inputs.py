"""Lists the images that a user points at: files, folder trees and shards."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from medvlfm.data.images import EXTENSIONS, check_file_size, decode_image, is_image_name, without_extension
from medvlfm.data.shards import INDEX_NAME, Sample, Split, read_index
from medvlfm.errors import UserError


class FileInput(NamedTuple):
    id: str
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def load(self) -> Sample:
        return Sample(self.id, decode_image(self._read(), str(self.path))[0])

    def fingerprint(self) -> str:
        return hashlib.sha256(self._read()).hexdigest()

    def _read(self) -> bytes:
        try:
            check_file_size(self.path.stat().st_size, str(self.path))
            return self.path.read_bytes()
        except OSError as error:
            raise UserError(f"{self.path} cannot be read ({error.strerror}). Check the file.") from None


class ShardInput(NamedTuple):
    split: Split
    number: int

    def __str__(self) -> str:
        return f"a sample in {self.split.folder}"

    @property
    def id(self) -> str:
        return self.split.metadata(self.number)["id"]

    def load(self) -> Sample:
        return self.split[self.number]

    def fingerprint(self) -> str:
        return self.split.metadata(self.number)["pixel_sha256"]


Input = FileInput | ShardInput


def split_inputs(split: Split) -> list[Input]:
    return [ShardInput(split, number) for number in range(len(split))]


def find_inputs(paths: Sequence[Path]) -> list[Input]:
    by_id: dict[str, Input] = {}
    for path in paths:
        found = list(_inputs_at(path))
        if not found:
            raise UserError(
                f"{path} holds no images. Their names must end in {' '.join(sorted(EXTENSIONS))}."
            )
        for image in found:
            if (other := by_id.setdefault(image.id, image)) != image:
                raise UserError(
                    f"{other} and {image} would both get the ID {image.id}. "
                    "Rename one, or caption them separately."
                )
    return list(by_id.values())


def _inputs_at(path: Path) -> Iterator[Input]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give an image, a folder of images, or shards.")
    if (path / INDEX_NAME).is_file() and any(path.glob("*.tar")):
        for entry in read_index(path).splits.values():
            yield from split_inputs(Split(path, entry))
    elif path.is_dir():
        for name in sorted(_files_below(path)):
            if is_image_name(name):
                yield FileInput(without_extension(name), path / name)
    elif path.suffix == ".tar":
        for entry in read_index(path.parent).splits.values():
            if any(shard.file == path.name for shard in entry.shards):
                split = Split(path.parent, entry)
                yield from (ShardInput(split, number) for number in split.numbers_in(path.name))
    else:
        yield FileInput(without_extension(path.name), path)


def _files_below(top: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Follows linked folders, which data sets are often made of, but not around a circle."""
    if (real := top.resolve()) not in above:
        for entry in os.scandir(top):
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in _files_below(Path(entry), above | {real}))
            else:
                yield entry.name
