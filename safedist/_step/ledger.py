"""The one message of an update that is not gradients: loss values, idle parameters, requests and consistency."""

from typing import NamedTuple

import torch
from torch import Tensor

from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import finish, gather_objects, start_sum
from safedist._runtime.signals import Requests
from safedist._step.gradients import Gradients, sum_of_all
from safedist._step.terms import TermKey
from safedist._step.weighting import Weighting
from safedist._step.window import Window
from safedist._wording import by_ranks
from safedist.errors import SafedistError


class Ledger(NamedTuple):
    """The same on every rank."""

    requests: Requests
    has_news: bool
    """Whether some rank met a term, or a collective, that the plan lacks."""
    values: dict[TermKey, float]
    """Of the terms that some rank had."""
    counts: dict[TermKey, float]
    unused: list[bool]
    partly_idle: tuple[int, ...]
    """The parameters that some ranks used, and others did not."""
    gradient_sum: float

    def with_ignored_labels(self, samples: int) -> list[TermKey]:
        return [key for key in self.values if key.kind == "labels" and self.counts[key] != samples]

    @property
    def losses(self) -> dict[str, float]:
        losses: dict[str, float] = {}
        for key, value in self.values.items():
            losses[key.name] = losses.get(key.name, 0.0) + value
        return losses


def exchange_ledger(
    state: RunState, window: Window, weighting: Weighting, gradients: Gradients, requests: Requests
) -> Ledger:
    """It travels beside the gradients, and returns when both have arrived."""
    device, ranks, optimizers = window.device, world.size(), state.optimizers
    terms = state.plans[window.optimizer].terms
    digest = sum(part.digest + part.total for part in window.parts) % 2**32
    rates = optimizers.digest_of_rates(window.optimizer)
    has_news = weighting.lacks_relay or not set(weighting.totals) <= set(terms)
    flags = [requests.wants_stop, requests.interrupt, bool(now.doubts), requests.lost_rows, has_news, digest, rates]
    flags += [key in weighting.totals for key in terms]
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    sums = [sum(table.get(key, ()), zero) for table in (weighting.totals, weighting.counts) for key in terms]
    from_host = torch.tensor(flags + gradients.idle, dtype=torch.float64).to(device, non_blocking=True)
    message = torch.cat([*sums, from_host])
    work = start_sum(message, "gradients") if ranks > 1 else None
    gradient_sum: Tensor = sum_of_all(gradients.wait(), device)
    if work:
        finish(work)
    # The step's only wait for the device.
    *numbers, checksum = torch.cat([message, gradient_sum[None]]).tolist()
    size = len(terms)
    totals, counts = numbers[:size], numbers[size : 2 * size]
    stop, interrupt, doubt, lost_rows, new_terms, digests, all_rates, *rest = numbers[2 * size :]
    if digests != digest * ranks:
        _raise_disagreement(window, digest)
    if all_rates != rates * ranks:
        optimizers.require_equal_settings()
    values = {
        key: total if key.kind != "mean" else total / count if count else total * 0.0
        for key, total, count, present in zip(terms, totals, counts, rest[:size], strict=True)
        if present
    }
    unused = [idle_ranks == ranks for idle_ranks in rest[size:]]
    partly_idle = tuple(index for index, idle_ranks in enumerate(rest[size:]) if 0 < idle_ranks < ranks)
    agreed = Requests(stop > 0, interrupt > 0, doubt > 0, lost_rows > 0)
    return Ledger(agreed, new_terms > 0, values, dict(zip(terms, counts, strict=True)), unused, partly_idle, checksum)


def _raise_disagreement(window: Window, digest: int) -> None:
    seen = gather_objects("the digests of the batches", (digest, window.samples))
    views = "; ".join(f"{ranks} saw {samples} samples, digest {digest}" for ranks, (digest, samples) in by_ranks(seen))
    raise SafedistError(
        f"the ranks disagree on which samples the global batch holds ({views}).\n"
        "Every rank must build the same loader. A sampler or stream must draw from torch's, NumPy's or Python's global "
        "generator, or from one with a fixed seed. A stream that gives each rank its own samples needs "
        "shards_itself = True."
    )
