"""An exported model's README, in the form of a hub's model card."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from jinja2 import Environment, PackageLoader, StrictUndefined

from medvlfm.checkpoints.records import Record, read_records, recorded_scores
from medvlfm.checkpoints.run import Run
from medvlfm.checkpoints.store import Checkpoint
from medvlfm.config import PartConfig, Recipe, TowerConfig
from medvlfm.config.kde import AnyRecipe
from medvlfm.loading.sources import Source
from medvlfm.recipes import load_recipe

DATA_LICENCES = {
    "ROCOv2": "CC BY-NC 4.0, so not for commercial use",
    "ROCO": "each figure's own Creative Commons licence, some non-commercial",
    "ImageCLEFmedical": "the challenge's end user agreement",
}


def model_card(name: str, run: Run, recipe: AnyRecipe, checkpoint: Checkpoint, has_index: bool) -> str:
    step, decode = checkpoint.manifest.step, recipe.decode.model_dump()
    scores = [
        record
        for record in recorded_scores(run)
        # Older records lack the keys that were added since.
        if record["step"] == step and all(decode.get(key) == value for key, value in record["decode"].items())
    ]
    if load_recipe(run.recipe_path).decode == recipe.decode:
        validations = (record for record in read_records(run.validation_path) if record["step"] == step)
        scores += [
            record | {"split": f"{recipe.data.valid_split}, during training"} for record in validations
        ]
    templates = Environment(
        loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True, finalize=_as_text
    )
    return templates.get_template("card.md.jinja").render(
        name=name,
        version=version("medvlfm"),
        recipe=recipe,
        generates=isinstance(recipe, Recipe),
        step=step,
        parts=[(key, _shown(part.name), _licence(part)) for key, part in recipe.model.parts.items()],
        sources=run.read_sources(),
        data_licences=DATA_LICENCES,
        ancestors=len(run.read_ancestry()),
        scores=[record | {"rows": _rows(record)} for record in scores],
        has_index=has_index,
    )


def without_folder(metric: str) -> str:
    """A scoring model's hub id stays whole, and a local one keeps only its own name."""
    name, _, model = metric.partition(":")
    is_local = (
        model.startswith(("/", "~", "."))
        or model.count("/") > 1
        or (model and Path(model.partition("#")[0]).exists())
    )
    return f"{name}:{Path(model).name}" if is_local else metric


def _rows(record: Record) -> Iterator[tuple[str, str, str, str]]:
    for metric, value in record["metrics"].items():
        shown, bounds = without_folder(metric), record["intervals"].get(metric)
        full, short = (text.partition(":")[2].partition("#")[0] for text in (metric, shown))
        method = record["methods"][metric]
        if (
            Path(method.partition(",")[0]).is_absolute() and not full
        ):  # ClinicalBLEURT is always the user's copy.
            full, short = method, Path(method).name
        yield (
            shown,
            f"{value:.4f}",
            "{:.4f} to {:.4f}".format(*bounds) if bounds else "",
            method.replace(full, short),
        )


def _as_text(value: Any) -> str:
    """Names must not become Markdown or HTML."""
    return re.sub(r"([\\`*<>\[\]|&!]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))


def _shown(name: str) -> str:
    return f"{Path(name).name} (a local copy)" if Path(name).is_absolute() else name


def _licence(part: PartConfig) -> str:
    """As the part's own card states it."""
    if part.weights == "random":
        return "none: its weights are random"
    from_timm = isinstance(part, TowerConfig) and part.library == "timm" and "/" not in part.name
    with suppress(Exception):  # Offline, gated, or without a card.
        card = ModelCard.load(Source(f"timm/{part.name}" if from_timm else part.name).need("README.md")).data
        if licence := card.get("license_name") or card.get("license"):
            return str(licence)
    return "not known here: see its source"
