"""Brings the loop its batches. On a GPU, the next one's frozen towers run while this one's step ends."""

import time
from collections import deque
from collections.abc import Iterator

import torch

from medvlfm.data.batch import Batch
from medvlfm.data.loader import TrainLoader
from medvlfm.data.workers import prefetch
from medvlfm.errors import UserError
from medvlfm.training.tasks.base import Task


def load_steps(loader: TrainLoader, task: Task, steps: range) -> Iterator[list[Batch]]:
    """If it can be, before the model loads: a worker forked later keeps copies of all that then changes."""
    return prefetch(
        lambda step: list(map(task.collate, loader.load_step(step))), steps, task.context.execution.workers
    )


class DevicePrefetcher:
    """`prepare` and `take` alternate. Once a step's last batch is taken, `prepare` loads the next step."""

    def __init__(self, steps: Iterator[list[Batch]], task: Task) -> None:
        self._steps, self._task = steps, task
        self._waiting: deque[Batch] = deque()
        # DeepSpeed waits for the main stream several times a step, and exchanges gradients on it.
        self._side_stream = torch.cuda.Stream() if task.context.execution.on_gpu else None
        # This rank's share of the coming step, or why it could not be loaded.
        self.batches: list[Batch] = []
        self.error: Exception | None = None
        self.seconds_waited = 0.0

    def prepare(self) -> None:
        if not self._waiting:
            self._load()
        if self._waiting and self._side_stream:
            # After this wait, the stream may also reuse the memory of the last batch.
            self._side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._side_stream):
                self._waiting[0] = self._task.ahead_of_step(self._waiting[0])

    def take(self) -> Batch:
        if self._side_stream:
            torch.cuda.current_stream().wait_stream(self._side_stream)
        return self._waiting.popleft()

    def _load(self) -> None:
        started = time.perf_counter()
        try:
            self.batches = next(self._steps, [])
        except (UserError, OSError) as error:  # The step that is under way is sound, and must end first.
            self.batches, self.error = [], error
        self.seconds_waited = time.perf_counter() - started
        self._waiting.extend(self.batches)
        # So that the watchdog names a rank whose loader hangs while the others wait within DeepSpeed.
        self._task.context.ranks.heartbeat.exchanges += 1
