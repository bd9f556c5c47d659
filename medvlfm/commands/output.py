"""Prints or writes a command's captions and scores, from the main rank. No file is ever overwritten."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from medvlfm.data.shards.locations import Location
from medvlfm.data.tables.table_formats import JSON_LINES, UNREAD_WORKBOOKS, WORKBOOKS
from medvlfm.distributed.process_group import init_ranks
from medvlfm.errors import UserError
from medvlfm.evaluation.scores import Scores
from medvlfm.evaluation.subgroups import SubgroupScores, describe_subgroups
from medvlfm.inference.outputs import Caption, as_table, encode_csv
from medvlfm.utils.console import log
from medvlfm.utils.permissions import readable_like
from medvlfm.utils.wording import count_of

OTHER_FORMATS = (*WORKBOOKS, *UNREAD_WORKBOOKS, *JSON_LINES, ".json", ".parquet", ".html", ".zip", ".gz")


@contextmanager
def as_private_as(typed: Sequence[str | Path], *outputs: Path | None) -> Iterator[None]:
    """`readable_like`, for sources as the user typed them."""
    with ExitStack() as stack:
        with init_ranks().sharing_errors():
            sources = [found.text for text in typed for found in Location.of(text).expand()]
            stack.enter_context(readable_like(sources, *outputs))
        yield


def check_new_tables(by_option: Mapping[str, Path | None]) -> None:
    for option, path in by_option.items():
        if path and path.suffix.lower() in OTHER_FORMATS:
            raise UserError(f"{option} {path}: this table is written as CSV. Give a name that ends in .csv.")
    check_new_files(by_option)


def check_new_files(by_option: Mapping[str, Path | None]) -> None:
    """Before the work, so that none of it is lost."""

    def check() -> None:
        taken: dict[Path, str] = {}
        for option, path in by_option.items():
            if path is None:
                continue
            if path.exists():
                raise UserError(f"{path} already exists. Choose another {option}, or delete it.")
            if (other := taken.setdefault(path.resolve(), option)) != option:
                raise UserError(f"{other} and {option} both name {path}. Give each its own file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            path.unlink()

    init_ranks().on_main(check)


def count_of_outputs(count: int, *, labels: bool) -> str:
    return count_of(count, "lists of labels" if labels else "captions")


def save_captions(
    captions: Mapping[str, Caption], path: Path, details: bool, *, labels: bool = False
) -> None:
    if init_ranks().is_main:
        _write_new(path, as_table(captions.items(), details, labels=labels))
        log(f"Wrote {count_of_outputs(len(captions), labels=labels)} to {path}.")


def show_scores(
    scores: Scores,
    as_json: bool = False,
    per_sample: Path | None = None,
    by: SubgroupScores | None = None,
    **context: Any,
) -> None:
    if init_ranks().is_main:
        if as_json:
            print(json.dumps(context | scores.summary() | ({"by": by} if by else {}), indent=2))
        else:
            print(scores.describe(), *describe_subgroups(by or {}), sep="\n")
        if per_sample:
            _write_new(per_sample, encode_csv(scores.per_sample()))
    scores.check()


def _write_new(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
