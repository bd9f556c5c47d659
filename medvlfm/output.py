"""Prints or writes a command's results, from the first rank. No file is ever overwritten."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from medvlfm.console import say
from medvlfm.data.tables import write_captions, write_rows
from medvlfm.errors import SharedError, UserError
from medvlfm.runtime.ranks import join

if TYPE_CHECKING:
    from medvlfm.evaluation.scores import Scores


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

    join().on_first(check)


def show_captions(captions: Sequence[tuple[str, str]], path: Path | None) -> None:
    if not join().first:
        return
    if path is None:
        # A table is UTF-8 under any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
        write_captions(sys.stdout, captions)
        return
    with _create(path) as file:
        write_captions(file, captions)
    say(f"Wrote {len(captions):,} captions to {path}.")


def show_scores(
    scores: "Scores", as_json: bool = False, per_sample: Path | None = None, **context: Any
) -> None:
    """A script must not take a result without a metric that it asked for as a success."""
    if join().first:
        print(json.dumps(context | scores.summary(), indent=2) if as_json else scores.describe())
        if per_sample:
            with _create(per_sample) as file:
                write_rows(file, scores.per_sample())
    if scores.failed:
        raise SharedError("\n".join(f"{name}: {scores.missing[name]}" for name in scores.failed))


def _create(path: Path) -> TextIO:
    return path.open("x", encoding="utf-8", errors="surrogateescape", newline="")
