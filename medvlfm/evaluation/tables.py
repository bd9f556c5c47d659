"""Pairs a table of predictions with references and images, by ID."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path, PurePosixPath

from medvlfm.data.image_finder import question_ids
from medvlfm.data.images.file_types import is_image_name, without_extension
from medvlfm.data.inputs import find_samples
from medvlfm.data.labels import MANUAL_SUFFIX, join_labels
from medvlfm.data.sample import ANSWER_TYPE, Sample
from medvlfm.data.shards.locations import Location
from medvlfm.data.tables.read import NoHeader, Row, read_column, read_rows, read_sound_rows
from medvlfm.errors import UserError, some_of
from medvlfm.evaluation.pairs import Pairs, group_links, noun_for, numbered_groups

# The columns of a table of references that say which rows belong together.
LINKS = ("Patient", "File")

# By ID, a row for each reference.
References = Mapping[str, Sequence[Row]]


def read_pairs(
    predictions: Path, references: Path, images: str | Path | None = None, *, labels: bool = False
) -> Pairs:
    expected, predicted = (
        read_references(references, labels=labels),
        read_captions(predictions, labels=labels),
    )
    pairs = match_pairs(predicted, expected, str(predictions), str(references), images)
    return as_labels(pairs, references) if labels else pairs


def holds_labels(path: Path) -> bool:
    """It has a column of labels, and none of captions."""
    return not _has_column(path, "Caption") and _has_column(path, "CUIs")


def _has_column(path: Path, role: str) -> bool:
    try:
        next(read_rows(path, role), None)
    except NoHeader:
        return False
    return True


def as_labels(pairs: Pairs, references: Path | None) -> Pairs:
    """Rows with one ID add up. The manual concepts come from beside `references`, or else from the shards."""
    manual = [join_labels(sample.manual_labels) for sample in pairs.samples]
    if references:
        table = references.with_stem(references.stem.removesuffix(MANUAL_SUFFIX) + MANUAL_SUFFIX)
        if table.is_file():
            rows = read_references(table, labels=True)
            if absent := [name for name in pairs.ids if name not in rows]:
                raise UserError(
                    f"{table} lacks {some_of(absent)}. Give it a row for each ID in {references}."
                )
            manual = [join_labels(row.value for row in rows[name]) for name in pairs.ids]
    joined = [(join_labels(own),) for own in pairs.references]
    return replace(pairs, references=joined, prompts=(), are_labels=True, manual_references=manual)


def read_references(path: Path, *, labels: bool = False) -> References:
    rows = _not_empty(
        read_sound_rows(path, "CUIs" if labels else "Caption", [*LINKS, "Prompt", "AnswerType"]), path
    )
    by_id = defaultdict(list)
    ids = bare_ids(row.id for row in rows)
    if rows[0].names["ID"] == rows[0].names.get("File"):  # As `caption` names an image's questions.
        ids = question_ids(
            [(name, row.more.get("Prompt", ""), ()) for name, row in zip(ids, rows, strict=True)]
        )
    for name, row in zip(ids, rows, strict=True):
        by_id[name].append(row)
    for role, plural in (("Prompt", "questions"), ("Patient", "patients")):
        if mixed := [name for name, own in by_id.items() if len(_cells(own, role)) > 1]:
            raise UserError(
                f"{path} gives these IDs to different {plural}: {some_of(mixed)}. Rows with one ID are "
                "references of one sample, so give each sample its own, in a column named ID."
            )
    return by_id


def match_pairs(
    predicted: Mapping[str, str], expected: References, name: str, origin: str, images: str | Path | None
) -> Pairs:
    """In the references' order. What their table does not say may come from the shards in `images`."""
    ids, tables = list(expected), expected.values()
    candidates = _in_order(predicted, name, ids, origin)
    found = _samples_for(images, ids) if images else []

    def column(role: str, stored: Iterable[str]) -> list[str]:
        cells = [next(iter(_cells(rows, role)), "") for rows in tables]
        return cells if any(cells) else list(stored)

    prompts = column("Prompt", (sample.prompt for sample in found))
    answer_types = column("AnswerType", (sample.columns.get(ANSWER_TYPE, "") for sample in found))
    # Beside plain captions, a column such as Image may name a kind of examination.
    has_files = any(prompts) or any(map(is_image_name, column("File", ())))
    roles = LINKS if has_files else ("Patient",)
    links = [[f"{role} {cell}" for role in roles for cell in _cells(rows, role)] for rows in tables]
    for own, sample in zip(links, found, strict=False):
        own += group_links(sample)
    return Pairs(
        ids,
        candidates,
        # A blank cell beside others is no reference.
        [tuple(row.value for row in rows if row.value) or ("",) for rows in tables],
        found,
        numbered_groups(links),
        prompts,
        answer_types,
        noun="questions" if any(answer_types) else "samples" if any(prompts) else noun_for(found),
    )


def _cells(rows: Sequence[Row], role: str) -> list[str]:
    """The different ones that are not blank."""
    return list(dict.fromkeys(filter(None, (row.more.get(role) for row in rows))))


def _not_empty[T: Sized](rows: T, path: Path) -> T:
    if not len(rows):
        raise UserError(f"{path} has a header but no rows. Add the captions.")
    return rows


def captions_for(predictions: Path, ids: Iterable[str], origin: str, *, labels: bool = False) -> list[str]:
    """The table's captions in the order of `ids`, which it must match one to one."""
    return _in_order(read_captions(predictions, labels=labels), str(predictions), ids, origin)


def _in_order(predicted: Mapping[str, str], predictions: str, ids: Iterable[str], origin: str) -> list[str]:
    wanted = bare_ids(ids)
    problems = []
    if absent := [name for name in wanted if name not in predicted]:
        problems.append(f"lacks {some_of(absent)}")
    if unknown := sorted(predicted.keys() - wanted):
        problems.append(f"has the unknown IDs {some_of(unknown)}")
    if problems:
        raise UserError(f"{predictions} {' and '.join(problems)}. It needs one row for each ID in {origin}.")
    return [predicted[name] for name in wanted]


def bare_ids(ids: Iterable[str]) -> list[str]:
    """Some tables give file names for IDs. If only extensions tell two apart, they are part of the ID."""
    given = list(ids)
    bare = list(map(without_extension, given))
    return bare if len(set(bare)) == len(set(given)) else given


def read_captions(path: Path, *, labels: bool = False) -> dict[str, str]:
    captions = _not_empty(read_column(path, "CUIs" if labels else "Caption"), path)
    return dict(zip(bare_ids(captions), captions.values(), strict=True))


def _samples_for(folder: str | Path, ids: Sequence[str]) -> list[Sample]:
    """By the path below the folder, or else by the file's name at any depth."""
    location = Location.of(folder)
    by_id, by_name = {sample.id: sample for sample in find_samples([folder])}, defaultdict(list)
    for name, sample in by_id.items():
        by_name[PurePosixPath(name).name].append(sample)
    found = {name: [by_id[name]] if name in by_id else by_name[name] for name in ids}
    if absent := [name for name, images in found.items() if not images]:
        raise UserError(f"{location} has no image for {some_of(absent)}. Give --images the folder with all.")
    if several := [name for name, images in found.items() if len(images) > 1]:
        raise UserError(f"{location} has several images for {some_of(several)}. Give --images one subfolder.")
    return [images[0] for images in found.values()]
