"""Argument parsing and printing. Each command imports its own heavy modules, so `--help` stays quick."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvlfm.console import say
from medvlfm.errors import SharedError, UserError
from medvlfm.metrics.protocols import DEFAULT_PROTOCOL
from medvlfm.runtime.ranks import join, leave

if TYPE_CHECKING:
    from medvlfm.evaluation.captioning import Captioned
    from medvlfm.evaluation.scoring import Evaluator, Scores

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

RecipeName = Annotated[str, typer.Argument(help="A built-in name, such as pclmed, or a YAML file.")]
Model = Annotated[str, typer.Argument(help="A run folder (its best checkpoint), RUN@last or RUN@STEP.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")
]
Shards = Annotated[Path, typer.Option(metavar="SHARDS", help="The folder that `prepare` wrote.")]
Metrics = Annotated[str | None, typer.Option(metavar="A,B", help="Metrics to compute. Default: all.")]
Protocol = Annotated[str, typer.Option(help="How captions are cleaned before scoring.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
CaptionFile = Annotated[
    Path | None, typer.Option(metavar="FILE.csv", help="Write ID,Caption rows to a new file.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("medvlfm"))
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    # The `deepspeed` launcher adds this; LOCAL_RANK says the same.
    _local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Train, run and score medical image captioners."""


@app.command()
def demo(out: Annotated[Path, typer.Option(help="Where its files go.")] = Path("runs/demo")) -> None:
    """Draw phantoms, prepare, train, evaluate and show captions."""
    from medvlfm.demo.job import demo
    from medvlfm.demo.phantoms import names_same_finding

    captioned, scores = demo(out)
    for row in captioned[:5]:
        print(f"{row.id}\n  drawn: {row.reference}\n  model: {row.caption}")
    _print_scores(scores, as_json=False)
    right = sum(names_same_finding(row.caption, row.reference) for row in captioned)
    print(f"Right kind and side: {right} of {len(captioned)} unseen phantoms ({right / len(captioned):.1%})")


@app.command()
def prepare(
    source: Annotated[Path, typer.Argument(help="ROCOv2 as downloaded: a folder or a zip file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="SHARDS", help="Default: data_shards/<source name>.")
    ] = None,
    shard_size: Annotated[int, typer.Option(min=1, help="Samples in each shard.")] = 1000,
) -> None:
    """Turn a data set into WebDataset shards."""
    from medvlfm.data.prepare import prepare

    prepare(source, out or Path("data_shards", source.resolve().name.removesuffix(".zip")), shard_size)


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, help="How many in all.")] = 1,
    gpu_memory: Annotated[float, typer.Option(min=0, metavar="GIB", help="The memory of each.")] = 80,
    as_json: AsJson = False,
) -> None:
    """Show parameters, memory, traffic and placement."""
    from medvlfm.recipes import load_recipe

    settings = load_recipe(recipe, overrides or [])
    from medvlfm.plan import describe, plan

    result = plan(settings, gpus, gpu_memory)
    print(json.dumps(result, indent=2) if as_json else describe(result))


@app.command()
def fetch(recipe: RecipeName, overrides: Overrides = None, metrics: Metrics = None) -> None:
    """Download what a recipe needs, for nodes without internet."""
    from medvlfm.recipes import load_recipe

    settings = load_recipe(recipe, overrides or [])
    _evaluator(metrics, DEFAULT_PROTOCOL)
    from medvlfm.loading.model import fetch_parts

    fetch_parts(settings, new_run=True)
    say(f"All files of {recipe} are at hand. Jobs that share this HF_HOME need no internet.")


@app.command()
def train(
    recipe: RecipeName,
    data: Shards,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder.")],
    overrides: Overrides = None,
) -> None:
    """Train a captioner. The same command again resumes."""
    from medvlfm.recipes import load_recipe

    settings = load_recipe(recipe, overrides or [])
    from medvlfm.training.job import train

    train(settings, data, out, join())


@app.command()
def caption(
    model: Model,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT... [KEY=VALUE]...", help="Images, folders or shards.")
    ],
    out: CaptionFile = None,
) -> None:
    """Caption images, to standard output or a file."""
    overrides = [text for text in inputs if re.match(r"[\w.]+=", text) and not Path(text).exists()]
    paths = [Path(text) for text in inputs if text not in overrides]
    if not paths:
        raise UserError("There is nothing to caption. Name an image, a folder of images, or shards.")
    _check_new_file(out)
    from medvlfm.evaluation.jobs import caption

    captioned, problems = caption(model, paths, overrides, join())
    if captioned:
        _write_captions(captioned, out)
    if problems:
        summary = f"{len(problems):,} of {len(problems) + len(captioned):,} images have no caption."
        raise SharedError("\n".join([summary, *problems]))


@app.command()
def evaluate(
    model: Model,
    data: Shards,
    overrides: Overrides = None,
    split: Annotated[str, typer.Option(help="The split to caption.")] = "valid",
    metrics: Metrics = None,
    protocol: Protocol = DEFAULT_PROTOCOL,
    as_json: AsJson = False,
    out: CaptionFile = None,
) -> None:
    """Caption a split and score it."""
    _check_new_file(out)
    evaluator = _evaluator(metrics, protocol)
    from medvlfm.evaluation.jobs import evaluate

    captioned, scores, captioner = evaluate(model, data, split, evaluator, overrides or [], join())
    decode = captioner.recipe.decode.model_dump()
    _print_scores(scores, as_json, model=model, step=captioner.step, split=split, decode=decode)
    if out:
        _write_captions(captioned, out)


@app.command()
def score(
    predictions: Annotated[Path, typer.Argument(help="A table with the columns ID and Caption.")],
    references: Annotated[Path, typer.Argument(help="The same, with the true captions.")],
    metrics: Metrics = None,
    protocol: Protocol = DEFAULT_PROTOCOL,
    as_json: AsJson = False,
) -> None:
    """Score anybody's predictions."""
    from medvlfm.evaluation.scoring import read_pairs

    evaluator = _evaluator(metrics, protocol)
    with join().together():
        pairs = read_pairs(predictions, references)
    _print_scores(evaluator.score(*pairs), as_json)


def _evaluator(metrics: str | None, protocol: str) -> "Evaluator":
    from medvlfm.evaluation.scoring import Evaluator

    return Evaluator(re.findall(r"[^,\s]+", metrics or ""), join(), protocol)


def _check_new_file(path: Path | None) -> None:
    """Before the work, so that none of it is lost."""

    def check() -> None:
        if path:
            if path.exists():
                raise UserError(f"{path} already exists. Choose another --out, or delete it.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            path.unlink()

    join().on_first(check)


def _write_captions(captioned: Sequence["Captioned"], path: Path | None) -> None:
    from medvlfm.data.tables import write_captions

    if not join().first:
        return
    rows = [(row.id, row.caption) for row in captioned]
    if path is None:
        write_captions(sys.stdout, rows)
        return
    with path.open("x", encoding="utf-8", errors="surrogateescape", newline="") as file:
        write_captions(file, rows)
    say(f"Wrote {len(rows):,} captions to {path}.")


def _print_scores(scores: "Scores", as_json: bool, **context: Any) -> None:
    if not join().first:
        return
    if as_json:
        print(json.dumps(context | asdict(scores), indent=2))
        return
    print(f"Protocol {scores.protocol}, {scores.samples:,} samples")
    for name, value in scores.metrics.items():
        baseline = scores.other_images.get(name)
        note = "" if baseline is None else f"  ({baseline:.6f} against other images' references)"
        print(f"{name:8}{value:.6f}{note}")
    for name, reason in scores.missing.items():
        print(f"{name:8}missing. {reason}")


def main() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads do not survive a worker's fork.
    try:
        app(prog_name="medvlfm")
    except SystemExit as ending:
        if not ending.code:
            leave()
        raise
    except SharedError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"Error: {error}", file=sys.stderr)
        leave()
        sys.exit(1)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
