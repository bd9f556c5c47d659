"""Trains and scores every kind of captioner on one data set. The same command again continues."""

import json
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.wording import count_wording
from medvlfm.commands.evaluate.split_captions import SplitCaptions
from medvlfm.commands.prepare import prepare
from medvlfm.data.shards.format import SHARD_INDEX_NAME
from medvlfm.data.shards.shard_set import open_split
from medvlfm.data.shards.split import Split
from medvlfm.distributed.process_group import Ranks
from medvlfm.evaluation.bootstrap import RESAMPLES, interval
from medvlfm.evaluation.evaluator import Evaluator
from medvlfm.evaluation.pairs import Pairs
from medvlfm.evaluation.scores import Scores
from medvlfm.metrics.pairwise import PairwiseScorer, WeightedMetrics
from medvlfm.metrics.scorer import PairwiseQuery
from medvlfm.runs.exported import HUB
from medvlfm.runs.run import Run
from medvlfm.runs.trained_model import TrainedModel

BERTSCORE = "bertscore:distilbert/distilbert-base-uncased"
METRICS = {"rouge1": "ROUGE-1", "cider": "CIDEr", BERTSCORE: "BERTScore (DistilBERT)"}
# They stand in for the paper's large general tower and its smaller second one.
DINO = "{library: transformers, name: facebook/dinov2-small, size: 168}"
RESNET = "{library: timm, name: resnet18.a1_in1k, size: 168, layer: -1}"
REDUCED = ["small", "train.epochs=1", "train.index_images=0"]
CONSENSUS = ("decode.strategy=consensus",)

RUNS = {
    "nearest": [
        "kde-small",
        f"model.towers=[{DINO}]",
        "model.groups=1",
        "train.max_steps=1",
        "decode.filters=[]",
    ],
    "kde": ["kde-small"],
    "small": ["small", "data.cache_features=true"],  # Without a crop, that only saves time.
    "ablation-1": [*REDUCED, f"model.towers=[{RESNET}]", "model.adapters.kind=none"],
    "ablation-2": [*REDUCED, "model.adapters.kind=none"],
    "ablation-3": [*REDUCED, f"model.towers=[{DINO}, {RESNET}]", "model.adapters.kind=none"],
    "ablation-4": [*REDUCED, f"model.towers=[{DINO}, {RESNET}]", "model.adapters.kind=shared"],
    "ablation-5": [*REDUCED, f"model.towers=[{DINO}, {RESNET}]"],
    "tuned": ["small-tuned", "--init={out}/small"],
}


class System(NamedTuple):
    # A run's name, or a stock model's absolute path or hub address.
    run: str | None
    # The system that it should improve on.
    baseline: str | None = None
    overrides: tuple[str, ...] = ()


SYSTEMS = {
    "Constant caption": System(None),
    "Nearest neighbour": System("nearest", "Constant caption"),
    "KDE": System("kde", "Nearest neighbour"),
    "#1": System("ablation-1"),
    "#2": System("ablation-2", "#1"),
    "#3": System("ablation-3", "#2"),
    "#4": System("ablation-4", "#3"),
    "#5": System("ablation-5", "#4"),
    "Search": System("small", "Constant caption"),
    "Consensus": System("small", "Search", CONSENSUS),
    "Tuned": System("tuned", "Search"),
    "Tuned, consensus": System("tuned", "Tuned", CONSENSUS),
}


def _filled(words: Sequence[str], out: Path) -> list[str]:
    return [word.replace("{out}", str(out)) for word in words]


def train(name: str, words: Sequence[str], out: Path, ranks: int) -> None:
    if Run(out / name).status() != "finished":
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={ranks}",
        ]
        words = _filled(words, out)
        subprocess.run(
            [*launcher, "-m", "medvlfm", "train", *words, f"--data={out}/shards", f"--out={out}/{name}"],
            check=False,
        )
        if Run(out / name).status() != "finished":
            sys.exit(f"{out / name} did not finish. The same command continues.")


def constant_pairs(train_split: Split, split: Split) -> Pairs:
    """The training caption with the highest mean ROUGE-1 against the others, for every image."""
    captions = [train_split[at].targets[0] for at in range(min(len(train_split), 2000))]
    judge = PairwiseScorer(WeightedMetrics(["rouge1"], "", Ranks(), images=False), [])
    parts = judge([PairwiseQuery(captions[at : at + 100], captions) for at in range(0, len(captions), 100)])
    best, (samples, _) = captions[np.concatenate(parts).sum(1).argmax()], split.read_all(Ranks())
    return Pairs.of(samples, [best] * len(samples))


def confidence_gap(evaluation: SplitCaptions, scores: Scores) -> dict[str, Any] | None:
    """ROUGE-1 of the most confident third, less that of the least confident. Each resample is ranked anew."""
    confidences = np.array([evaluation.captions[name].confidence for name in scores.ids], float)
    if np.isnan(confidences).any():
        return None
    values, third = scores.measures["rouge1"].statistics[:, 0], len(confidences) // 3

    def thirds(rows: np.ndarray) -> tuple[float, float]:
        ranked = values[rows[np.argsort(confidences[rows], kind="stable")]]
        return ranked[-third:].mean(), ranked[:third].mean()

    draws = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    most, least = thirds(np.arange(len(values)))
    return {
        "most": most,
        "least": least,
        "interval": interval(np.array([np.subtract(*thirds(rows)) for rows in draws])),
    }


def measure(out: Path, split: Split, systems: Mapping[str, System]) -> dict[str, dict[str, Any]]:
    evaluator, scored, results = Evaluator(list(METRICS), Ranks(), "imageclef2024"), dict[str, Scores](), {}
    for name, (run, baseline, overrides) in systems.items():
        evaluation = None
        if run:
            model = run if run.startswith(HUB) else str(out / run)
            trained = TrainedModel.open_to_score(model, _filled(overrides, out), Ranks())
            evaluation = SplitCaptions.of(model, trained, split, Ranks())
        pairs = evaluation.pairs if evaluation else constant_pairs(open_split(out / "shards", "train"), split)
        scores = scored[name] = evaluator.score(pairs)
        scores.check()
        if evaluation:
            evaluation.record(scores)
        against = (baseline, scored[baseline]) if baseline and baseline in scored else None
        results[name] = replace(scores, against=against).summary() | {
            "confidence": evaluation and confidence_gap(evaluation, scores),
            "captions": evaluation and str(evaluation.folder / "captions.csv"),
            "distinct": len(set(pairs.candidates)),
            "wording": count_wording(pairs)
            | {"cut": sum(caption.cut for caption in evaluation.captions.values()) if evaluation else 0},
        }
    return results


def tables(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    def table(header: list[str], rows: list[list[str]]) -> str:
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    def difference(row: dict[str, Any]) -> str:
        low, high = row["interval"]
        return "{:+.3f} [{:+.3f}, {:+.3f}]".format(row["difference"], low, high) + (
            " noise" if low <= 0 <= high else ""
        )

    scores, differences, confidences = [], [], []
    for name, result in results.items():
        cells = (
            "{:.3f} [{:.3f}, {:.3f}]".format(result["metrics"][m], *result["intervals"][m]) for m in METRICS
        )
        scores.append([name, *cells, f"{result['other_images']['rouge1']:.3f}", str(result["distinct"])])
        if against := result.get("against"):
            differences.append(
                [name, against["system"], *(difference(against["metrics"][m]) for m in METRICS)]
            )
        if gap := result["confidence"]:
            change = difference(gap | {"difference": gap["most"] - gap["least"]})
            confidences.append([name, f"{gap['most']:.3f}", f"{gap['least']:.3f}", change])
    yield table(["System", *METRICS.values(), "ROUGE-1, wrong image", "Different captions"], scores)
    counts = {name: result["wording"] for name, result in results.items()}
    header = ["System", *map(str.capitalize, next(iter(counts.values())))]
    yield table(header, [[name, *map(str, row.values())] for name, row in counts.items()])
    yield table(["System", "Against", *METRICS.values()], differences)
    yield table(
        ["System", "ROUGE-1, most confident third", "Least confident third", "Difference"], confidences
    )


@contextmanager
def clocked(path: Path, name: str) -> Iterator[None]:
    """Adds up the time of all attempts."""
    started = time.monotonic()
    try:
        yield
    finally:
        seconds = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(
            json.dumps(seconds | {name: seconds.get(name, 0) + time.monotonic() - started}, indent=2)
        )


def parser_for(prog: str, description: str | None, out: str, systems: Mapping[str, System]) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/sample"))
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--split", default="test", help="use valid to choose settings")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=systems, default=list(systems), metavar="SYSTEM")
    return parser


def train_and_score(
    options: Namespace, runs: Mapping[str, Sequence[str]], systems: Mapping[str, System]
) -> None:
    """On the shards in `options.out`."""
    out, clock = options.out, options.out / "seconds.json"
    chosen = {name: systems[name] for name in options.only}
    wanted = {system.run for system in chosen.values()}
    wanted |= {name for name in runs for run in runs.keys() & wanted if f"--init={{out}}/{name}" in runs[run]}
    for name in (name for name in runs if name in wanted):
        with clocked(clock, name):
            train(name, runs[name], out, options.ranks)
    with clocked(clock, f"scoring {options.split}"):
        results = measure(out, open_split(out / "shards", options.split), chosen)
    (out / f"{options.split}.json").write_text(json.dumps(results, indent=2))
    print("\n".join(tables(results)))
    print(f"It has taken {sum(json.loads(clock.read_bytes()).values()) / 60:.0f} minutes in all.")


def main() -> None:
    options = parser_for("python -m benchmarks.quality", __doc__, "runs/quality", SYSTEMS).parse_args()
    if not (options.out / "shards" / SHARD_INDEX_NAME).is_file():
        prepare(options.data, options.out / "shards")
    train_and_score(options, RUNS, SYSTEMS)


if __name__ == "__main__":
    main()
