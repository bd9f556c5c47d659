"""Surrounds the loop with all that decides how a job ends, and keeps `status.json` true."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from medvlfm.checkpoints.run import Run, Status
from medvlfm.checkpoints.store import Progress
from medvlfm.config import RuntimeConfig
from medvlfm.errors import SharedError, Stopped, some_of
from medvlfm.runtime.ranks import Ranks
from medvlfm.training.stopping import StopRequest
from medvlfm.training.watchdog import Watchdog


@contextmanager
def job_mailbox(run: Run, ranks: Ranks) -> Iterator[Path]:
    """A folder for this job's ranks alone. Making it also shows that they all see one run folder."""

    def create() -> str:
        for left_over in run.folder.glob(".job-*"):
            shutil.rmtree(left_over, ignore_errors=True)
        (run.folder / (name := f".job-{uuid4().hex}")).mkdir()
        return name

    mailbox = run.folder / ranks.on_first(create)
    try:
        if blind := [str(rank) for rank, sees in enumerate(ranks.gather(mailbox.is_dir())) if not sees]:
            raise SharedError(
                f"{run.folder} is not the same folder for rank {some_of(blind)} as for rank 0. "
                "Put --out on a file system that all machines share."
            )
        yield mailbox
    finally:
        if ranks.first:
            shutil.rmtree(mailbox, ignore_errors=True)


def write_status(run: Run, status: Status, state: Progress, total: int, **details: str) -> None:
    best = state.best.model_dump() if state.best else None
    bad = list(state.bad_samples.values())
    run.write_status(status, **details, step=state.step, total_steps=total, best=best, bad_samples=bad)


@contextmanager
def supervised(
    run: Run, mailbox: Path, config: RuntimeConfig, state: Progress, total: int, ranks: Ranks
) -> Iterator[StopRequest]:
    """Launchers lose exit codes, so the run records how it ended."""

    def report(status: Status, **details: str) -> None:
        if ranks.first:
            write_status(run, status, state, total, **details)

    stop = StopRequest(run, mailbox, config.time_limit)
    watchdog = Watchdog(
        mailbox, ranks, config.timeout, lambda e: write_status(run, "failed", state, total, error=e)
    )
    try:
        with stop.listening(), ranks.stopping_on(stop.reason):
            with watchdog.guarding():
                ranks.on_first(lambda: report("running"))
                yield stop
            ranks.on_first(lambda: report("finished"))
    except (Stopped, KeyboardInterrupt) as ending:
        report("stopped", reason=str(ending) or "SIGINT twice, without saving")
        for path in run.stop_paths if ranks.first else ():
            path.unlink(missing_ok=True)
        raise
    except Exception as error:
        with suppress(OSError):  # On a full disk, the first error is the one to show.
            report("failed", error=str(error))
        raise
