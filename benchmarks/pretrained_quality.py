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
from medvlfm.runs.exported import HUB

SMOLVLM, RETRIEVING = "HuggingFaceTB/SmolVLM-256M-Instruct", "data.retrieved_captions=3"
# Untuned, it would write several paragraphs.
SHORT = "decode.max_new_tokens=64"


def systems(model: str) -> dict[str, System]:
    stock = str(Path(model).resolve()) if Path(model).is_dir() else HUB + model
    return {
        "Untuned": System(stock, None, (SHORT,)),
        "Untuned, retrieving": System(
            stock, "Untuned", (SHORT, RETRIEVING, "data.retrieve_from={out}/shards")
        ),
        "Tuned": System("plain", "Untuned"),
        "Tuned, retrieving": System("retrieving", "Tuned"),
    }


def prepare_share(data: Path, shards: Path, share: float) -> None:
    """The first rows of `train` and `valid`, and all of `test`."""
    with TemporaryDirectory() as scratch:
        for split, kept in {"train": share, "valid": share, "test": 1}.items():
            name, folder = f"{split}_captions.csv", Path(scratch, split)
            captions = read_column(data / name, "Caption")
            rows = list(islice(captions.items(), math.ceil(kept * len(captions))))
            with Path(scratch, name).open("w", encoding="utf-8", newline="") as file:
                write_captions(file, rows)
            folder.mkdir()
            for image, _ in rows:
                (data / split / f"{image}.jpg").copy_into(folder)
        for table in data.glob("license_information.csv"):  # It says which images share an article.
            table.copy_into(scratch)
        prepare(Path(scratch), shards)


def main() -> None:
    parser = parser_for(
        "python -m benchmarks.pretrained_quality", __doc__, "runs/pretrained", systems(SMOLVLM)
    )
    parser.add_argument("--model", default=SMOLVLM, help="its name on the hub, or a folder")
    parser.add_argument("--share", type=float, default=1, help="of the training and validation images")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="for both trainings")
    options = parser.parse_args()
    if not (options.out / "shards" / SHARD_INDEX_NAME).is_file():
        prepare_share(options.data, options.out / "shards", options.share)
    os.environ.setdefault("MEDVLFM_FEATURE_CACHE", str(options.out / "features"))
    plain = ["smolvlm", f"model.llm.name={options.model}", *options.keys]
    train_and_score(options, {"plain": plain, "retrieving": [*plain, RETRIEVING]}, systems(options.model))


if __name__ == "__main__":
    main()
