"""Runs a training job: checks what it can, builds the parts, then starts or resumes the loop."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from medvlfm.builders.model_source import check_access
from medvlfm.builders.towers.build import with_own_sizes
from medvlfm.config.compare import shared_by_ranks
from medvlfm.config.load import check_paths_given
from medvlfm.config.schema import Recipe
from medvlfm.data.dataset import TrainDataset
from medvlfm.data.feature_cache import FeatureCache
from medvlfm.data.loader import TrainLoader
from medvlfm.data.sample_sizes import SampleSizes
from medvlfm.data.sampler import TrainSampler
from medvlfm.data.shards.shard_set import describe_splits, open_shards
from medvlfm.data.shards.split import Split
from medvlfm.distributed.deepspeed_config import read_deepspeed_config
from medvlfm.distributed.device import Execution
from medvlfm.distributed.process_group import TIMEOUT, Ranks
from medvlfm.distributed.zero3 import Zero3Engine
from medvlfm.errors import Stopped, UserError
from medvlfm.family import Family
from medvlfm.inference.tower_features import cache_within, lasting_cache_folder
from medvlfm.models.base import Model
from medvlfm.planning.checks.fast_paths import without_failing_paths
from medvlfm.planning.placement import plan_placement
from medvlfm.runs.checkpoint import Checkpoint
from medvlfm.runs.manifest import TrainState
from medvlfm.runs.run import Run
from medvlfm.runs.saver import AsyncSaver
from medvlfm.training.caching import as_begun, cache_with_room, wants_cache
from medvlfm.training.context import TrainContext
from medvlfm.training.data_defaults import log_images_left_out, with_data_defaults
from medvlfm.training.faults.supervision import job_folder, supervised, write_status
from medvlfm.training.init_checkpoint import InitCheckpoint, check_same_parent
from medvlfm.training.logs import Logs
from medvlfm.training.loop import TrainLoop
from medvlfm.training.prefetcher import DevicePrefetcher, load_steps
from medvlfm.training.preflight import check_before_training
from medvlfm.training.retrieved_captions import TrainingNeighbours
from medvlfm.training.schedule import total_steps
from medvlfm.training.tasks.base import Task
from medvlfm.training.validation import validation_evaluator
from medvlfm.utils.cache import digest
from medvlfm.utils.console import log
from medvlfm.utils.permissions import readable_like
from medvlfm.utils.wording import count_of

# An estimate: a minute of compiling, for a gain of tens of milliseconds a step.
STEPS_WORTH_COMPILING = 1000
# Their number of images varies, and the towers' last batch is filled up.
STATIC_BATCH_OF_STUDIES = 16


def train(recipe: Recipe, data: str | Path, out: Path, ranks: Ranks, init: str | None = None) -> None:
    """`out` changes only once every check has passed."""
    run = Run(out)
    ranks.check_same({"--init": init is not None})
    resumes = bool(ranks.on_main(run.checkpoints.steps))
    parent = InitCheckpoint.find(init, ranks) if init and not resumes else None
    with ranks.sharing_errors():
        origin_recipe = _recipe_of(run if resumes else parent.run if parent else None, recipe.family)
        check_paths_given(recipe)
        check_access(recipe.model.parts.values())
        recipe = with_own_sizes(recipe.inheriting(origin_recipe) if origin_recipe else recipe)
        recipe = as_begun(recipe, _recipe_of(run, recipe.family))
        if parent:
            parent.check_fits(recipe)
        elif init and ranks.is_main:
            check_same_parent(run, init)
    deepspeed_config = _check_launch(recipe, ranks)
    evaluator = validation_evaluator(recipe, ranks)
    dataset, valid, data_identity = _open_data(recipe, data, ranks)
    with ranks.sharing_errors():
        recipe = with_data_defaults(recipe, dataset, origin_recipe)
    family, sizes = Family.of(recipe), SampleSizes.of(dataset, recipe.data)
    family.check_training(ranks, has_weights=resumes or parent is not None)
    execution = plan_placement(
        recipe, lambda dtype: family.footprint(dtype).for_data(sizes), ranks, training=True
    )
    with ranks.sharing_errors():
        sampler = TrainSampler(dataset, recipe, execution.micro_batch, ranks.rank, ranks.world_size)
    caches = wants_cache(family, sampler, execution)
    if (lasting := lasting_cache_folder()) and not caches:
        log("MEDVLFM_FEATURE_CACHE is not used: this run crops, trains a tower, or reads no image twice.")
        lasting = None
    ranks.check_same({"the use of MEDVLFM_FEATURE_CACHE": lasting is not None})
    own_cache, features = FeatureCache(run.features_path, execution.dtype), None
    if caches and not lasting:
        features = ranks.on_main(lambda: cache_with_room(family, sampler, valid, run, execution))
    total = total_steps(recipe.train, sampler.steps_per_epoch)
    if recipe.runtime.compile is None and total < STEPS_WORTH_COMPILING:
        execution = replace(execution, compile=False)

    with ExitStack() as resources:
        # Its vocabulary and record of images carry over. An export without that record is fit to share.
        if parent and (not parent.run.is_export or parent.run.trained_images.folder.is_dir()):
            resources.enter_context(readable_like([parent.run.recipe_path], out))
        ranks.on_main(lambda: resources.enter_context(run.claimed(recipe, data_identity)))
        job_dir = resources.enter_context(job_folder(run, ranks))
        last = run.checkpoints.newest_sound(ranks)
        is_indexed = not family.index_size(1) or ranks.on_main(run.index_path(recipe, total).is_file)
        if last and last.manifest.validated_step == total and is_indexed:
            _check_frozen_parts(family, run, last, execution, ranks)
            ranks.on_main(lambda: write_status(run, "finished", last.manifest, total))
            log(f"{out} has already finished its {count_of(total, 'steps')}.")
            return
        remaining = range(last.manifest.step if last else 0, total)
        check_before_training(family, execution, run, len(remaining), ranks, cached=bool(features or lasting))
        execution = without_failing_paths(execution, recipe, ranks)
        log(f"ZeRO-3 on {ranks.world_size} × {execution}, micro-batches of {execution.micro_batch}.")
        if total <= recipe.train.warmup_steps and not recipe.train.max_steps:
            log(
                f"This run's {total:,} steps end within its warm-up of {recipe.train.warmup_steps:,}, so it "
                "will learn little. With so few images, raise train.epochs, or fine-tune with --init."
            )
        log_images_left_out(recipe, dataset)
        if features:
            made_by = [data_identity, recipe.data.model_dump(), execution.device.type]
            ranks.on_main(lambda: features.begin(made_by, resumed=last is not None))
        elif not last:  # A checkpoint of this job would vouch for what an earlier one left.
            ranks.on_main(own_cache.delete)
        origin = run if last else parent.run if parent else None
        with ranks.sharing_errors():
            family.fetch(new_run=origin is None)
            loader = TrainLoader(sampler, recipe, features, family.resizer())
        task = family.task(
            TrainContext(run, sampler, valid, evaluator, features, execution, ranks, caches), origin
        )
        # It takes the towers to find the captions that a prompt quotes, and their place in a lasting cache.
        steps = None if recipe.data.captions_in_prompt or lasting else load_steps(loader, task, remaining)
        frozen = _load_model(task, last or parent)
        state = (
            TrainState(**dict(last.manifest))
            if last
            else TrainState(step=0, frozen=frozen, data=data_identity)
        )
        engine = Zero3Engine(
            task.model,
            task.parameter_groups(),
            deepspeed_config,
            accumulation=sampler.accumulation,
            clip_norm=recipe.train.clip_norm,
            execution=execution,
            ranks=ranks,
        )
        if last:
            engine.restore(state.step, last.read)
            log(f"Resuming after step {state.step:,} of {total:,}.")

        logs = None
        with ranks.sharing_errors():
            if ranks.is_main:
                _record(task, state, parent)
                logs = resources.enter_context(closing(Logs(run, state, total, recipe.runtime.trackers)))
        saver = resources.enter_context(
            closing(AsyncSaver(run.checkpoints, recipe.runtime, ranks, state.step))
        )
        try:
            with supervised(run, job_dir, recipe.runtime, state, total, ranks) as stop:
                if lasting:
                    with ranks.sharing_errors():
                        cache = cache_within(lasting, family, task.model, execution)
                    task.context = replace(task.context, feature_cache=cache)
                    loader = TrainLoader(sampler, recipe, cache, family.resizer())
                if recipe.data.captions_in_prompt:
                    task.retrieved_captions = TrainingNeighbours(task).captions
                steps = steps or load_steps(loader, task, remaining)
                TrainLoop(task, DevicePrefetcher(steps, task), engine, saver, stop, logs, state).run()
        except Stopped as reason:
            log(f"Stopped after step {state.step:,} of {total:,} ({reason}). The same command continues.")
        else:
            if ranks.is_main:  # An earlier job may have had room for one.
                own_cache.delete()
            best = state.best
            verdict = f" The best is step {best.step:,}, with {best.metric} {best.score:.4f}." if best else ""
            log(f"Finished {count_of(total, 'steps')} in {out}.{verdict}")
        if state.bad_samples:
            log(f"Bad samples that were skipped: {len(state.bad_samples):,}. {run.status_path} lists them.")
        engine.close()


def _recipe_of(origin: Run | None, family: str) -> Recipe | None:
    """Of the run that training goes on from, on which some defaults depend."""
    earlier = origin.trained_recipe() if origin and origin.recipe_path.is_file() else None
    return earlier if earlier and earlier.family == family else None


def _check_frozen_parts(
    family: Family, run: Run, last: Checkpoint, execution: Execution, ranks: Ranks
) -> None:
    """For a finished run, unless they come from the same places on the hub."""
    names, old = (
        [part.name for part in each.model.parts.values()] for each in (family.recipe, run.trained_recipe())
    )
    if not any(ranks.all_gather(names != old or any(Path(name).is_absolute() for name in names))):
        return
    with ranks.sharing_errors():
        family.fetch(new_run=False)
        vocabulary = family.read_vocabulary(run)
    family.load(vocabulary, execution, ranks, last.check_fits, training=False)


def _check_launch(recipe: Recipe, ranks: Ranks) -> dict[str, Any]:
    """Returns DeepSpeed's settings."""
    with ranks.sharing_errors():
        deepspeed_config = read_deepspeed_config(recipe.runtime.deepspeed)
        if ranks.world_size > 1 and recipe.runtime.timeout > TIMEOUT.total_seconds():
            raise UserError(f"Ranks wait at most {TIMEOUT} for each other. Lower runtime.timeout.")
    ranks.check_same(shared_by_ranks(recipe) | {"the DeepSpeed file": deepspeed_config})
    return deepspeed_config


def _open_data(recipe: Recipe, data: str | Path, ranks: Ranks) -> tuple[TrainDataset, Split | None, str]:
    """The training splits, the validation split, and their identity."""
    shards, valid_name = open_shards(data, ranks), recipe.data.valid_split
    with ranks.sharing_errors():
        splits = [shards.split(name) for name in recipe.data.train_splits]
        valid = shards.split(valid_name, " Or set data.valid_split=null.") if valid_name else None
        bare = [split.name for split in (*splits, valid) if split and not split.has_captions]
        if bare and not recipe.predicts_labels:
            raise UserError(f"The split {bare[0]} has no captions. Train and validate on splits that have.")
    # The shards' sizes count too, because they decide the order.
    identity = digest([[[s.content_sha256, s.shard_sizes] for s in splits], valid and valid.content_sha256])
    ranks.check_same({"the data": identity})
    return TrainDataset(splits), valid, identity


def _load_model(task: Task, start: Checkpoint | InitCheckpoint | None) -> dict[str, str]:
    """Makes the task's model ready to train, and returns the identity of its frozen parts."""
    recipe, execution, ranks = task.recipe, task.context.execution, task.context.ranks

    def set_weights(model: Model, frozen: dict[str, str]) -> None:
        if start is None:
            task.family.init_weights(model)
        elif isinstance(start, Checkpoint):
            start.check_fits(model, frozen)  # The engine restores its weights, each rank its own share.
        else:
            start.give_weights(model, frozen)
            log(f"Starting from step {start.checkpoint.manifest.step:,} of {start.run.folder}.")

    model, frozen = task.family.load(task.vocabulary, execution, ranks, set_weights, training=True)
    with ranks.sharing_errors():
        task.attach(model)
    if execution.on_gpu or execution.compile:
        samples = task.context.sampler.largest_micro_batch
        model.static_batch = min(samples, STATIC_BATCH_OF_STUDIES) if recipe.data.takes_studies else samples
    if execution.compile:
        model.compile_blocks()
    if execution.checkpointing:
        model.checkpoint_blocks()
    log(f"{sum(weight.numel() for weight in model.trainable_weights().values()):,} parameters train.")
    if random := [key for key, part in recipe.model.parts.items() if part.weights == "random"]:
        log(f"As the recipe asks, these have random weights: {', '.join(random)}.")
    ranks.check_same({f"the frozen weights of {key}": fingerprint for key, fingerprint in frozen.items()})
    return frozen


def _record(task: Task, state: TrainState, parent: InitCheckpoint | None) -> None:
    """The first changes to the run's folder."""
    run, context = task.context.run, task.context
    run.checkpoints.clear_after(state.step)
    run.record(task.recipe, state.data)
    if task.vocabulary:
        run.record_vocabulary(task.vocabulary)
    if not state.step:
        # An earlier job may have had other towers: only a checkpoint vouches for them.
        run.index_path(task.recipe, 0).unlink(missing_ok=True)
        run.record_ancestry(parent.ancestry() if parent else [])
        run.record_sources(describe_splits(context.sampler.dataset.splits))
        run.trained_images.begin(parent.run.trained_images.read() if parent else ())
