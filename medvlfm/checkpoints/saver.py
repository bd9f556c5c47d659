"""Writes checkpoints in the background, while training goes on."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import psutil

from medvlfm.checkpoints.store import CheckpointStore, Progress, Slices
from medvlfm.config import RuntimeConfig
from medvlfm.runtime.ranks import Ranks


class Saver:
    """All ranks make the same calls. Their threads talk over a group of their own."""

    def __init__(self, store: CheckpointStore, config: RuntimeConfig, ranks: Ranks, step: int) -> None:
        self._store, self._config, self._ranks = store, config, ranks.on_thread("saver")
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self.saved_step, self._saved_at = step, time.monotonic()

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= self._config.save_interval

    def save(self, progress: Progress, state: Slices, shapes: dict[str, list[int]]) -> None:
        """Returns once `state` may change again."""
        self.finish()
        views = {kind: list(pieces) for kind, pieces in state.items()}
        on_cpu = sum(values.nbytes for pieces in views.values() for *_, values in pieces if values.is_cpu)
        has_room = 2 * on_cpu * self._ranks.local_size < psutil.virtual_memory().available
        copies = {
            kind: [(name, start, values.to("cpu", copy=has_room)) for name, start, values in pieces]
            for kind, pieces in views.items()
        }
        self._pending = self._thread.submit(self._write, progress.model_copy(deep=True), copies, shapes)
        self.saved_step, self._saved_at = progress.step, time.monotonic()
        if not has_room:
            wait([self._pending])

    def amend(self, progress: Progress) -> None:
        self.finish()
        self._ranks.on_first(lambda: self._store.amend(progress))
        self._prune()

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._pending and self._pending.done():
            self.finish()

    def finish(self) -> None:
        if self._pending:
            self._pending.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, progress: Progress, state: Slices, shapes: dict[str, list[int]]) -> None:
        self._store.save(progress, state, shapes, self._ranks)
        self._prune()

    def _prune(self) -> None:
        self._ranks.on_first(lambda: self._store.prune(self._config.keep_checkpoints))
