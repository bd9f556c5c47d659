"""The training loop. It knows no model: it is given batches, and a task with a loss and validation."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from medvlfm.checkpoints.saver import Saver
from medvlfm.checkpoints.store import Best, Progress
from medvlfm.config.kde import AnyRecipe
from medvlfm.console import progress, say
from medvlfm.data.order import Purpose, derive_seed
from medvlfm.data.shards import Damage, check_damage
from medvlfm.data.stream import MicroBatch, Stream
from medvlfm.data.workers import prefetch
from medvlfm.errors import SharedError, Stopped
from medvlfm.runtime.device import Execution, memory_gib
from medvlfm.runtime.engine import MOMENTS, Engine
from medvlfm.runtime.ranks import Ranks
from medvlfm.training.logs import Logs
from medvlfm.training.schedule import learning_rate, total_steps
from medvlfm.training.stopping import StopRequest
from medvlfm.training.task import Batch, Task

LEAST_BAD_ALLOWED, SHARE_BAD_ALLOWED = 5, 0.001


class Step(NamedTuple):
    """One rank's share of a global batch."""

    batches: list[Batch]
    damage: Damage
    pixel_hashes: list[str]


def _load_step(stream: Stream, collate: Callable[[MicroBatch], Batch], step: int) -> Step:
    loaded = stream.micro_batches(step)
    damage = {key: why for part in loaded for key, why in part.damage.items()}
    return Step(
        list(map(collate, loaded)), damage, [pixels for part in loaded for pixels in part.pixel_hashes]
    )


def load_steps(
    stream: Stream, collate: Callable[[MicroBatch], Batch], steps: range, workers: int
) -> Iterator[Step]:
    """Call it before the model loads: a worker forked later would keep copies of all that then changes."""
    return prefetch(partial(_load_step, stream, collate), steps, workers)


@dataclass
class Loop:
    task: Task
    steps: Iterator[Step]
    stream: Stream
    engine: Engine
    recipe: AnyRecipe
    execution: Execution
    ranks: Ranks
    saver: Saver
    stop: StopRequest
    logs: Logs | None  # Only the first rank writes logs.
    state: Progress
    _save_wait: float = 0

    @property
    def total_steps(self) -> int:
        return total_steps(self.recipe.train, self.stream.steps_per_epoch)

    def run(self) -> None:
        """Raises Stopped, once all that was trained is saved, if it is asked to end early."""
        self.task.model.train()
        try:
            self.ranks.check_stop()
            if self._validation_is_due():  # The last job ended during it.
                self._validate()
            with progress("Training", self.total_steps, self.state.step) as advance:
                while self.state.step < self.total_steps:
                    record = self._train_step()
                    advance(1, f"epoch {record['epoch']:.2f}  loss {record['loss'] or 0:.3f}")
                    self._after_step(record)
        except Stopped:
            self.saver.finish()
            raise

    def _after_step(self, record: dict[str, float | None]) -> None:
        self.stop.has_progressed = True
        with self.ranks.together(votes := [0.0, 0.0]):
            if self.logs:
                self.logs.step(self.state.step, record)
            self.saver.check()
            votes[:] = self.stop.reason() is not None, self.saver.overdue
        # Saving comes first, so that a validation that fails or is killed costs no training.
        if any(votes) or self._validation_is_due() or self.state.step % self.recipe.train.save_every == 0:
            self._save()
        if votes[0] and self.state.step < self.total_steps:
            self.ranks.check_stop()
        if self._validation_is_due():
            self._validate()

    def _validation_is_due(self) -> bool:
        step, interval = self.state.step, self.recipe.train.validate_every or self.stream.steps_per_epoch
        return step > self.state.validated_step and (step == self.total_steps or step % interval == 0)

    def _next_batches(self) -> tuple[list[Batch], float, int]:
        """This rank's micro-batches, and for all ranks their weight and the number of skipped samples."""
        try:
            with self.ranks.together(totals := [0.0, 0.0]):
                batches, damage, pixel_hashes = next(self.steps)
                self.task.setting.run.trained_images.add(pixel_hashes, self.ranks.rank)
                totals[:] = sum(batch.weight for batch in batches), len(damage)
            if totals[1]:
                self._note({key: why for share in self.ranks.gather(damage) for key, why in share.items()})
        except SharedError:
            self._save()  # The steps so far are sound.
            raise
        return batches, totals[0], int(totals[1])

    def _note(self, damage: Damage) -> None:
        known, allowed = self.state.bad_samples, self.recipe.runtime.max_bad_samples
        if allowed is None:
            allowed = max(LEAST_BAD_ALLOWED, int(SHARE_BAD_ALLOWED * self.stream.samples))
        check_damage(damage | known, allowed)
        for key in sorted(damage.keys() - known.keys()):
            say(f"Skipping a bad sample. {damage[key]}")
            known[key] = damage[key]

    def _train_step(self) -> dict[str, float | None]:
        step, started = self.state.step, time.perf_counter()
        batches, weight, skipped = self._next_batches()
        waited = time.perf_counter() - started
        # Seeding by step leaves no random state to save.
        torch.manual_seed(derive_seed(self.recipe.seed, Purpose.DROPOUT, step, self.ranks.rank))
        sums: dict[str, torch.Tensor] = {}
        losses = [partial(self._loss, batch, sums) for batch in batches]
        lr = learning_rate(self.recipe.train, step, self.total_steps)
        gradient_norm = self.engine.update(losses, weight or 1, lr)
        *totals, waited = self.ranks.sum([*(value.item() for value in sums.values()), waited])
        if not math.isfinite(sum(totals) + gradient_norm):
            raise SharedError(
                f"Step {step + 1} gave a loss or gradient that is not finite. No checkpoint holds it. "
                "Start a new run with a lower train.lr or a longer train.warmup_steps."
            )
        self.state.step += 1
        samples = self.stream.batch_size_at(step) - skipped
        save_wait, self._save_wait = self._save_wait, 0
        counts = {name: samples if name in self.task.logged_per_sample else weight for name in sums}
        return {
            **{
                name: total / counts[name] if weight else None
                for name, total in zip(sums, totals, strict=True)
            },
            "epoch": (step + 1) / self.stream.steps_per_epoch,
            "samples": samples,
            "skipped": skipped,
            "tokens": int(weight),
            "grad_norm": gradient_norm,
            "lr": lr,
            **{f"lr_{name}": rate for name, rate in self.engine.rates.items()},
            "samples_per_second": samples / (time.perf_counter() - started),
            "data_wait_seconds": waited / self.ranks.size,
            "save_wait_seconds": save_wait,
            "memory_gib": memory_gib(self.execution.device),
        }

    def _loss(self, batch: Batch, sums: dict[str, torch.Tensor]) -> torch.Tensor:
        device, counts = self.execution.device, float(batch.weight > 0)
        loss = self.task.loss(
            tree_map_only(torch.Tensor, lambda t: t.to(device, non_blocking=True), batch.tensors)
        )
        for name, value in loss.logged.items():
            sums[name] = sums.get(name, 0) + value.detach() * counts
        return loss.objective * counts

    def _validate(self) -> None:
        state = self.state
        self.saver.finish()  # An index may go into the checkpoint's folder.
        self.task.model.eval()
        # Decoding has new shapes at every layer and token, and each would compile anew.
        with self.engine.whole_weights(), torch.compiler.set_stance("force_eager"):
            validation = self.task.validate(state.step, self._note)
        self.task.model.train()
        state.validated_step = state.step
        with self.ranks.together():
            if validation and self.logs:
                self.logs.validation(state.step, validation)
                self.logs.flush()
        # On a tie the later step wins: it has trained longer.
        if validation and (state.best is None or validation.score >= state.best.score):
            state.best = Best(step=state.step, metric=self.recipe.train.select_by, score=validation.score)
        self.saver.amend(state)

    def _save(self) -> None:
        if self.state.step == self.saver.saved_step:
            return
        started = time.perf_counter()
        with self.ranks.together():
            self.task.setting.run.trained_images.flush(self.ranks.rank)
            if self.logs:
                self.logs.flush()
        tensors = {kind: self.engine.local_state(kind) for kind in ("weight", *MOMENTS)}
        self.saver.save(self.state, tensors, self.engine.shapes)
        self._save_wait = time.perf_counter() - started
