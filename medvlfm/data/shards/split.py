"""One split of shards, as a map-style dataset of samples. Each read is checked against its checksum."""

import json
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BytesIO
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from medvlfm.data.images.decode import decode_image
from medvlfm.data.images.limits import MAX_BYTES
from medvlfm.data.sample import BadSamples, Sample, sample_key
from medvlfm.data.shards.format import (
    CAPTION,
    IMAGE_OFFSETS,
    METADATA,
    OFFSETS,
    OFFSETS_1,
    REMEDY,
    VERSION_KEY,
    SplitInfo,
    Tables,
)
from medvlfm.data.shards.locations import Location, ShardFile
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import BadSample, UserError

# The remote shards whose cached copy has been replaced once, because it failed a checksum.
_fetched_again: set[ShardFile] = set()


class _Member(NamedTuple):
    """One file within a tar."""

    file: ShardFile
    offset: int
    size: int
    crc32: int

    def read(self, name: str) -> bytes:
        with self.file.open() as stream:
            stream.seek(min(self.offset, self.file.size))
            data = stream.read(min(self.size, MAX_BYTES))
        if zlib.crc32(data) == self.crc32:
            return data
        if self.file.location.is_remote and self.file not in _fetched_again:
            _fetched_again.add(self.file)
            self.file.drop_copy()
            return self.read(name)
        raise BadSample(f"{name} in {self.file.location} is damaged: it fails its checksum. {REMEDY}")


@dataclass(frozen=True, slots=True)
class ShardImage:
    """Equal for all samples that share one stored image."""

    member: _Member
    # Of the sample that asked for it, for messages.
    id: str = field(compare=False)
    split_sha256: str
    # The sample that it is stored with, and its position there.
    number: int
    position: int

    def __str__(self) -> str:
        return f"{self.id} in {self.member.file.location}"

    def load(self) -> Image.Image:
        if not (data := self.member.read(self.id)):
            raise BadSample(f"{self} has no image. Add one of the same name.")
        return decode_image(data, str(self))[0]

    def fingerprint(self) -> str:
        return f"{self.split_sha256} {self.number}" + (f".{self.position}" if self.position else "")

    def stamp(self) -> str:
        return f"{self.split_sha256} {self.member.size} {self.member.crc32}"


class Split:
    # What `--data` would have to name to open it again, unless that is on a server.
    local_path: str | None = None

    def __init__(
        self,
        name: str,
        files: Sequence[ShardFile],
        shard_sizes: list[int],
        tables: Tables,
        content_sha256: str,
        ids: np.ndarray | None = None,
    ) -> None:
        """`ids` is for other tools' shards, whose samples need not carry theirs."""
        self.name, self.files, self.shard_sizes = name, files, shard_sizes
        self.content_sha256, (self._offsets, self._image_offsets), self._ids = content_sha256, tables, ids
        self._ends = list(accumulate(shard_sizes))

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> Sample:
        """It raises BadSample. The image is not read until it is loaded."""
        return self.read(number, with_target=self.has_captions)

    def read(self, number: int, *, with_target: bool) -> Sample:
        metadata = self._metadata(number)
        name = metadata["id"] if self._ids is None else self._ids[number].decode()
        concepts, manual = _strings(metadata.get("concepts")), _strings(metadata.get("manual_concepts"))
        group, pixels = metadata.get("group"), metadata.get("pixel_sha256")
        ours = metadata if VERSION_KEY in metadata else {}
        targets = (ours.get("captions") or [self._caption(number, name, metadata)]) if with_target else ()
        return Sample(
            id=name,
            images=self._images(number, name),
            targets=tuple(targets),
            prompt=ours.get("prompt", ""),
            labels=concepts or manual,
            manual_labels=manual or (),
            group=None if group in (None, "") else str(group),
            pixel_hashes=tuple(ours.get("pixel_hashes") or ([str(pixels)] if pixels else [])),
            columns=ours.get("columns", {}),
            split=self.name,
            number=number,
        )

    def read_all(self, ranks: Ranks) -> tuple[list[Sample], BadSamples]:
        """On every rank, each of which reads a share."""
        sound, bad = [], {}
        with ranks.sharing_errors():
            for number in np.array_split(range(len(self)), ranks.world_size)[ranks.rank].tolist():
                try:
                    sound.append(self[number])
                except BadSample as error:
                    bad[sample_key(self.name, number)] = str(error)
        shares = ranks.all_gather((sound, bad))
        # Another machine may have the shards under another path.
        samples = [replace(s, images=self._images(s.number, s.id)) for share, _ in shares for s in share]
        return samples, {key: why for _, share in shares for key, why in share.items()}

    @cached_property
    def has_captions(self) -> bool:
        return self._ids is not None or bool(self.caption_bytes.any())

    @property
    def caption_bytes(self) -> np.ndarray:
        """Of all of each sample's references. Like the next three, it comes from the index alone."""
        return self._offsets["caption_bytes"]

    @property
    def prompt_bytes(self) -> np.ndarray:
        return self._offsets["prompt_bytes"]

    @property
    def image_counts(self) -> np.ndarray:
        return self._offsets["images"]

    @property
    def target_counts(self) -> np.ndarray:
        return self._offsets["captions"]

    @property
    def image_owners(self) -> np.ndarray:
        """For each sample, the number of the one that its first image is stored with."""
        return self._image_offsets["sample"][self._image_ends - self.image_counts]

    @cached_property
    def _image_ends(self) -> np.ndarray:
        return self.image_counts.cumsum(dtype=np.int64)

    def _file(self, number: int) -> ShardFile:
        return self.files[bisect_right(self._ends, number)]

    def _member(self, number: int, kind: int) -> _Member:
        row, file = self._offsets[number], self._file(number)
        return _Member(file, int(row["offset"][kind]), int(row["size"][kind]), int(row["crc32"][kind]))

    def _images(self, number: int, name: str) -> tuple[ShardImage, ...]:
        end, file = int(self._image_ends[number]), self._file(number)
        rows = self._image_offsets[end - int(self.image_counts[number]) : end].tolist()
        return tuple(
            ShardImage(_Member(file, offset, size, crc32), name, self.content_sha256, owner, position)
            for offset, size, crc32, owner, position in rows
        )

    def _metadata(self, number: int) -> dict[str, Any]:
        """Other tools' samples may have any JSON, or none."""
        data = self._member(number, METADATA).read(f"Sample {number}")
        with suppress(ValueError, TypeError, RecursionError):
            return json.loads(data) | {}
        return {}

    def _caption(self, number: int, name: str, metadata: dict[str, Any]) -> str:
        member = self._member(number, CAPTION)
        with suppress(ValueError, KeyError, AttributeError):
            if (caption := (member.read(name).decode("utf-8-sig") or metadata["caption"]).strip()).encode():
                return caption
        raise BadSample(
            f"{name} in {member.file.location} has no caption in UTF-8. Add a .txt of the same name."
        )


def _strings(stored: object) -> list[str]:
    return list(map(str, stored)) if isinstance(stored, list) else []


def open_indexed(folder: Location, name: str, entry: SplitInfo) -> Split:
    files = [ShardFile(folder / shard.file, shard.size, entry.content_sha256) for shard in entry.shards]
    for file in () if folder.is_remote else files:  # A remote shard is checked as it arrives.
        if not (path := Path(file.location.text)).is_file():
            raise UserError(f"{path} is in the index but does not exist. {REMEDY}")
        if (size := path.stat().st_size) != file.size:
            cause = "was cut short" if size < file.size else "has changed"
            raise UserError(f"{path} {cause}: it has {size:,} bytes, not {file.size:,}. {REMEDY}")
    sizes = [shard.samples for shard in entry.shards]
    if entry.image_offsets is None:
        tables = Tables.of_single_images(_read_table(folder / entry.offsets, OFFSETS_1, sum(sizes)))
    else:
        samples = _read_table(folder / entry.offsets, OFFSETS, sum(sizes))
        count = int(samples["images"].sum())
        tables = Tables(samples, _read_table(folder / entry.image_offsets, IMAGE_OFFSETS, count))
    return Split(name, files, sizes, tables, entry.content_sha256)


def _read_table(path: Location, dtype: np.dtype, rows: int) -> np.ndarray:
    try:
        if path.is_remote:
            table = np.load(BytesIO(path.read(rows * dtype.itemsize + 4096)), allow_pickle=False)
        else:
            table = np.asarray(np.load(path.text, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read ({error}). {REMEDY}") from None
    if getattr(table, "dtype", None) != dtype or table.shape != (rows,):
        raise UserError(f"{path} does not belong to this index. {REMEDY}")
    return table
