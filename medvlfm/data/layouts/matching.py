"""Finds the image that a row means."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from medvlfm.data.files import File
from medvlfm.data.images import without_extension
from medvlfm.data.layouts.entries import Entry, split_of_folder, usual_split
from medvlfm.errors import some_of

# For each of a table's rows, this many files of its name are compared one by one.
FEW = 8


def _parts(path: str) -> list[str]:
    """macOS stores accents in file names apart from their letters, and Windows writes backslashes."""
    bare = unicodedata.normalize("NFC", without_extension(path.replace("\\", "/")))
    return [part for part in bare.split("/") if part not in ("", ".", "..")]


class Matcher:
    """A path is only ever looked up among the source's own files, so no row can reach outside it."""

    def __init__(self, images: Sequence[File]) -> None:
        self._images, self._used = images, set[int]()
        self._by_ending: dict[str, list[File]] = defaultdict(list)
        for image in images:
            self._by_ending[_parts(image.name)[-1].casefold()].append(image)
        # Each patient's folder may hold a 1.png, so common names are also listed with their folders.
        for name in [name for name, files in self._by_ending.items() if len(files) > FEW]:
            for image in self._by_ending[name]:
                parts = _parts(image.name.casefold())
                for start in range(len(parts) - 1):
                    self._by_ending["/".join(parts[start:])].append(image)

    def attach(self, entry: Entry, path: str, home: str = "") -> Entry:
        """`path` is as the row gives it, and `home` is the folder of its table."""
        found = self._find(path, home, entry.split)
        self._used.update(map(id, found))
        if len(found) == 1:
            entry.image = found[0]
        elif found:
            several = some_of(map(str, found), 3)
            entry.problem = (
                entry.problem or f"{entry.id} has several images: {several}. Keep one, or give its path."
            )
        else:
            entry.problem = (
                entry.problem or f"{entry.id} has no image. Put a file of that name beside the table."
            )
        return entry

    def unused(self) -> Iterator[File]:
        return (image for image in self._images if id(image) not in self._used)

    def _find(self, path: str, home: str, split: str | None) -> list[File]:
        if not (wanted := _parts(path)):
            return []
        folded = [part.casefold() for part in wanted]
        endings = ("/".join(folded[start:]) for start in range(len(folded)))
        found = next((files for ending in endings if (files := self._by_ending.get(ending))), [])[: 100 * FEW]
        usual = split and usual_split(split)
        found = [
            image
            for image in found
            # Another patient's or split's file of the same name is not this row's image.
            if any(_same_ending(_parts(name.casefold()), folded) for name in _names(image, home))
            and (len(wanted) > 1 or not usual or split_of_folder(image.folder) in (None, usual))
        ]
        for prefers in (
            lambda image: _parts(image.name) == [*_parts(home), *wanted],
            lambda image: (
                split and (split_of_folder(image.folder) == usual if usual else split in image.folder.lower())
            ),
            lambda image: home and image.name.startswith(f"{home}/"),
            lambda image: _parts(image.name)[-1] == wanted[-1],
            lambda image: path.casefold().endswith(image.base.casefold()),
        ):
            if len(found) > 1:
                found = list(filter(prefers, found)) or found
        return found


def _names(image: File, home: str) -> set[str]:
    """Its path from the source, and from the table."""
    return {image.name, image.name.removeprefix(f"{home}/")}


def _same_ending(one: list[str], other: list[str]) -> bool:
    """The shorter path ends the longer: a table may leave out folders, or start at another machine's root."""
    shared = min(len(one), len(other))
    return one[-shared:] == other[-shared:]


def orphans(matcher: Matcher, problem: str) -> Iterator[Entry]:
    for image in matcher.unused():
        yield Entry(without_extension(image.name), str(image), split_of_folder(image.folder), problem=problem)
