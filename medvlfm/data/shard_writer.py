"""Writes one split as WebDataset tars, with the offsets that give random access to them."""

import hashlib
import json
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import webdataset

from medvlfm.data.shards import OFFSETS, ShardEntry, SplitEntry


@dataclass(frozen=True)
class Record:
    image: bytes
    extension: str
    caption: str
    metadata: dict[str, Any]


def write_split(folder: Path, name: str, records: Iterable[Record], shard_size: int) -> SplitEntry:
    content = hashlib.sha256()
    shards: list[ShardEntry] = []
    offsets = [np.empty(0, OFFSETS)]
    numbered = enumerate(records)
    for first in numbered:
        path = folder / f"{name}-{len(shards):06d}.tar"
        rows = _write_shard(path, name, chain([first], islice(numbered, shard_size - 1)), content)
        rows["shard"] = len(shards)
        offsets.append(rows)
        shards.append(ShardEntry(file=path.name, size=path.stat().st_size, samples=len(rows)))
    table = np.concatenate(offsets)
    offsets_name = f"{name}.offsets.npy"
    if shards:
        np.save(folder / offsets_name, table)
    return SplitEntry(
        samples=len(table), content_sha256=content.hexdigest(), offsets=offsets_name, shards=shards
    )


def _write_shard(path: Path, split: str, records: Iterator[tuple[int, Record]], content: Any) -> np.ndarray:
    checksums: list[dict[str, int]] = []
    with (
        path.open("wb", buffering=2**22) as file,
        webdataset.TarWriter(file, encoder=False, mtime=0) as writer,
    ):
        for number, record in records:
            # WebDataset ends a key at its first dot, so an ID cannot serve as one.
            key = f"{split}-{number:09d}"
            members = {  # In the order IMAGE, CAPTION, METADATA.
                record.extension: record.image,
                "txt": record.caption.encode(),
                "json": json.dumps(record.metadata, sort_keys=True).encode(),
            }
            writer.write({"__key__": key, **members})
            checksums.append({f"{key}.{extension}": zlib.crc32(data) for extension, data in members.items()})
            # The metadata holds the hash of the pixels.
            content.update(json.dumps([record.caption, record.metadata], sort_keys=True).encode())
    with tarfile.open(path) as tar:
        places = {member.name: member for member in tar}
    return np.array(
        [
            (0, [places[n].offset_data for n in sample], [places[n].size for n in sample], [*sample.values()])
            for sample in checksums
        ],
        OFFSETS,
    )
