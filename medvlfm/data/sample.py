"""The one type that carries images and what is known about them, from a file or shard to a score."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from PIL import Image

from medvlfm.errors import SharedError

# Why each bad sample is bad, by its key.
BadSamples = dict[str, str]
# The column that every question has: `closed`, `open`, or blank if its source does not say.
ANSWER_TYPE = "answer_type"


class ImageSource(Protocol):
    """Where an image lies. It is small and hashable, so a sample can travel between processes."""

    def __hash__(self) -> int: ...

    def load(self) -> Image.Image:
        """Upright, in mode L or RGB. It raises BadSample."""

    def fingerprint(self) -> str:
        """Equal for equal content, on any machine."""

    def stamp(self) -> str:
        """It changes with the content, and takes no reading."""


@dataclass(frozen=True, slots=True)
class Sample:
    id: str
    # A study's views or a volume's frames, in order.
    images: tuple[ImageSource, ...]
    # The references: captions, reports or answers.
    targets: tuple[str, ...] = ()
    # A question or an indication. Earlier turns of a conversation are part of it.
    prompt: str = ""
    # UMLS concepts, or any other names.
    labels: Sequence[str] = ()
    # Shared by the samples of one patient, study or article.
    group: str | None = None
    # One for each image. `prepare` stores them. For other tools' tars, the loader adds them when asked.
    pixel_hashes: tuple[str, ...] = ()
    # Further cells of its row, such as `answer_type`.
    columns: Mapping[str, str] = field(default_factory=dict)
    # Its place, if it is from shards.
    split: str = ""
    number: int = 0
    # The concepts that people gave it, which ImageCLEF scores apart.
    manual_labels: Sequence[str] = ()

    @property
    def key(self) -> str:
        return sample_key(self.split, self.number)

    @property
    def is_question(self) -> bool:
        """Its prompt decides what is asked. An indication only hints at it."""
        return bool(self.prompt) and ANSWER_TYPE in self.columns


def sample_key(split: str, number: int) -> str:
    """Checkpoints store these. Unlike an ID, one is known for a sample that cannot be read."""
    return f"{split}-{number}"


def evenly_spaced_images[T](images: Sequence[T], most: int) -> tuple[T, ...]:
    """The middle one of each of `most` equal parts. Of two in the middle, the earlier: a frontal view."""
    count = min(most, len(images))
    return tuple(images[((2 * part + 1) * len(images) - 1) // (2 * count)] for part in range(count))


def normalize_question(prompt: str) -> str:
    """Case, spacing and the closing mark make no other question."""
    return " ".join(prompt.casefold().split()).rstrip("?. ")


def check_bad_samples(bad_samples: BadSamples, allowed: int) -> None:
    """Every rank must pass the same."""
    if len(bad_samples) > allowed:
        summary = f"Bad samples: {len(bad_samples):,}, and {allowed:,} may be skipped."
        remedy = "Repair them, or raise runtime.max_bad_samples."
        raise SharedError("\n".join([f"{summary} {remedy}", *islice(bad_samples.values(), 10)]))


def check_any_sound(sound: Sized, bad_samples: BadSamples, split: str) -> None:
    """Every rank must pass the same."""
    if not sound:
        raise SharedError(f"No sample of the split {split} can be used. {next(iter(bad_samples.values()))}")
