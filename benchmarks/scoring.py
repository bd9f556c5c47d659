"""Times `medvlfm score` beside the reference libraries, as whole commands, and checks that they agree."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from medvlfm.data.tables import write_captions
from medvlfm.evaluation.pairs import read_pairs
from medvlfm.loading.sources import Source
from medvlfm.metrics.protocols import WORD_OVERLAP, clean_like_challenge

MODEL, LAYER = "distilbert/distilbert-base-uncased", 5


def timed(*arguments: object, **variables: str) -> tuple[float, Any]:
    started = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started, json.loads(result.stdout)


def write_tables(text: Path, size: int, folder: Path) -> list[Path]:
    """References, and two sets of real predictions. The second gives each image another's caption."""
    pairs = read_pairs(text / "pclmed2023/valid_predictions.csv", text / "imageclef2023/valid_captions.csv")
    # bert-score fails on an empty text under transformers 5.
    rows = [at for at, cleaned in enumerate(clean_like_challenge(pairs.references)) if cleaned.strip()][:size]
    sides = [
        [pairs.references[at] for at in rows],
        *([pairs.candidates[at - shift] for at in rows] for shift in (0, size)),
    ]
    paths = [folder / f"{name}.csv" for name in ("references", "first", "repeated")]
    for path, captions in zip(paths, sides, strict=True):
        with path.open("w", encoding="utf-8", newline="") as file:
            write_captions(file, zip((pairs.ids[at] for at in rows), captions, strict=True))
    return paths


def measure(text: Path, size: int, repeats: int) -> list[dict[str, Any]]:
    source = Source(MODEL)
    model = [source.need("config.json"), *source.tokenizer_files(), *source.weight_files()][0].parent
    metrics = ",".join([f"bertscore:{MODEL}", *WORD_OVERLAP])
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):
        with TemporaryDirectory() as folder:
            references, *tables = write_tables(text, size, Path(folder))
            for table in tables:
                peer, expected = timed("benchmarks.scoring_peer", table, references, model, LAYER)
                arguments = ["score", table, references, "--metrics", metrics, "--json"]
                ours, result = timed("medvlfm", *arguments, MEDVLFM_CACHE=f"{folder}/cache")
                for name, value in zip(expected, result["metrics"].values(), strict=True):
                    if abs(value - expected[name]) > 1e-6:
                        sys.exit(f"{name} is {value}, and the reference library gives {expected[name]}.")
                seconds[table.stem]["ours"].append(ours)
                seconds[table.stem]["peer"].append(peer)
    return [
        {
            "name": f"score_{name}_{size}",
            "ratio": median(sides["peer"]) / median(sides["ours"]),
            "unit": "seconds",
            **{side: median(values) for side, values in sides.items()},
            "spread": {side: [min(values), max(values)] for side, values in sides.items()},
        }
        for name, sides in seconds.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path("../shared/data/text"))
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(json.dumps(measure(options.text, options.pairs, options.repeats), indent=2))
