"""Putting the model in the state to evaluate in, and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from safedist._compat import BatchNorm
from safedist._runtime import world
from safedist._runtime.communication import copy_from_first_rank, gather_objects
from safedist._runtime.fingerprints import fingerprint


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # train() comes first, since a module may do more there than set its flag.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, training in modes:
            module.training = training


def batch_statistics_concerns(model: nn.Module) -> Iterator[str]:
    names = [
        name or "the model"
        for name, module in model.named_modules()
        if isinstance(module, BatchNorm) and (module.training or module.running_mean is None)
    ]
    if names and world.size() > 1:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield (
            f"the scores depend on the number of ranks: in evaluation, batch norm in {names[0]}{others} takes its "
            "statistics from each rank's part of a batch. Give it track_running_stats=True, and leave it in eval mode."
        )


@contextmanager
def first_ranks_buffers(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The scores are then those of the model that gets saved, also where each rank keeps its own statistics."""
    differing = _differing_buffers(model) if world.size() > 1 else []
    own = [buffer.clone() for buffer in differing]
    copy_from_first_rank(differing, device)
    try:
        yield
    finally:
        for buffer, values in zip(differing, own, strict=True):
            buffer.detach().copy_(values)


def _differing_buffers(model: nn.Module) -> list[torch.Tensor]:
    buffers = {name: buffer for name, buffer in model.named_buffers() if not nn.parameter.is_lazy(buffer)}
    own = {name: ((tuple(buffer.shape), buffer.dtype), fingerprint(buffer)) for name, buffer in buffers.items()}
    everyones = gather_objects("the model's buffers", own)
    differing = []
    for name in everyones[0]:
        layouts, values = zip(*(ranks_own.get(name, (None, None)) for ranks_own in everyones), strict=True)
        # A buffer whose shape differs between ranks is a cache that follows the inputs.
        if len(set(layouts)) == 1 and len(set(values)) > 1:
            differing.append(buffers[name])
    return differing
