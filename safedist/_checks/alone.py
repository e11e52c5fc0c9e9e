"""Making one rank the one process that the job must equal, also for a program that calls `torch.distributed`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist

from safedist._runtime import world
from safedist._runtime.activity import is_users


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _gather(tensor_list: list[Any], tensor: Any, *_: Any, **__: Any) -> None:
    tensor_list[0].detach().copy_(tensor.detach())


def _gather_into(output_tensor: Any, input_tensor: Any, *_: Any, **__: Any) -> None:
    output_tensor.detach().copy_(input_tensor.detach().view_as(output_tensor))


_IN_A_WORLD_OF_ONE: dict[str, Callable[..., Any]] = {
    "get_world_size": lambda *_, **__: 1,
    "get_rank": lambda *_, **__: 0,
    "all_reduce": _nothing,
    "broadcast": _nothing,
    "barrier": _nothing,
    "all_gather": _gather,
    "all_gather_into_tensor": _gather_into,
}


@contextmanager
def alone() -> Iterator[None]:
    """Any other collective of the program's makes the check fail, and so cannot hang."""
    originals = {name: getattr(dist, name) for name in _IN_A_WORLD_OF_ONE}
    vars(dist).update({name: partial(_by_caller, own, originals[name]) for name, own in _IN_A_WORLD_OF_ONE.items()})
    try:
        with world.pretending_to_be_alone():
            yield
    finally:
        vars(dist).update(originals)


def _by_caller(for_user: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Sharded weights and the watchdog still need the real group.
    return (for_user if is_users(sys._getframe(1).f_code.co_filename) else original)(*args, **kwargs)
