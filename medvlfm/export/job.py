"""The `export` command: one small folder that gives a run's captions elsewhere."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from medvlfm.checkpoints.exported import write_weights
from medvlfm.checkpoints.run import INDEX_NAME, Run, find_checkpoint
from medvlfm.checkpoints.store import MANIFEST_NAME
from medvlfm.config import Recipe
from medvlfm.config.kde import AnyRecipe, KdeRecipe
from medvlfm.console import say
from medvlfm.errors import UserError, some_of
from medvlfm.export.card import model_card, without_folder
from medvlfm.inference.captioner import check_index
from medvlfm.inference.generating import needs_index
from medvlfm.recipes import dump_recipe, load_trained_recipe, local_paths
from medvlfm.retrieval.index import Index
from medvlfm.runtime.ranks import Ranks

SCRATCH = ".medvlfm-export-"


def export(model: str, out: Path, overrides: Sequence[str] = (), include_training_data: bool = False) -> None:
    if out.is_file() or any(out.glob("[!.]*")):
        raise UserError(
            f"{out} already exists and is not an empty folder. Choose another --out, or delete it."
        )
    run, checkpoint = find_checkpoint(model)
    recipe, step = load_trained_recipe(run.recipe_path, overrides), checkpoint.manifest.step
    if include_training_data:
        check_index(run, recipe, step, details=True)
    elif isinstance(recipe, KdeRecipe) or needs_index(recipe):
        remedy = "" if isinstance(recipe, KdeRecipe) else " Otherwise export with decode.strategy=beam."
        raise UserError(
            f"{model} captions with the help of its training captions. If you may share those and their "
            f"images' IDs, add --include-training-data.{remedy}"
        )
    checkpoint.verify(Ranks())
    portable = _portable(recipe)
    index = run.index_path(recipe, step) if include_training_data else None
    out.mkdir(parents=True, exist_ok=True)
    for left_over in out.glob(f"{SCRATCH}*"):  # A killed export's may hold training captions.
        shutil.rmtree(left_over)
    with TemporaryDirectory(prefix=SCRATCH, dir=out) as scratch:
        (draft := Run(Path(scratch, "export"))).folder.mkdir()
        write_weights(checkpoint, draft.folder)
        if isinstance(recipe, Recipe):
            draft.record_vocabulary(run.read_vocabulary())
        if index and index.is_file():
            Index.read(index).write(draft.folder / INDEX_NAME)
        has_index = (draft.folder / INDEX_NAME).is_file()
        draft.recipe_path.write_text(dump_recipe(portable), encoding="utf-8")
        draft.record_ancestry([each | {"model": Path(each["model"]).name} for each in run.read_ancestry()])
        draft.record_sources(run.read_sources())
        draft.trained_images.begin(run.trained_images.read())
        (draft.folder / "README.md").write_text(
            model_card(out.resolve().name, run, recipe, checkpoint, has_index), encoding="utf-8"
        )
        for path in sorted(draft.folder.iterdir(), key=lambda path: path.name == MANIFEST_NAME):
            shutil.move(path, out)
    size = sum(path.stat().st_size for path in out.rglob("*"))
    say(f"Wrote step {step:,} of {model} to {out} ({size / 1e6:,.1f} MB). Read its README.md first.")
    if local := local_paths(portable):
        say(f"Its recipe.yaml keeps local paths, whose files others need too: {some_of(local)}.")


def _portable(recipe: AnyRecipe) -> AnyRecipe:
    """Without this cluster's settings, and the folders that only training needed."""
    tree = recipe.model_dump()
    tree["runtime"] = {
        key: tree["runtime"][key] for key in ("precision", "caption_batch")
    }  # They affect rounding.
    train = tree["train"]
    train |= {
        "metrics": list(map(without_folder, train["metrics"])),
        "select_by": without_folder(train["select_by"]),
    }
    if isinstance(recipe, Recipe):
        tree["reward"]["metrics"] = recipe.reward.metrics and list(map(without_folder, recipe.reward.metrics))
        if Path(start := recipe.model.qformer.init_from or "").is_absolute():
            tree["model"]["qformer"]["init_from"] = Path(start).name
    return recipe.model_validate(tree)
