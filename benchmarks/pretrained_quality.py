"""Scores SmolVLM untuned and tuned, with and without retrieved captions. The same command again continues."""

import math
import os
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.quality import System, parser_for, train_and_score
from medvlfm.commands.prepare import prepare
from medvlfm.data.shards.format import SHARD_INDEX_NAME
from medvlfm.data.tables.read import read_column
from medvlfm.data.tables.write import write_captions

STOCK, RETRIEVING = "hf-hub:HuggingFaceTB/SmolVLM-256M-Instruct", "data.retrieved_captions=3"
# Untuned, it would write several paragraphs.
SHORT = "decode.max_new_tokens=64"

SYSTEMS = {
    "Untuned": System(STOCK, None, (SHORT,)),
    "Untuned, retrieving": System(STOCK, "Untuned", (SHORT, RETRIEVING, "data.retrieve_from={out}/shards")),
    "Tuned": System("plain", "Untuned"),
    "Tuned, retrieving": System("retrieving", "Tuned"),
}


def prepare_share(data: Path, shards: Path, share: float) -> None:
    """The first rows of `train` and `valid`, and all of `test`."""
    with TemporaryDirectory() as scratch:
        for split, kept in {"train": share, "valid": share, "test": 1}.items():
            table, folder = f"{split}_captions.csv", Path(scratch, split)
            captions = read_column(data / table, "Caption")
            rows = list(islice(captions.items(), math.ceil(kept * len(captions))))
            with Path(scratch, table).open("w", encoding="utf-8", newline="") as file:
                write_captions(file, rows)
            folder.mkdir()
            for name, _ in rows:
                (data / split / f"{name}.jpg").copy_into(folder)
        (data / "license_information.csv").copy_into(scratch)  # It says which images share an article.
        prepare(Path(scratch), shards)


def main() -> None:
    parser = parser_for("python -m benchmarks.pretrained_quality", __doc__, "runs/pretrained", SYSTEMS)
    parser.add_argument("--share", type=float, default=1, help="of the training and validation images")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="for both trainings")
    options = parser.parse_args()
    if not (options.out / "shards" / SHARD_INDEX_NAME).is_file():
        prepare_share(options.data, options.out / "shards", options.share)
    os.environ.setdefault("MEDVLFM_FEATURE_CACHE", str(options.out / "features"))
    plain = ["smolvlm", *options.keys]
    train_and_score(options, {"plain": plain, "retrieving": [*plain, RETRIEVING]}, SYSTEMS)


if __name__ == "__main__":
    main()
