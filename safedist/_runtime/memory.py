"""What a rank holds, and what would help when its memory runs out."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safedist._compat import local, tree_leaves
from safedist._runtime import world
from safedist._runtime.failures import add_note_once, is_out_of_memory
from safedist.config import TrainerConfig

_SHARDING = {
    "none": "set shard='optimizer' to divide the optimizer's state between the ranks, or shard='model' to divide all",
    "optimizer": "set shard='model' to divide all of them between the ranks",
    "model": "use more ranks, or give shard_blocks more or smaller blocks",
}
# The interpreter and its libraries, which no setting frees.
_BYTES_AT_IMPORT = psutil.Process().memory_info().rss


def bytes_in_use(device: torch.device) -> int:
    if device.type == "cpu":
        return max(psutil.Process().memory_info().rss - _BYTES_AT_IMPORT, 0)
    try:
        return torch.accelerator.memory_allocated(device)
    except RuntimeError:  # Its allocator does not report to torch.accelerator.
        return getattr(torch.get_device_module(device), "memory_allocated", lambda _: 0)(device)


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(own.numel() * own.element_size() for own in tensors if not nn.parameter.is_lazy(own))


def describe_memory(model: nn.Module, state: str) -> str:
    """`state` says how much of the optimizer's there is."""
    whole, own = _bytes_of(model.parameters()), _bytes_of(map(local, model.parameters()))
    weights = f"all {_size(whole)}" if own == whole else f"{_size(own)} of the {_size(whole)}"
    return (
        f"{'each rank' if world.size() > 1 else 'the process'} holds {weights} of weights, their gradients, and {state}"
    )


def _size(count: int) -> str:
    unit, name = next(((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB")) if count >= unit), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"


def weights_fill_memory(model: nn.Module, optimizers: Iterable[Optimizer], device: torch.device) -> bool:
    """Whether they, their gradients and the optimizer's state are half of what is in use."""
    weights = list(model.parameters())
    state = [leaf for own in optimizers for leaf in tree_leaves(list(own.state.values())) if isinstance(leaf, Tensor)]
    trained = [weight for weight in weights if weight.requires_grad]
    return 2 * _bytes_of(map(local, (*weights, *trained, *state))) >= bytes_in_use(device)


def advice_on_sharding(config: TrainerConfig) -> str:
    more = "run on several devices, and " * (world.size() == 1)
    cure = _SHARDING[config.shard if world.size() > 1 else "none"]
    return f"The weights, their gradients and the optimizer's state take much of it: {more}{cure}."


@contextmanager
def explaining_lack_of_memory(config: TrainerConfig, is_mostly_weights: Callable[[], bool]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
            is_weights = any(isinstance(caller, Optimizer) for caller in callers) or is_mostly_weights()
            note = (
                f"The memory ran out. {f'{advice_on_sharding(config)} ' * is_weights}These settings need less, and "
                "give the same result: micro_batch_size (a number, or 'auto') and recompute. The last checkpoint is "
                "sound."
            )
            add_note_once(error, "memory", note)
        raise
