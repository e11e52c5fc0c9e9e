"""Finding that a loss term, a buffer or a loader depends on how the batch is split, or on the rank."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safedist._checks.split_passes import (
    OWN_BACKWARD,
    CannotTellError,
    Cut,
    Pass,
    Trial,
    both_passes,
    summary_of,
    tensors_of,
)
from safedist._compat import buffers_of
from safedist._data.cutting import cut_out, join
from safedist._data.feed import Feed
from safedist._data.parts import Part, tensors_in
from safedist._data.reloading import Reloaded, digest_of
from safedist._evaluation.model_state import first_ranks_buffers
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import can_travel, gather_numbers, gather_objects
from safedist._runtime.holdings import captured_by, reachable
from safedist._step.rehearsal import rehearsal
from safedist._step.window import Window
from safedist._wording import counted, listing, name_ranks

_MOST_RANKS_JOINED = 3
_MOST_PARAMETERS_IN_FLOAT64 = 2 * 10**8


class _Tolerance(NamedTuple):
    value: float
    gradient: float
    floor: float


# A difference beyond the first is tried again in float64, where rounding cannot be its cause.
_SUSPECT, _EXACT = _Tolerance(1e-5, 2e-2, 1e-7), _Tolerance(1e-6, 1e-4, 1e-11)
# For a program that does not run in float64.
_SINGLE, _HALF = _Tolerance(3e-4, 0.1, 1e-6), _Tolerance(5e-2, math.inf, 1e-3)


class Dependence(NamedTuple):
    kind: str
    """One of term, buffer and loader."""
    name: str
    difference: float | None
    """Relative."""
    message: str

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | ({} if math.isfinite(self.difference or 0) else {"difference": None})


class Verdict(NamedTuple):
    """The same on every rank."""

    findings: list[Dependence]
    doubts: list[str]
    """What the check could not tell, and why."""
    inferred: set[str]
    """The terms that it has read as a cross-entropy."""
    terms: set[str]


def check_split(state: RunState, window: Window, trial: Trial, focus: int = 0) -> Verdict:
    """With many ranks, it takes the samples of two: `focus` and its neighbour."""
    verdict = Verdict([], [], set(), set())
    most = state.micro_batch_size.samples
    trial = trial._replace(with_gradients=trial.with_gradients and not most)
    with phase("in the split check"), first_ranks_buffers(nn.ModuleList(state.program.modules.values()), state.device):
        for part in window.parts:
            facts = gather_numbers("the parts", part.samples, part.digest % 2**32 + part.total)
            sizes, digests = map(list, zip(*facts, strict=True))
            if len(set(digests)) > 1:
                # The update refuses that, and says more.
                break
            ranks = [rank for rank, size in enumerate(sizes) if size]
            if len(ranks) > (2 if most else _MOST_RANKS_JOINED):
                ranks = [rank for rank in ranks if rank >= min(focus, ranks[-2])][:2]
            first = sum(sizes[: ranks[0]])
            if most:
                # Two pieces on one rank and one on another show all that more would.
                sizes = [min(size, most * (1 + (rank == ranks[0]))) for rank, size in enumerate(sizes)]
            if len(ranks) > 1 or (most and max(sizes) > most):
                try:
                    _check_part(state, window, part, first, sizes, ranks, trial, verdict)
                except CannotTellError as reason:
                    verdict.doubts.append(f"whether the loss depends on the split: {reason}")
    return verdict


def check_loader(state: RunState, feed: Feed) -> Verdict:
    """On the samples of its first batch."""
    verdict = Verdict([], [], set(), set())
    with phase("in the split check"):
        if (part := feed.first_part_unloaded()) is not None:
            _reload(state, feed, part, range(min(part.total, 64)), verdict)
    return verdict


def _check_part(
    state: RunState,
    window: Window,
    part: Part,
    first: int,
    sizes: list[int],
    ranks: list[int],
    trial: Trial,
    verdict: Verdict,
) -> None:
    *starts, total = accumulate((sizes[rank] for rank in ranks), initial=0)
    rank, largest = world.rank(), max(sizes[rank] for rank in ranks)
    samples, holder = (sizes[rank], rank) if rank in ranks else (0, ranks[0])
    reloaded = _reload(state, state.feed, part, range(first, first + total), verdict)
    if reloaded:
        own = range(starts[ranks.index(holder)], starts[ranks.index(holder)] + sizes[holder])
        makers, roots = (partial(reloaded.cut, own), partial(reloaded.cut, range(total))), reloaded.samples
    else:
        if part.origin is None and window.is_custom:
            verdict.doubts.append("whether what train_step does to its batches depends on the split")
        if part.samples > sizes[rank]:
            part = cut_out(part, slice(0, sizes[rank]))
        roots = [part.batch, _joined_parts(part, sizes, ranks)]
        makers = (partial(roots.__getitem__, 0), partial(roots.__getitem__, 1))
    passes = partial(
        both_passes, state, window, Cut(makers[0], samples, total, largest), Cut(makers[1], total, total, 0), roots
    )

    dtypes = {parameter.dtype for parameter in window.inventory.parameters}
    is_half = bool(dtypes & {torch.float16, torch.bfloat16})
    try:
        parts, whole = passes(trial._replace(precision="fp32"))
    except CannotTellError:
        if window.precision == "fp32" and not trial.with_gradients:
            raise
        is_half |= window.precision != "fp32"
        parts, whole = passes(trial._replace(precision=window.precision, with_gradients=False))
    verdict.inferred.update(key.name for own in parts for key in own.terms if key.kind != "scalar")
    verdict.terms.update(key.name for own in parts for key in own.terms)
    compare = partial(_differences, state, window, ranks)
    is_exact = dtypes == {torch.float64}
    found = list(compare(parts, whole, _EXACT if is_exact else _SUSPECT))
    if suspects := found:
        found = list(compare(parts, whole, _HALF if is_half else _SINGLE))
        # The graph then holds every block's weights, which a sharded model affords only to avoid a false alarm.
        is_dear = state.strategy.divides_gradients and not found
        most = _MOST_PARAMETERS_IN_FLOAT64 // (20 if is_dear else 1)
        if sum(weight.numel() for weight in window.inventory.parameters) <= most:
            try:
                found = list(compare(*passes(trial._replace(precision="float64")), _EXACT))
            except CannotTellError as reason:
                if not found:
                    names = listing(f"the {suspect.kind} {suspect.name}" for suspect in suspects)
                    verdict.doubts.append(f"whether {names} differs by more than rounding: in float64, {reason}")
    if not found:
        return
    names = listing(f"the {finding.kind} {finding.name}" for finding in found)
    if len({own.draws for own in (*parts, *whole)}) > 1 or whole[0].draws == "unknown":
        cause = "it draws for each sample from NumPy, `random` or a generator, which cannot be held steady"
        verdict.doubts.append(f"whether {names} depends on the split: {cause}")
    elif window.is_custom and _holds_local_values(state, window, part):
        cause = "train_step hands it values from this rank, past the batch"
        verdict.doubts.append(f"whether {names} depends on the split: {cause}")
    else:
        hint = _hint_at_loader(state.feed, parts, whole) if reloaded else ""
        verdict.findings.extend(f._replace(message=f.message + hint * (f.kind == "term")) for f in found)


def _reload(state: RunState, feed: Feed, part: Part, rows: range, verdict: Verdict) -> Reloaded | None:
    """The same samples on every rank, or None. A loader that cannot give them is a finding."""
    reloaded = None
    facts: Any = None
    try:
        with rehearsal(state.program, []):
            reloaded = feed.reload(part, rows)
        if reloaded:
            facts = reloaded.has_drawn, [digest_of([sample]) for sample in reloaded.samples]
    except Exception as error:
        facts = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    everyones: list[Any] = gather_objects("the reloaded samples", facts)
    if problem := next((own for own in everyones if isinstance(own, str)), None):
        verdict.doubts.append(f"whether {feed.name} depends on the rank: its dataset cannot be copied ({problem})")
    if problem or None in everyones:
        return None
    has_drawn = any(own[0] for own in everyones)
    differing = sum(len(set(digests)) > 1 for digests in zip(*(own[1] for own in everyones), strict=False))
    if has_drawn and differing:
        verdict.doubts.append(f"whether {feed.name} depends on the rank: its dataset draws from a generator of its own")
    elif has_drawn:
        message = (
            f"{feed.name}: its dataset draws from a generator of its own, which starts alike on every rank. So the "
            f"{world.size()} ranks repeat each other's draws, where one process makes new ones. Draw from a global "
            "generator, which safedist seeds for each sample: `torch.rand(...)` or `np.random.rand(...)`."
        )
        verdict.findings.append(Dependence("loader", feed.name, None, message))
    elif differing:
        others = [rank for rank, own in enumerate(everyones) if own[1] != everyones[0][1]]
        message = (
            f"{feed.name}: {differing} of {counted(len(rows), 'sample')} are not the same on {name_ranks(others)} as "
            "on rank 0. Every rank must build the same dataset. Number classes with `sorted(set(names))`, sort lists "
            "of files, and seed a split: `torch.randperm(n, generator=torch.Generator().manual_seed(0))`."
        )
        verdict.findings.append(Dependence("loader", feed.name, differing / len(rows), message))
    return None if differing else reloaded


def _joined_parts(part: Part, sizes: list[int], ranks: list[int]) -> Any:
    """For batches that train_step has made, or that cannot be loaded again."""
    own = part.batch if world.rank() in ranks else None
    if any(gather_objects("the parts of a batch", not can_travel(own) or any(t.grad_fn for t in tensors_in(own)))):
        raise CannotTellError("its batch holds a graph, or cannot be sent to another rank")
    batches = gather_objects("the parts of a batch", own)
    try:
        return join([batches[rank] for rank in ranks], [sizes[rank] for rank in ranks])
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CannotTellError(f"the ranks' batches cannot be joined: {error}") from None


def _holds_local_values(state: RunState, window: Window, part: Part) -> bool:
    """Whether the loss function may get data past its batch, which stays this rank's in the whole pass."""
    captured = captured_by(window.loss_fn)
    attributes = [value for value in vars(state.trainer).values() if isinstance(value, Tensor | list | tuple | dict)]
    held = [value for value in reachable([captured, attributes], lambda _: False) if isinstance(value, Tensor)]
    is_data = any(tensor.grad_fn or (tensor.ndim and len(tensor) == part.samples) for tensor in held)
    everyones = gather_objects("what the loss function holds", (is_data, digest_of(captured)))
    return any(is_data for is_data, _ in everyones) or len({digest for _, digest in everyones}) > 1


def _hint_at_loader(feed: Feed, parts: list[Pass], whole: list[Pass]) -> str:
    if feed.has_ready_batches:
        return (
            f" Or the cause is {feed.name}: its ready-made batches are cut along the first dimension of each tensor, "
            "which must be that of the samples. Give `DataLoader(dataset, batch_size=..., collate_fn=...)` instead."
        )
    numbers, size = map(sum, zip(*(own.data for own in parts), strict=True))
    if (
        numbers != whole[0].data[0]
        or abs(size - whole[0].data[1]) > 1e-6 * size
        or any(p.has_other_rows for p in parts)
    ):
        return (
            f" The collate_fn of {feed.name} may be the cause: it sees one rank's samples, and pads, mixes, drops or "
            "merges them."
        )
    return ""


def _differences(
    state: RunState, window: Window, ranks: list[int], parts: list[Pass], whole: list[Pass], tolerance: _Tolerance
) -> Iterator[Dependence]:
    split, one = _totals(parts), _totals(whole)
    where = f"on {counted(len(ranks), 'rank')}" + " in pieces" * bool(state.micro_batch_size.samples)
    largest = max((float(total.gradient.norm().nan_to_num(0, 0, 0)) for total in one.values()), default=0.0)
    for name in sorted(set().union(*(own.trains for own in parts))):
        many, alone = split[name], one.get(name, _Total(0.0, 0.0, torch.zeros(())))
        if not math.isfinite(alone.value):
            continue
        label = "/".join(filter(None, [state.optimizers.label(window.optimizer), name]))
        gap = abs(many.value - alone.value) if math.isfinite(many.value) else math.inf
        apart, norm = float((many.gradient - alone.gradient).norm()), float(alone.gradient.norm())
        if gap > tolerance.value * max(abs(alone.value), many.size) + tolerance.floor:
            difference = gap / (abs(alone.value) or many.size or 1.0)
            what = f"is {many.value:.6g} {where}, and {alone.value:.6g} on one process"
        elif alone.gradient.ndim and apart > tolerance.gradient * max(norm, 1e-3 * largest) + tolerance.floor:
            difference, what = apart / (norm or apart), "has another gradient than on one process"
        else:
            continue
        message = (
            f"the term {label} {what} (relative difference {difference:.1e}). If it is a sum, or a mean over tokens, "
            "pixels or nodes, return `Mean(total, count)`. If its samples meet, in a statistic, a normaliser, "
            "negatives or mixup, bring them together: `x = all_gather(x)` or `total = all_sum(total)`."
        )
        if name == OWN_BACKWARD.name:
            message = (
                "the loss calls backward() itself, and the gradients that this leaves get no weight (relative "
                f"difference {difference:.1e}). Return that value as a term, or take `torch.autograd.grad(value, x)`."
            )
        yield Dependence("term", label, difference, message + _hint_at_batch_norm(parts))
    yield from _differing_tensors(state, parts, whole, tolerance)


def _hint_at_batch_norm(parts: list[Pass]) -> str:
    return (
        " The loss also runs batch norm that safedist cannot span: in TorchScript, in an exported module, by "
        "F.batch_norm, or outside the model. Use an nn.BatchNorm inside the model, `self.track(teacher=teacher)`, or "
        "`.eval()`."
    ) * any(own.has_local_batch_norm for own in parts)


def _differing_tensors(
    state: RunState, parts: list[Pass], whole: list[Pass], tolerance: _Tolerance
) -> Iterator[Dependence]:
    # With collectives of its own, the program has counted the whole pass once for each rank.
    reference = parts[0] if len(whole) > 1 else whole[0]
    present, modules = tensors_of(state), dict(state.program.named_modules())
    for name in dict.fromkeys(name for own in (reference, *parts) for name in own.tensors):
        unchanged = summary_of(present.get(name, torch.zeros(0)))
        (shape, moments), *theirs = (own.tensors.get(name, unchanged) for own in (reference, *parts))
        path, _, own_name = name.rpartition(".")
        is_cache = path not in modules or own_name in buffers_of(modules[path])[1]
        if is_cache and any(other != shape for other, _ in theirs):
            continue
        gap = max(float((other - moments).abs().max()) for _, other in theirs)
        if gap > tolerance.value * float(moments[0]) + tolerance.floor:
            difference = gap / (float(moments[0]) or gap)
            message = (
                f"the buffer {name} is updated from each rank's own samples, or only where its module runs (relative "
                f"difference {difference:.1e}). Update it on every rank, from `all_gather(x)` or `all_sum(total)`."
            )
            yield Dependence("buffer", name, difference, message)


class _Total(NamedTuple):
    value: float
    size: float
    """What the value would be if the ranks' shares did not cancel."""
    gradient: Tensor


def _totals(passes: list[Pass]) -> dict[str, _Total]:
    totals: dict[str, _Total] = {}
    for key in {key for own in passes for key in own.terms}:
        values, counts, gradients = zip(*(own.terms[key] for own in passes if key in own.terms), strict=True)
        factor = 1.0 if key.kind != "mean" else 1 / sum(counts) if sum(counts) else 0.0
        gradient = sum(gradients, torch.zeros(())) * factor
        size = sum(abs(value) for value in values if math.isfinite(value)) * factor
        before = totals.get(key.name, _Total(0.0, 0.0, torch.zeros(())))
        totals[key.name] = _Total(before.value + sum(values) * factor, before.size + size, before.gradient + gradient)
    return totals
