"""The `train` command: checks what it can, builds the parts, then starts or resumes the loop."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from medvlfm.checkpoints.run import Run
from medvlfm.checkpoints.store import Checkpoint, Progress
from medvlfm.config import Recipe
from medvlfm.console import say
from medvlfm.data.shards import Split, open_split
from medvlfm.data.stream import Stream
from medvlfm.loading.bert import start_from_bert
from medvlfm.loading.model import build_model, fetch_parts, frozen_identity
from medvlfm.loading.placement import place
from medvlfm.loading.vocabularies import new_vocabulary
from medvlfm.models.captioner import CaptionModel
from medvlfm.models.vocabulary import Vocabulary
from medvlfm.runtime.deepspeed_config import read_deepspeed_config
from medvlfm.runtime.device import Execution
from medvlfm.runtime.engine import Engine
from medvlfm.runtime.ranks import Ranks
from medvlfm.runtime.sharding import while_loading
from medvlfm.training.captioning import CaptioningTask, collate, validation_evaluator
from medvlfm.training.logs import Logs
from medvlfm.training.loop import Loop, load_steps
from medvlfm.training.schedule import total_steps


def train(recipe: Recipe, data: Path, out: Path, ranks: Ranks) -> None:
    """`out` changes only once every check has passed."""
    run = Run(out)
    evaluator = validation_evaluator(recipe, ranks)
    with ranks.together():
        deepspeed_config = read_deepspeed_config(recipe.runtime.deepspeed)
        splits = [open_split(data, name) for name in recipe.data.train_splits]
        valid = open_split(data, recipe.data.valid_split) if recipe.data.valid_split else None
        data_identity = _data_identity(splits, valid)
    execution = place(recipe, ranks, training=True)
    stream = Stream(splits, recipe, execution.micro_batch, ranks.rank, ranks.size)
    total = total_steps(recipe.train, stream.steps_per_epoch)

    with ExitStack() as resources:
        ranks.on_first(lambda: resources.enter_context(run.claimed(recipe, data_identity)))
        with ranks.together():
            if last := run.checkpoints.last():
                last.verify(ranks)
        if last and last.manifest.validated_step == total:
            ranks.on_first(lambda: run.write_status("finished", **_summary(last.manifest, total)))
            say(f"{out} has already finished its {total:,} steps.")
            return
        say(f"ZeRO-3 on {ranks.size} × {execution}, micro-batches of {execution.micro_batch}.")
        with ranks.together():
            fetch_parts(recipe, new_run=last is None)
        vocabulary = ranks.on_first(
            lambda: run.read_vocabulary() if last else new_vocabulary(recipe, stream.captions())
        )
        remaining = range(last.manifest.step if last else 0, total)
        steps = load_steps(stream, partial(collate, recipe, vocabulary), remaining, execution.workers)
        with while_loading(execution, ranks):
            model, frozen = _load_model(recipe, vocabulary, execution, last)
        state = (
            Progress(**dict(last.manifest)) if last else Progress(step=0, frozen=frozen, data=data_identity)
        )

        task = CaptioningTask(model, vocabulary, recipe, execution, valid, evaluator, ranks)
        engine = Engine(
            model,
            task.parameter_groups(),
            deepspeed_config,
            accumulation=stream.accumulation,
            clip_norm=recipe.train.clip_norm,
            execution=execution,
            ranks=ranks,
        )
        if last:
            engine.restore(state.step, last.read)
            say(f"Resuming after step {state.step:,} of {total:,}.")

        logs = None
        with ranks.together():
            if ranks.first:
                run.record(recipe, data_identity, vocabulary)
                resources.enter_context(_keeping_status(run, state, total))
                run.checkpoints.remove_drafts()
                logs = resources.enter_context(closing(Logs(run, state)))
        Loop(task, steps, stream, engine, recipe, execution, ranks, run.checkpoints, logs, state).run()
        engine.close()

    best = state.best
    verdict = f" The best is step {best.step:,}, with {best.metric} {best.score:.4f}." if best else ""
    say(f"Finished {total:,} steps in {out}.{verdict}")


def _load_model(
    recipe: Recipe, vocabulary: Vocabulary, execution: Execution, last: Checkpoint | None
) -> tuple[CaptionModel, dict[str, str]]:
    """The model, ready to train, and the identity of its frozen parts."""
    model = build_model(recipe, vocabulary, execution)
    frozen = frozen_identity(model)
    if last:
        last.check_fits(frozen, model.trainable_shapes())
    elif recipe.model.qformer.init_from:
        start_from_bert(model.qformer, recipe.model.qformer.init_from)
    if execution.compile:
        model.compile_blocks()
    if execution.checkpointing:
        model.recompute_blocks()
    say(f"{sum(weight.numel() for weight in model.trainable_weights().values()):,} parameters train.")
    if random := [key for key, part in recipe.model.parts.items() if part.weights == "random"]:
        say(f"As the recipe asks, these have random weights: {', '.join(random)}.")
    return model, frozen


def _data_identity(splits: list[Split], valid: Split | None) -> str:
    """The shards' sizes count too, because they decide the order."""
    trained = [
        [split.entry.content_sha256, [shard.samples for shard in split.entry.shards]] for split in splits
    ]
    validated = valid.entry.content_sha256 if valid else None
    return hashlib.sha256(json.dumps([trained, validated]).encode()).hexdigest()


def _summary(state: Progress, total: int) -> dict[str, object]:
    return {"step": state.step, "total_steps": total, "best": state.best.model_dump() if state.best else None}


@contextmanager
def _keeping_status(run: Run, state: Progress, total: int) -> Iterator[None]:
    """Launchers lose exit codes, so the run records how it ended."""
    run.write_status("running", **_summary(state, total))
    try:
        yield
    except KeyboardInterrupt:
        run.write_status("stopped", **_summary(state, total))
        raise
    except Exception as error:
        run.write_status("failed", error=str(error), **_summary(state, total))
        raise
    run.write_status("finished", **_summary(state, total))
