"""The one message of a step that is not gradients: loss values, idle parameters, requests and consistency."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from safedist._gradients.terms import TermKey
from safedist._gradients.weighting import Weighting
from safedist._gradients.window import Window
from safedist._runtime import world
from safedist._runtime.communication import finish, gather_objects, raise_out_of_step, start_sum
from safedist._runtime.signals import Requests
from safedist._wording import by_ranks
from safedist.errors import SafedistError


class Ledger(NamedTuple):
    """The same on every rank."""

    requests: Requests
    has_new_terms: bool
    values: dict[TermKey, float]
    """Of the terms that some rank had."""
    counts: dict[TermKey, float]
    unused: list[bool]
    gradients: list[Tensor]
    gradient_sum: float


def settle(
    window: Window,
    terms: list[TermKey],
    weighting: Weighting,
    idle: list[bool],
    requests: Requests,
    wait_for_gradients: Callable[[], list[Tensor]],
) -> Ledger:
    device, ranks = window.device, world.size()
    data_digest = sum(part.digest + part.total for part in window.parts)
    digest = (data_digest + weighting.signature) % 2**32
    has_new_terms = not set(weighting.totals) <= set(terms)
    flags = [requests.stop, requests.interrupt, has_new_terms, digest, *(key in weighting.totals for key in terms)]
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    sums = [sum(table.get(key, ()), zero) for table in (weighting.totals, weighting.counts) for key in terms]
    message = torch.cat([*sums, torch.tensor(flags + idle, dtype=torch.float64).to(device, non_blocking=True)])
    work = start_sum(message, "gradients") if ranks > 1 else None
    gradients = wait_for_gradients()
    gradient_sum = sum_of_all(gradients, device)
    if work:
        finish(work)
    # The step's only wait for the device.
    *numbers, checksum = torch.cat([message, gradient_sum[None]]).tolist()
    size = len(terms)
    totals, counts = numbers[:size], numbers[size : 2 * size]
    stop, interrupt, new_terms, digests, *rest = numbers[2 * size :]
    if digests != digest * ranks:
        _raise_disagreement(window, data_digest)
    values = {
        key: total if not key.is_mean else total / count if count else total * 0.0
        for key, total, count, present in zip(terms, totals, counts, rest[:size], strict=True)
        if present
    }
    unused = [idle_ranks == ranks for idle_ranks in rest[size:]]
    agreed = Requests(stop > 0, interrupt > 0)
    return Ledger(agreed, new_terms > 0, values, dict(zip(terms, counts, strict=True)), unused, gradients, checksum)


def sum_of_all(gradients: list[Tensor], device: torch.device) -> Tensor:
    """Finite only if every element is. One read of the memory, where isfinite would also write a mask."""
    if not gradients:
        return torch.zeros((), device=device)
    if device.type == "cuda" and not any(gradient.is_sparse for gradient in gradients):
        return torch.nn.utils.get_total_norm(gradients).to(device)
    return torch.stack([gradient.sum().real for gradient in gradients]).sum()


def _raise_disagreement(window: Window, data_digest: int) -> None:
    seen = gather_objects("the digests of the batches", (data_digest, window.samples))
    if len(set(seen)) == 1:
        raise_out_of_step("the end of a forward pass that took other batch-norm layers")
    views = "; ".join(f"{ranks} saw {samples} samples, digest {digest}" for ranks, (digest, samples) in by_ranks(seen))
    raise SafedistError(
        f"the ranks disagree on which samples the global batch holds ({views}).\n"
        "Every rank must build the same loader. A sampler or stream must draw from torch's, NumPy's or Python's global "
        "generator, or from one with a fixed seed. A stream that gives each rank its own samples needs "
        "shards_itself = True."
    )
