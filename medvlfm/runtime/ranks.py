"""The processes of one job, and the small messages between them."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from medvlfm.errors import SharedError, UserError

# Ranks wait for each other through model downloads and METEOR.
TIMEOUT = timedelta(hours=1)

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Messages travel between CPUs, so they never wait for a GPU. One process alone imports no torch."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return max(1, (usable or 1) // self.local_size)

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        import torch

        totals = torch.tensor(values, dtype=torch.float64)
        torch.distributed.all_reduce(totals, group=self.group)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            import torch

            torch.distributed.all_gather_object(values, value, group=self.group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends as a barrier, and raises any rank's mistake on all, so none waits for one that left.

        The body must not talk to other ranks.
        """
        message = None
        try:
            yield
        except (UserError, OSError) as error:
            message = str(error)
        if self.sum([message is not None])[0]:
            raise SharedError(next(filter(None, self.gather(message))))

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank and gives all ranks its result."""
        with self.together():
            result: Any = work() if self.first else None
        return self.gather(result)[0]


@cache
def join() -> Ranks:
    """Joins the job that `deepspeed` or `torchrun` started, if one did."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1:
        return Ranks()
    import torch

    local_rank = int(os.environ["LOCAL_RANK"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))
    if torch.cuda.is_available():
        if local_rank >= torch.cuda.device_count():
            raise UserError(
                f"{local_size} ranks were started on a machine with {torch.cuda.device_count()} GPUs. "
                "Start one rank for each GPU."
            )
        torch.cuda.set_device(local_rank)
    start_process_group(timeout=TIMEOUT)
    group = torch.distributed.new_group(backend="gloo", timeout=TIMEOUT)
    return Ranks(torch.distributed.get_rank(), size, local_rank, local_size, group)


def start_process_group(**options: Any) -> None:
    import torch

    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **options)


def leave() -> None:
    """For an ending that all ranks share. A rank that fails alone must not wait for the others."""
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
