"""Keeps an evaluation's captions as they are made, so that the same command continues."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from medvlfm.cache import cache_folder
from medvlfm.checkpoints.run import Run
from medvlfm.runtime.ranks import Ranks


def evaluation_folder(run: Run, name: str) -> Path:
    """In the run, or in the cache if the run is someone else's."""
    home = run.evaluations_path
    writable = os.access(home if home.exists() else run.folder, os.W_OK)
    return (home if writable else cache_folder("evaluations")) / name


class Journal:
    """Captions by their image's number. All ranks must open it."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._path = folder / f".captions-{ranks.rank}.jsonl"
        seen: dict[int, str] = {}
        with ranks.together():
            folder.mkdir(parents=True, exist_ok=True)
            for path in folder.glob(".captions-*.jsonl") if ranks.local_rank == 0 else ():
                for line in path.read_bytes().splitlines():
                    with suppress(ValueError):  # A killed job may leave half a line.
                        seen.update(json.loads(line))
        self.captions = {number: text for share in ranks.gather(seen) for number, text in share.items()}

    def add(self, captions: Iterable[tuple[int, str]]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(list(captions)))
