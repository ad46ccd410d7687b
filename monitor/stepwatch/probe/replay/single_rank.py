"""Lets a script that was written for many ranks run in one process, as the only rank of its group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
import wrapt


def run_as_the_only_rank() -> None:
    initialise = dist.init_process_group

    @functools.wraps(initialise)
    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> None:
        initialise(backend, rank=0, world_size=1, store=dist.HashStore() if hasattr(dist, "HashStore") else None)

    def spawn(fn: Callable[..., Any], args: Sequence[Any] = (), *others: Any, **options: Any) -> None:
        fn(0, *args)

    for module in (dist, dist.distributed_c10d):
        vars(module)["init_process_group"] = init_process_group
    vars(torch.multiprocessing).update(spawn=spawn, start_processes=spawn)
    for name in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
        wrapt.register_post_import_hook(_leave_whole, name)


def _leave_whole(fsdp: Any) -> None:
    """A model that is not sharded can be run again, which is how the op and the line are found."""
    if hasattr(fsdp, "fully_shard"):
        fsdp.fully_shard = functools.wraps(fsdp.fully_shard)(lambda module, **options: module)
