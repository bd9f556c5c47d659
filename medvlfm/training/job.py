"""The `train` command: checks what it can, builds the parts, then starts or resumes the loop."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from medvlfm.cache import digest
from medvlfm.checkpoints.run import Run
from medvlfm.checkpoints.saver import Saver
from medvlfm.checkpoints.store import Checkpoint, Progress
from medvlfm.config import Recipe
from medvlfm.console import say
from medvlfm.data.dataset import open_dataset
from medvlfm.data.features import FeatureStore
from medvlfm.data.shards import Split
from medvlfm.data.stream import Stream
from medvlfm.errors import Stopped, UserError
from medvlfm.loading.bert import start_from_bert
from medvlfm.loading.model import build_model, fetch_parts, frozen_identity
from medvlfm.loading.placement import place
from medvlfm.loading.tuning import tune
from medvlfm.loading.vocabularies import new_vocabulary
from medvlfm.models.captioner import CaptionModel
from medvlfm.models.vocabulary import Vocabulary
from medvlfm.recipes import shared_by_ranks
from medvlfm.runtime.deepspeed_config import read_deepspeed_config
from medvlfm.runtime.device import Execution
from medvlfm.runtime.engine import Engine
from medvlfm.runtime.ranks import TIMEOUT, Ranks
from medvlfm.runtime.sharding import while_loading
from medvlfm.training.ancestry import Parent, check_same_parent
from medvlfm.training.captioning import CaptioningTask, collate, validation_evaluator
from medvlfm.training.logs import Logs
from medvlfm.training.loop import Loop, load_steps
from medvlfm.training.schedule import total_steps
from medvlfm.training.supervision import job_mailbox, supervised, write_status

# An estimate: a minute of compiling, for a gain of tens of milliseconds a step.
STEPS_WORTH_COMPILING = 1000


def train(recipe: Recipe, data: str | Path, out: Path, ranks: Ranks, init: str | None = None) -> None:
    """`out` changes only once every check has passed."""
    run = Run(out)
    with ranks.together():
        deepspeed_config = read_deepspeed_config(recipe.runtime.deepspeed)
        if ranks.size > 1 and recipe.runtime.timeout > TIMEOUT.total_seconds():
            raise UserError(f"Ranks wait at most {TIMEOUT} for each other. Lower runtime.timeout.")
    ranks.agree(
        shared_by_ranks(recipe) | {"the DeepSpeed file": deepspeed_config, "--init": init is not None}
    )
    evaluator = validation_evaluator(recipe, ranks)
    splits, valid, data_identity = _open_data(recipe, data, ranks)
    parent = _find_parent(run, init, recipe, ranks) if init else None
    execution = place(recipe, ranks, training=True)
    features = FeatureStore(run.features_path, execution.dtype) if recipe.data.cache_features else None
    with ranks.together():
        stream = Stream(splits, recipe, execution.micro_batch, ranks.rank, ranks.size, features)
    total = total_steps(recipe.train, stream.steps_per_epoch)
    if recipe.runtime.compile is None and total < STEPS_WORTH_COMPILING:
        execution = replace(execution, compile=False)

    with ExitStack() as resources:
        ranks.on_first(lambda: resources.enter_context(run.claimed(recipe, data_identity)))
        mailbox = resources.enter_context(job_mailbox(run, ranks))
        last = run.checkpoints.newest_sound(ranks)
        if last and last.manifest.validated_step == total:
            ranks.on_first(lambda: write_status(run, "finished", last.manifest, total))
            say(f"{out} has already finished its {total:,} steps.")
            return
        say(f"ZeRO-3 on {ranks.size} × {execution}, micro-batches of {execution.micro_batch}.")
        origin = run if last else parent.run if parent else None
        with ranks.together():
            fetch_parts(recipe, new_run=origin is None)
        vocabulary = ranks.on_first(
            lambda: origin.read_vocabulary() if origin else new_vocabulary(recipe, stream.some_captions())
        )
        remaining = range(last.manifest.step if last else 0, total)
        steps = load_steps(stream, partial(collate, recipe, vocabulary), remaining, execution.workers)
        with while_loading(execution, ranks):
            model, frozen = _load_model(recipe, vocabulary, execution, last or parent)
        ranks.agree({f"the frozen weights of {key}": fingerprint for key, fingerprint in frozen.items()})
        state = (
            Progress(**dict(last.manifest)) if last else Progress(step=0, frozen=frozen, data=data_identity)
        )

        task = CaptioningTask(model, vocabulary, recipe, execution, valid, evaluator, ranks, features)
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
                run.checkpoints.clear_after(state.step)
                run.record(recipe, data_identity, vocabulary)
                if not last:
                    run.record_ancestry(parent.ancestry() if parent else [])
                if features:
                    values = model.fusion.values_an_image
                    features.check_room(stream.samples * values * execution.dtype.itemsize)
                logs = resources.enter_context(closing(Logs(run, state)))
        saver = resources.enter_context(closing(Saver(run.checkpoints, recipe.runtime, ranks, state.step)))
        try:
            with supervised(run, mailbox, recipe.runtime, state, total, ranks) as stop:
                Loop(task, steps, stream, engine, recipe, execution, ranks, saver, stop, logs, state).run()
        except Stopped as reason:
            say(f"Stopped after step {state.step:,} of {total:,} ({reason}). The same command continues.")
        else:
            if features and ranks.first:
                features.delete()
            best = state.best
            verdict = f" The best is step {best.step:,}, with {best.metric} {best.score:.4f}." if best else ""
            say(f"Finished {total:,} steps in {out}.{verdict}")
        if state.bad_samples:
            say(f"Bad samples that were skipped: {len(state.bad_samples):,}. {run.status_path} lists them.")
        engine.close()


def _open_data(recipe: Recipe, data: str | Path, ranks: Ranks) -> tuple[list[Split], Split | None, str]:
    """The training splits, the validation split, and their identity."""
    dataset, valid_name = open_dataset(data, ranks), recipe.data.valid_split
    with ranks.together():
        splits = [dataset.split(name) for name in recipe.data.train_splits]
        valid = dataset.split(valid_name, " Or set data.valid_split=null.") if valid_name else None
    # The shards' sizes count too, because they decide the order.
    identity = digest([[[s.content_sha256, s.shard_sizes] for s in splits], valid and valid.content_sha256])
    ranks.agree({"the data": identity})
    return splits, valid, identity


def _find_parent(run: Run, init: str, recipe: Recipe, ranks: Ranks) -> Parent | None:
    if ranks.on_first(run.checkpoints.steps):
        ranks.on_first(lambda: check_same_parent(run, init))
        return None
    with ranks.together():
        parent = Parent.find(init, recipe)
        parent.checkpoint.verify(ranks)
    ranks.agree({"the checkpoint of --init": parent.checkpoint.identity})
    return parent


def _load_model(
    recipe: Recipe, vocabulary: Vocabulary, execution: Execution, start: Checkpoint | Parent | None
) -> tuple[CaptionModel, dict[str, str]]:
    """The model, ready to train, and the identity of its frozen parts."""
    model = build_model(recipe, vocabulary, execution)
    frozen = frozen_identity(model)
    if isinstance(start, Checkpoint):
        start.check_fits(frozen, model.trainable_shapes())
    elif start:
        start.give_weights(model, frozen)
        say(f"Starting from step {start.checkpoint.manifest.step:,} of {start.run.folder}.")
    elif recipe.model.qformer.init_from:
        start_from_bert(model.qformer, recipe.model.qformer.init_from)
    tune(model, recipe, execution, training=True)
    if execution.compile:
        model.compile_blocks()
    if execution.checkpointing:
        model.recompute_blocks()
    say(f"{sum(weight.numel() for weight in model.trainable_weights().values()):,} parameters train.")
    if random := [key for key, part in recipe.model.parts.items() if part.weights == "random"]:
        say(f"As the recipe asks, these have random weights: {', '.join(random)}.")
    return model, frozen
