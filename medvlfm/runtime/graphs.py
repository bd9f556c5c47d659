"""Records a function's GPU kernels once, so that running it again takes one launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from medvlfm.console import say

Replay = Callable[[], Tensor]


def record(work: Replay, pool: Any, stream: torch.cuda.Stream) -> Replay:
    """`work` must read only tensors that stay in place, and be harmless to repeat. Replays share one output.

    Work that waits for the GPU cannot be recorded, and comes back as it is.
    """
    mode = torch.cuda.get_sync_debug_mode()
    work()  # Libraries set themselves up on a first call, and may wait for the GPU then.
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        say("This language model waits for the GPU within a step, so it decodes without CUDA graphs.")
        return work
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    graph = torch.cuda.CUDAGraph()
    # Other threads pin the next batch and watch NCCL meanwhile.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        output = work()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def recorder() -> Callable[[Replay], Replay]:
    """Its recordings share their working memory, so each output must be used before the next replay."""
    # A graph that is destroyed frees its stream's cuBLAS workspace, so recorders share no stream.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    return lambda work: record(work, pool, stream)
