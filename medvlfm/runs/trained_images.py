"""Hashes of the images and prompts that a model or its ancestors trained on, so that none is scored."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from medvlfm.data.sample import Sample, normalize_question
from medvlfm.utils.atomic import atomic_write, fsync

DIGITS = 32
DESCRIPTION_WORDS = 15
# In place of a hash: some of the model's training left no record.
UNKNOWN = "unknown"


def image_record(pixel_hash: str) -> str:
    return pixel_hash[:DIGITS]


def question_records(pixel_hash: str, sample: Sample) -> list[str]:
    """Of the image with the prompt, and with each answer so long that it is a caption under any prompt."""
    descriptions = [text for text in sample.targets if len(text.split()) >= DESCRIPTION_WORDS]
    texts = map(normalize_question, (sample.prompt, *descriptions))
    keys = (f"{image_record(pixel_hash)} {text}".encode(errors="replace") for text in texts)
    return [hashlib.sha256(key).hexdigest()[:DIGITS] for key in keys]


class TrainedImages:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self) -> set[str]:
        if not self.folder.is_dir():
            return {UNKNOWN}
        return {word for path in self.folder.glob("*.txt") for word in path.read_text().split()}

    def begin(self, inherited: Iterable[str]) -> None:
        self.folder.mkdir(exist_ok=True)
        atomic_write(self.folder / "inherited.txt", "\n".join(sorted(inherited)))

    def add(self, samples: Iterable[Sample], rank: int) -> None:
        words = [
            word
            for sample in samples
            for pixels in sample.pixel_hashes
            for word in (image_record(pixels), *(question_records(pixels, sample) if sample.prompt else ()))
        ]
        if words and self.folder.is_dir():
            with self._path(rank).open("a") as file:
                file.write("\n" + " ".join(words))  # A killed job may have left half a line.

    def flush(self, rank: int) -> None:
        if self._path(rank).exists():
            fsync(self._path(rank))

    def _path(self, rank: int) -> Path:
        return self.folder / f"rank-{rank:05d}.txt"
