"""Cutting a rank's parts into the micro-batches that go through the loss, and finding a size that fits in memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from safedist._data.cutting import cut_out, micro_batch_rows
from safedist._data.parts import Part
from safedist._parallel.forward_pass import current_pass, new_pass
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import AbandonedError, gather_numbers, giving_up_together
from safedist._runtime.failures import PeerLostError, is_out_of_memory
from safedist._runtime.memory import advice_on_sharding
from safedist._runtime.notices import warn
from safedist._step.gradient_cache import EmptyCache, fill_caches
from safedist._step.rehearsal import rehearsing
from safedist._step.snapshot import Snapshot
from safedist._step.terms import Reading, Terms
from safedist._step.window import Window
from safedist._wording import counted, listing, name_ranks
from safedist.errors import SafedistError


def is_cut(window: Window) -> bool:
    """Says whether any rank may have several micro-batches in a part. The answer is the same on all."""
    size = window.micro_batch_size.samples
    return size is not None and any(part.largest > size for part in window.parts)


def micro_batches(window: Window, reading: Reading, *, with_gradients: bool = True) -> Iterator[Part]:
    """Each finds the weights and buffers that its whole part would have, and the last one's changes to them stay."""
    if window.program.config.micro_batch_size is not None:
        _refuse_batch_norm(window)
    for part in window.parts:
        is_last = part is window.parts[-1]
        if not is_cut(window):
            yield part._replace(ends_window=is_last)
            continue
        own = _CutPart(window, part, reading)
        caches = own.caches(with_gradients)
        if window.strategy.divides_gradients and current_pass().mode == "real":
            # Each backward is a collective, so all ranks need as many. These come first, to leave no trace.
            for _ in range(len(caches), len(micro_batch_rows(part.largest, window.micro_batch_size.samples))):
                yield own.micro_batch(0, caches[0].for_placeholder())._replace(samples=0)
                own.start.restore()
        for index, cache in enumerate(caches):
            if index:
                own.start.restore_for_next_micro_batch()
            yield own.micro_batch(index, cache)._replace(ends_window=is_last and index + 1 == len(caches))


def learn_side_effects(window: Window) -> None:
    """Rehearses one micro-batch, so that the passes of the gradient cache can all start alike."""
    if is_cut(window):
        _refuse_batch_norm(window)
        cache = EmptyCache(place=(0, 1))
        first = _CutPart(window, window.parts[0], Reading()).micro_batch(0, cache)
        with rehearsing(window, first.batch), cache.excusing_errors(), window.forward(first, Reading()):
            pass


class _CutPart:
    def __init__(self, window: Window, part: Part, reading: Reading) -> None:
        self._window, self._part, self._reading = window, part, reading
        self._rows = micro_batch_rows(part.samples, window.micro_batch_size.samples)
        self.start = Snapshot(window)

    def micro_batch(self, index: int, cache: EmptyCache) -> Part:
        """It is cut anew for each pass, since a loss may take things out of its batch."""
        own = cut_out(self._part, self._rows[index]) if len(self._rows) > 1 else self._part
        return own._replace(cache=cache)

    def caches(self, with_gradients: bool) -> list[EmptyCache]:
        window, caches = self._window, None
        if window.plan.mixes_samples:
            sizes, scale = [rows.stop - rows.start for rows in self._rows], window.loss_scale()
            with phase("caching gradients"), new_pass(mode="rehearsal"):
                caches = fill_caches(sizes, self._part.total, self._trial, scale, with_gradients, window.device)
            self.start.restore()
        return caches or [EmptyCache() for _ in self._rows]

    @contextmanager
    def _trial(self, index: int, cache: EmptyCache) -> Iterator[Terms]:
        (self.start.restore_for_next_micro_batch if index else self.start.restore)()
        with self._window.forward(self.micro_batch(index, cache), self._reading) as terms:
            yield terms


def _refuse_batch_norm(window: Window) -> None:
    norms = {module for module in window.inventory.batch_norms if module.training or module.running_mean is None}
    if norms and window.program.config.batch_norm == "sync":
        names = [name or "the model" for name, module in window.program.named_modules() if module in norms]
        raise SafedistError(
            f"micro_batch_size cannot be exact with batch norm in training mode, as in {listing(names, most=6)}: each "
            "micro-batch would have statistics of its own.\nUse recompute in its place, freeze those layers with "
            ".eval(), or accept the difference with batch_norm='local'."
        )


@dataclass
class MemoryTrial:
    has_failed: bool = False


@contextmanager
def fitting_in_memory(window: Window) -> Iterator[MemoryTrial]:
    """Under "auto", a rank that runs out of memory in here makes all leave, with smaller micro-batches."""
    attempt, problem, is_out, is_heavy = MemoryTrial(), None, False, False
    if window.program.config.micro_batch_size != "auto":
        yield attempt
        return
    try:
        with giving_up_together():
            yield attempt
        return
    except AbandonedError:
        pass
    except Exception as error:
        is_out = is_out_of_memory(error)
        problem, is_heavy = None if is_out else error, is_out and window.program.is_mostly_weights()
    size = window.micro_batch_size.samples
    own = max(rows.stop - rows.start for part in window.parts for rows in micro_batch_rows(part.samples, size))
    facts = gather_numbers("running out of memory", is_out, bool(problem), own, is_heavy)
    are_out, have_failed, sizes, are_heavy = zip(*facts, strict=True)
    if any(have_failed) or not any(are_out):
        raise problem or PeerLostError(f"another rank failed at step {window.step}, or took other collectives.")
    ranks = [rank for rank, is_out in enumerate(are_out) if is_out]
    who, smallest = name_ranks(ranks) if world.size() > 1 else "the process", min(sizes[rank] for rank in ranks)
    if smallest <= 1:
        raise SafedistError(
            f"{who} ran out of memory at step {window.step} with a single sample, so no micro_batch_size fits.\n"
            "Use recompute, precision='bf16', or smaller inputs. The last checkpoint is sound."
            + f"\n{advice_on_sharding(window.program.config)}"
            * any(are_heavy)
        )
    # The traceback's frames hold the failed pass's activations.
    gc.collect()
    window.micro_batch_size.shrink((smallest + 1) // 2, f"{who} ran out of memory at step {window.step}")
    attempt.has_failed = True


def announce_micro_batch_size(window: Window) -> None:
    """Warns once an update has fitted, however many tries it took."""
    if cause := window.micro_batch_size.take_news():
        size = counted(window.micro_batch_size.samples or 0, "sample")
        warn(f"{cause}. Each rank now goes through its part in micro-batches of at most {size}, with the same result.")
