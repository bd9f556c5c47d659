"""Turns a downloaded data set into shards."""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from medvlfm.console import progress, say
from medvlfm.data.images import decode_image, pixel_hash
from medvlfm.data.rocov2 import Entry, find_splits
from medvlfm.data.shard_writer import Record, write_split
from medvlfm.data.shards import FORMAT_VERSION, INDEX_NAME, Index
from medvlfm.errors import UserError
from medvlfm.runtime.ranks import Ranks

DRAFT_NAME = ".medvlfm-partial"
REJECTED_NAME = "rejected.jsonl"
MOST_REJECTIONS_SHOWN = 10


@dataclass(frozen=True)
class Rejection:
    split: str
    id: str
    origin: str
    reason: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}"


def prepare(source: Path, out: Path, shard_size: int = 1000) -> Index:
    if not source.exists():
        raise UserError(f"{source} does not exist. Give the folder or zip file of the ROCOv2 download.")
    with _filling(out) as draft:
        with ExitStack() as resources:
            index, rejected = _write_splits(find_splits(source, draft, resources), draft, shard_size)
        if not index.splits:
            cause = f"The first problem is at {rejected[0]}" if rejected else "Its tables have no rows."
            raise UserError(f"{source} has no usable sample. {cause}")
        (draft / REJECTED_NAME).write_text("".join(json.dumps(asdict(row)) + "\n" for row in rejected))
        (draft / INDEX_NAME).write_text(index.model_dump_json(indent=2), encoding="utf-8")
    for row in rejected[:MOST_REJECTIONS_SHOWN]:
        say(f"Left out {row}")
    counts = ", ".join(f"{split.samples:,} {name}" for name, split in index.splits.items())
    say(f"Wrote {counts} samples to {out}.")
    if rejected:
        say(f"{len(rejected):,} left out; {out / REJECTED_NAME} gives the reason for each.")
    return index


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """Yields a draft folder, whose files move into `out` on success. `out` itself may be a mount point."""
    draft, existed = out / DRAFT_NAME, out.exists()
    if out.is_file() or any(path.name not in (DRAFT_NAME, "lost+found") for path in out.glob("*")):
        raise UserError(
            f"{out} already exists and is not an empty folder. Choose another --out, or delete it."
        )
    shutil.rmtree(draft, ignore_errors=True)  # A killed attempt leaves one.
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in sorted(draft.iterdir(), key=lambda path: path.name == INDEX_NAME):
            path.rename(out / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if not existed and not any(out.iterdir()):
            out.rmdir()


def _write_splits(
    splits: dict[str, list[Entry]], folder: Path, shard_size: int
) -> tuple[Index, list[Rejection]]:
    rejected: list[Rejection] = []

    def accepted(split: str, advance: Callable[[], None]) -> Iterator[Record]:
        for entry, outcome in zip(splits[split], _check_in_parallel(splits[split]), strict=True):
            advance()
            if isinstance(outcome, Record):
                yield outcome
            else:
                rejected.append(Rejection(split, entry.id, entry.origin, outcome))

    with progress("Preparing", sum(map(len, splits.values()))) as advance:
        written = {name: write_split(folder, name, accepted(name, advance), shard_size) for name in splits}
    filled = {name: split for name, split in written.items() if split.samples}
    return Index(format_version=FORMAT_VERSION, splits=filled), rejected


def _check_in_parallel(entries: list[Entry]) -> Iterator[Record | str]:
    """In order, with few images in memory. Decoding and hashing release the GIL, so threads suffice."""
    threads = min(Ranks().cores, 16)
    pending: deque[Future[Record | str]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for entry in entries:
            pending.append(pool.submit(_check, entry))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _check(entry: Entry) -> Record | str:
    """The entry's record, or the reason why it has none."""
    if entry.image is None:
        return str(entry.problem)
    try:
        data = entry.image.read()
        image, extension = decode_image(data, str(entry.image))
    except UserError as error:
        return str(error)
    metadata = {
        "id": entry.id,
        "concepts": entry.concepts,
        "manual_concepts": entry.manual_concepts,
        "group": entry.group,
        "pixel_sha256": pixel_hash(image),
    }
    return Record(data, extension, entry.caption, metadata)
