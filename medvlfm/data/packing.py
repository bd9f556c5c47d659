"""Turns one split's entries into shards. A shard that an interrupted attempt finished is kept."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medvlfm.cache import digest, read_entry, write_entry
from medvlfm.data.images import decode_image, pixel_hash
from medvlfm.data.layouts.entries import Entry
from medvlfm.data.scrubbing import scrubbed
from medvlfm.data.shard_writer import Record, write_shard
from medvlfm.data.shards import OFFSETS, ShardEntry, SplitEntry
from medvlfm.errors import UserError
from medvlfm.runtime.ranks import Ranks

MOST_THREADS, IMAGES_A_TASK = 16, 4


class Outcome(NamedTuple):
    """An entry's pixel hash, or the reason why it is left out."""

    pixels: str | None
    problem: str | None


def pack_split(
    folder: Path, name: str, entries: Sequence[Entry], shard_size: int, advance: Callable[[int], None]
) -> tuple[SplitEntry, list[Outcome]]:
    outcomes: list[Outcome] = []
    shards: list[ShardEntry] = []
    offsets, fresh = [np.empty(0, OFFSETS)], None

    def accepted(checked: Iterator[Record | str]) -> Iterator[Record]:
        for result in checked:
            advance(1)
            if isinstance(result, str):
                outcomes.append(Outcome(None, result))
            else:
                outcomes.append(Outcome(result.metadata["pixel_sha256"], None))
                yield result

    while (start := len(outcomes)) < len(entries):
        path, first = folder / f"{name}-{len(shards):06d}.tar", sum(shard.samples for shard in shards)
        note = path.with_suffix(".done")
        if fresh is None and (kept := _finished(path, note, entries, start, shard_size)):
            rows, done = kept
            outcomes += done
            advance(len(done))
        else:
            note.unlink(missing_ok=True)
            fresh = fresh or accepted(_check_in_parallel(entries[start:]))
            rows = write_shard(path, name, first, islice(fresh, shard_size))
            taken = [
                _identity(entries[start : len(outcomes)], shard_size),
                outcomes[start:],
                rows.tobytes().hex(),
            ]
            write_entry(note, json.dumps(taken).encode())
        if len(rows):
            rows["shard"] = len(shards)
            offsets.append(rows)
            shards.append(ShardEntry(file=path.name, size=path.stat().st_size, samples=len(rows)))
    table, content = np.concatenate(offsets), hashlib.sha256()
    for entry, outcome in zip(entries, outcomes, strict=True):
        if outcome.pixels:
            content.update(
                json.dumps([entry.caption, _metadata(entry, outcome.pixels)], sort_keys=True).encode()
            )
    np.save(folder / (offsets_name := f"{name}.offsets.npy"), table)
    return SplitEntry(
        samples=len(table), content_sha256=content.hexdigest(), offsets=offsets_name, shards=shards
    ), outcomes


def _identity(entries: Sequence[Entry], shard_size: int) -> str:
    inputs = [(_metadata(e, ""), e.caption, e.problem, e.image and e.image.stamp()) for e in entries]
    return digest([version("medvlfm"), shard_size, inputs])


def _finished(
    path: Path, note: Path, entries: Sequence[Entry], start: int, shard_size: int
) -> tuple[np.ndarray, list[Outcome]] | None:
    if not path.is_file() or (stored := read_entry(note)) is None:
        return None
    identity, outcomes, table = json.loads(stored)
    rows, stop = np.frombuffer(bytearray.fromhex(table), OFFSETS), start + len(outcomes)
    if identity != _identity(entries[start:stop], shard_size) or (
        len(rows) < shard_size and stop < len(entries)
    ):
        return None
    return rows, [Outcome(*outcome) for outcome in outcomes]


def _check_in_parallel(entries: Sequence[Entry]) -> Iterator[Record | str]:
    """In order, with few images in memory. Decoding and hashing release the GIL, so threads suffice."""
    threads = min(Ranks().cores, MOST_THREADS)
    pending: deque[Future[list[Record | str]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(entries), IMAGES_A_TASK):
            pending.append(pool.submit(list, map(_check, entries[start : start + IMAGES_A_TASK])))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _check(entry: Entry) -> Record | str:
    """The entry's record, or the reason why it has none."""
    if entry.problem or entry.image is None:
        return str(entry.problem)
    try:
        data = entry.image.read()
        image, format_name = decode_image(data, str(entry.image))
    except UserError as error:
        return str(error)
    return Record(*scrubbed(data, image, format_name), entry.caption, _metadata(entry, pixel_hash(image)))


def _metadata(entry: Entry, pixels: str) -> dict[str, object]:
    return {
        "id": entry.id,
        "concepts": entry.concepts,
        "manual_concepts": entry.manual_concepts,
        "group": entry.patient or entry.article,
        "pixel_sha256": pixels,
    }
