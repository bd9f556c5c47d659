"""Imports DeepSpeed, which takes seconds, only where it is used."""

import logging
import os
import warnings
from types import ModuleType

import torch

from medvlfm.runtime.ranks import start_process_group


def import_deepspeed(device: torch.device) -> ModuleType:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed calls these collectives by their older names, and would warn at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if device.type == "cpu":
        # This op takes a minute to build on first use, and leaves files in shared memory.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not torch.distributed.is_initialized():
        start_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(torch.distributed.get_backend())
    return deepspeed
