"""The shard format, and random access to it. data_shards/README.md describes the files."""

import json
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from medvlfm.data.images import decode_image
from medvlfm.errors import UserError, suggest

FORMAT_VERSION = 1
INDEX_NAME = "index.json"
IMAGE, CAPTION, METADATA = range(3)
OFFSETS = np.dtype([("shard", "<u4"), ("offset", "<u8", 3), ("size", "<u4", 3), ("crc32", "<u4", 3)])
REMEDY = "Copy it again, or run `medvlfm prepare` into a new folder."

FileName = Annotated[str, Field(pattern=r"^[^/\\]+$")]


class ShardEntry(BaseModel):
    file: FileName
    size: int
    samples: int


class SplitEntry(BaseModel):
    samples: int
    content_sha256: str
    offsets: FileName
    shards: list[ShardEntry]


class Index(BaseModel):
    format_version: int
    splits: dict[str, SplitEntry]


@dataclass(frozen=True)
class Sample:
    id: str
    image: Image.Image
    caption: str | None = None


class Split:
    """One split's samples by number. Each read is checked against its checksum."""

    def __init__(self, folder: Path, entry: SplitEntry) -> None:
        self.folder, self.entry = folder, entry
        for shard in entry.shards:
            path = folder / shard.file
            if not path.is_file():
                raise UserError(f"{path} is in the index but does not exist. {REMEDY}")
            if (size := path.stat().st_size) != shard.size:
                cause = "was cut short" if size < shard.size else "has changed"
                raise UserError(f"{path} {cause}: it has {size:,} bytes, not {shard.size:,}. {REMEDY}")
        if self._offsets.dtype != OFFSETS or len(self._offsets) != entry.samples:
            raise UserError(f"{folder / entry.offsets} does not belong to this index. {REMEDY}")

    @cached_property
    def _offsets(self) -> np.ndarray:
        path = self.folder / self.entry.offsets
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{path} cannot be read ({error}). {REMEDY}") from None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the offsets itself instead of receiving a copy.
        return {"folder": self.folder, "entry": self.entry}

    def __len__(self) -> int:
        return self.entry.samples

    def __getitem__(self, number: int) -> Sample:
        name = self.metadata(number)["id"]
        image, _ = decode_image(self._read(number, IMAGE), f"{name} in {self._path(number)}")
        return Sample(name, image, self.caption(number))

    def metadata(self, number: int) -> dict[str, Any]:
        return json.loads(self._read(number, METADATA))

    def caption(self, number: int) -> str:
        return self._read(number, CAPTION).decode()

    def caption_bytes(self, number: int) -> int:
        return int(self._offsets[number]["size"][CAPTION])

    def numbers_in(self, shard_file: str) -> range:
        start = 0
        for shard in self.entry.shards:
            if shard.file == shard_file:
                return range(start, start + shard.samples)
            start += shard.samples
        return range(0)

    def _path(self, number: int) -> Path:
        return self.folder / self.entry.shards[self._offsets[number]["shard"]].file

    def _read(self, number: int, member: int) -> bytes:
        row, path = self._offsets[number], self._path(number)
        with path.open("rb", buffering=0) as file:
            file.seek(row["offset"][member])
            data = file.read(row["size"][member])
        if zlib.crc32(data) != row["crc32"][member]:
            raise UserError(f"{path} is damaged: sample {number} fails its checksum. {REMEDY}")
        return data


def read_index(folder: Path) -> Index:
    path = folder / INDEX_NAME
    if not path.is_file():
        cause = f"has no {INDEX_NAME}" if folder.is_dir() else "is not a folder"
        raise UserError(
            f"{folder} {cause}. Give the folder that `medvlfm prepare SOURCE --out SHARDS` wrote."
        )
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format {fields['format_version']}. Upgrade medvlfm.")
        return Index.model_validate(fields)
    except (ValueError, KeyError, TypeError, ValidationError):
        raise UserError(f"{path} is damaged, or is not a medvlfm index. {REMEDY}") from None


def open_split(folder: Path, name: str) -> Split:
    splits = read_index(folder).splits
    if name not in splits:
        raise UserError(f"{folder} has no split named {name}. {suggest(name, splits)}")
    return Split(folder, splits[name])
