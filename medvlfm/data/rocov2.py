"""Finds the rows and images of ROCOv2, in any of the shapes that its download takes on disk."""

import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from medvlfm.data.images import check_file_size, is_image_name, without_extension
from medvlfm.data.tables import read_column, read_rows
from medvlfm.errors import UserError

_CAPTION_TABLE = re.compile(r"([\w-]+)_captions\.[ct]sv")


@dataclass(frozen=True)
class ImageFile:
    """A file on disk, or a member of an open zip archive."""

    path: str
    archive: zipfile.ZipFile | None = None

    def __str__(self) -> str:
        return f"{self.archive.filename}/{self.path}" if self.archive else self.path

    def read(self) -> bytes:
        try:
            if self.archive is None:
                check_file_size(Path(self.path).stat().st_size, str(self))
                return Path(self.path).read_bytes()
            check_file_size(self.archive.getinfo(self.path).file_size, str(self))
            return self.archive.read(self.path)
        except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise UserError(f"{self} cannot be read ({error}). Download or copy it again.") from None


@dataclass(frozen=True)
class Entry:
    """An input row with its image, or with the problem that keeps it out of the shards."""

    id: str
    origin: str
    caption: str = ""
    image: ImageFile | None = None
    concepts: list[str] = field(default_factory=list)
    manual_concepts: list[str] = field(default_factory=list)
    group: str | None = None
    problem: str | None = None


def find_splits(source: Path, scratch: Path, resources: ExitStack) -> dict[str, list[Entry]]:
    """Archives stay open, and what was unpacked into `scratch` stays, until `resources` closes."""
    folder = _unpack(source, scratch, resources) if source.is_file() else source
    files = _download_files(folder, source)
    licences = _table(files, "license_information")
    articles = _by_image(licences, "PMCID")
    named = {match[1] for name in files if (match := _CAPTION_TABLE.fullmatch(name))}
    # Looking for the usual splits too means that images without a table are listed, not passed over.
    splits = ["train", "valid", "test", *sorted(named)]
    return {split: list(_entries(split, files, articles, resources)) for split in dict.fromkeys(splits)}


def _open_archive(path: Path, resources: ExitStack) -> zipfile.ZipFile:
    try:
        return resources.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile:
        raise UserError(
            f"{path} is not a whole zip archive. Download it again, or give the folder with the download."
        ) from None


def _unpack(source: Path, scratch: Path, resources: ExitStack) -> Path:
    """Zenodo's 'download all' is a zip of zips, and the inner ones cannot be read in place."""
    archive = _open_archive(source, resources)
    needed = sum(member.file_size for member in archive.infolist())
    if needed > shutil.disk_usage(scratch).free:
        raise UserError(f"{source} unpacks to {needed:,} bytes, more than {scratch} has free. Make room.")
    folder = Path(resources.enter_context(TemporaryDirectory(dir=scratch)))
    try:
        archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise UserError(f"{source} cannot be unpacked ({error}). Download it again.") from None
    return folder


def _download_files(folder: Path, source: Path) -> dict[str, Path]:
    """The files beside the caption tables, by lower-case name. Unzipping often adds one folder level."""
    for pattern in ("*", "*/*"):
        homes = {path.parent for path in folder.glob(pattern) if _CAPTION_TABLE.fullmatch(path.name.lower())}
        if len(homes) > 1:
            raise UserError(
                f"{source} holds several data sets: {', '.join(map(str, sorted(homes)))}. Name one."
            )
        if homes:
            return {path.name.lower(): path for path in homes.pop().iterdir()}
    raise UserError(
        f"{source} has no caption table, such as train_captions.csv. Give the folder that holds "
        "ROCOv2's <split>_captions.csv files and its images."
    )


def _table(files: dict[str, Path], stem: str) -> Path | None:
    found = [files[name] for name in (f"{stem}.csv", f"{stem}.tsv") if name in files]
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} are the same table. Keep one.")
    return found[0] if found else None


def _find_images(split: str, files: dict[str, Path], resources: ExitStack) -> dict[str, list[ImageFile]]:
    """Images by ID. The first place that has an ID wins, so an unzipped copy hides its archive."""
    places: list[list[ImageFile]] = []
    for name in (split, f"{split}_images"):
        if (folder := files.get(name)) and folder.is_dir():
            paths = sorted(path for path in folder.rglob("*") if is_image_name(str(path.relative_to(folder))))
            places.append([ImageFile(str(path)) for path in paths])
    for name in (f"{split}_images.zip", f"{split}.zip"):
        if name in files:
            archive = _open_archive(files[name], resources)
            places.append(
                [ImageFile(member, archive) for member in archive.namelist() if is_image_name(member)]
            )
    images: dict[str, list[ImageFile]] = {}
    for place in places:
        by_id = defaultdict(list)
        for image in place:
            by_id[without_extension(PurePosixPath(image.path).name)].append(image)
        images = by_id | images
    return dict(images)


def _by_image(table: Path | None, column: str) -> dict[str, str]:
    cells = read_column(table, column) if table else {}
    return {without_extension(name): cell for name, cell in cells.items()}


def _concepts(files: dict[str, Path], stem: str) -> dict[str, list[str]]:
    cells = _by_image(_table(files, stem), "CUIs")
    return {name: re.findall(r"[^;,\s]+", cell) for name, cell in cells.items()}


def _entries(
    split: str, files: dict[str, Path], articles: dict[str, str], resources: ExitStack
) -> Iterator[Entry]:
    table = _table(files, f"{split}_captions")
    rows = list(read_rows(table, "Caption")) if table else []
    concepts = _concepts(files, f"{split}_concepts")
    manual_concepts = _concepts(files, f"{split}_concepts_manual")
    images = _find_images(split, files, resources)
    kept_lines: dict[str, int] = {}
    for row in rows:
        name, origin = without_extension(row.id), f"{table}, line {row.line}"
        found = images.get(name, [])
        problem = None
        if row.problem:
            problem = row.problem
        elif name in kept_lines:
            problem = f"{name} already has a caption on line {kept_lines[name]}. Keep one row."
        elif not row.value:
            problem = f"{name} has an empty caption. Add one."
        elif not found:
            problem = f"{name} has no image. Put it in {split}/ or {split}_images.zip beside the table."
        elif len(found) > 1:
            problem = f"{name} has several images: {', '.join(map(str, found))}. Keep one."
        if problem:
            yield Entry(name, origin, problem=problem)
            continue
        kept_lines[name] = row.line
        yield Entry(
            id=name,
            origin=origin,
            caption=row.value,
            image=found[0],
            concepts=concepts.get(name, []),
            manual_concepts=manual_concepts.get(name, []),
            group=articles.get(name) or None,
        )
    for name in sorted(images.keys() - {without_extension(row.id) for row in rows}):
        yield Entry(
            name, str(images[name][0]), problem=f"the image has no row in {split}_captions.csv. Add one."
        )
