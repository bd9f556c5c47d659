"""The training loop. It knows no model: it is given batches, and a task with a loss and validation."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from medvlfm.checkpoints.store import Best, CheckpointStore, Progress
from medvlfm.config import Recipe
from medvlfm.console import progress
from medvlfm.data.order import Purpose, derive_seed
from medvlfm.data.stream import MicroBatch, Stream
from medvlfm.data.workers import prefetch
from medvlfm.errors import SharedError
from medvlfm.runtime.device import Execution, memory_gib
from medvlfm.runtime.engine import MOMENTS, Engine
from medvlfm.runtime.ranks import Ranks
from medvlfm.training.logs import Logs
from medvlfm.training.schedule import learning_rate, total_steps
from medvlfm.training.task import Batch, Task


def _load_step(stream: Stream, collate: Callable[[MicroBatch], Batch], step: int) -> list[Batch]:
    return [collate(samples) for samples in stream.micro_batches(step)]


def load_steps(
    stream: Stream, collate: Callable[[MicroBatch], Batch], steps: range, workers: int
) -> Iterator[list[Batch]]:
    """Call it before the model loads: a worker forked later would keep copies of all that then changes."""
    return prefetch(partial(_load_step, stream, collate), steps, workers)


@dataclass
class Loop:
    task: Task
    steps: Iterator[list[Batch]]
    stream: Stream
    engine: Engine
    recipe: Recipe
    execution: Execution
    ranks: Ranks
    checkpoints: CheckpointStore
    logs: Logs | None  # Only the first rank writes logs.
    state: Progress

    @property
    def total_steps(self) -> int:
        return total_steps(self.recipe.train, self.stream.steps_per_epoch)

    def run(self) -> None:
        state, total = self.state, self.total_steps
        self.task.model.train()
        if self._validation_is_due():  # The last job ended during it.
            self._validate()
        with progress("Training", total, state.step) as advance:
            while state.step < total:
                record = self._train_step()
                state.step += 1
                if self.logs:
                    self.logs.step(state.step, record)
                advance(1, f"epoch {record['epoch']:.2f}  loss {record['loss']:.3f}")
                # Saving comes first, so that a validation that fails or is killed costs no training.
                if self._validation_is_due() or state.step % self.recipe.train.save_every == 0:
                    self._save()
                if self._validation_is_due():
                    self._validate()

    def _validation_is_due(self) -> bool:
        step, interval = self.state.step, self.recipe.train.validate_every or self.stream.steps_per_epoch
        return step > self.state.validated_step and (step == self.total_steps or step % interval == 0)

    def _train_step(self) -> dict[str, float]:
        step, started = self.state.step, time.perf_counter()
        with self.ranks.together():
            batches = next(self.steps)
            waited = time.perf_counter() - started
        (weight,) = self.ranks.sum([sum(batch.weight for batch in batches)])
        # Seeding by step leaves no random state to save.
        torch.manual_seed(derive_seed(self.recipe.seed, Purpose.DROPOUT, step, self.ranks.rank))
        sums: dict[str, torch.Tensor] = {}
        losses = [partial(self._loss, batch, sums) for batch in batches]
        lr = learning_rate(self.recipe.train, step, self.total_steps)
        gradient_norm = self.engine.update(losses, weight, lr)
        *totals, waited = self.ranks.sum([*(value.item() for value in sums.values()), waited])
        if not math.isfinite(sum(totals) + gradient_norm):
            raise SharedError(
                f"Step {step + 1} gave a loss or gradient that is not finite. No checkpoint holds it. "
                "Start a new run with a lower train.lr or a longer train.warmup_steps."
            )
        samples = self.stream.batch_size_at(step)
        return {
            **{name: total / weight for name, total in zip(sums, totals, strict=True)},
            "epoch": (step + 1) / self.stream.steps_per_epoch,
            "samples": samples,
            "tokens": int(weight),
            "grad_norm": gradient_norm,
            "lr": lr,
            **{f"lr_{name}": rate for name, rate in self.engine.rates.items()},
            "samples_per_second": samples / (time.perf_counter() - started),
            "data_wait_seconds": waited / self.ranks.size,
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
        self.task.model.eval()
        # Decoding has new shapes at every layer and token, and each would compile anew.
        with self.engine.whole_weights(), torch.compiler.set_stance("force_eager"):
            validation = self.task.validate(state.step)
        self.task.model.train()
        state.validated_step = state.step
        if validation and self.logs:
            self.logs.validation(state.step, validation)
        score = validation.score if validation else None
        # On a tie the later step wins: it has trained longer.
        if score is not None and (state.best is None or score >= state.best.score):
            state.best = Best(step=state.step, metric=self.recipe.train.select_by, score=score)
        self.ranks.on_first(lambda: self.checkpoints.amend(state))
        self._prune()

    def _save(self) -> None:
        if self.logs:
            self.logs.flush()
        tensors = {kind: self.engine.local_state(kind) for kind in ("weight", *MOMENTS)}
        self.checkpoints.save(self.state, tensors, self.engine.shapes, self.ranks)
        self._prune()

    def _prune(self) -> None:
        self.ranks.on_first(
            lambda: self.checkpoints.prune(self.recipe.runtime.keep_checkpoints, self.state.best)
        )
