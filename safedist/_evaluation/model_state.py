"""Putting the model in the state to evaluate in, and back."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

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


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32's rounding follows the shape of a batch, and so the number of ranks."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    # torch has an older set of switches too. It refuses to read them while they disagree with the newer ones.
    before, older = [switch.fp32_precision for switch in switches], ["highest", True]
    with suppress(RuntimeError):
        older[0] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        older[1] = backends.cudnn.allow_tf32

    def put(matmul: Any, allow_tf32: Any, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = allow_tf32
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    put("highest", False, ["ieee"] * len(switches))
    try:
        yield
    finally:
        put(older[0], older[1], before)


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
