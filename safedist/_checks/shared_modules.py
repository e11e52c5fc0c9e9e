"""Finding the modules that work row by row, and checking that the loss is one process's when they are shared out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safedist._checks.passes import Batches, Subject, Trial, on_all_ranks
from safedist._checks.split_check import CURE_BY_HAND, Comparison, Report
from safedist._checks.together import CannotTellError
from safedist._compat import BatchNorm
from safedist._data.parts import Part
from safedist._parallel.forward_pass import is_replaying
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._runtime.fingerprints import is_near
from safedist._step.rehearsal import rehearsal
from safedist._step.whole_batch import Call, Sharing, tensors_of
from safedist._step.whole_plan import Rule, Rules
from safedist._step.window import Window
from safedist._wording import listing

_ROWS_TRIED = 5
_LEAST_SHARE = 0.02
_MOST_FINDINGS = 4
# These only choose what to try. The comparison with one process decides.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 3e-3}
_HALF_TOLERANCE = 5e-2


class Outcome(NamedTuple):
    report: Report
    joined: dict[str, int]
    """For each module that is shared out, the bytes of its joined results in a step."""
    share: float
    """Of the work of a forward pass, that which is shared out."""

    def obstacle(self, window: Window) -> str | None:
        """Returns a clause on why the whole batch is no cure, if it is none."""
        report = self.report
        if report.failure:
            return "it does not fit in memory" if report.failure.is_out_of_memory else f"on that {report.failure}"
        if not report.is_sound:
            details = " ".join(finding.message for finding in report.findings[:_MOST_FINDINGS]).rstrip(".")
            return f"even with all samples on every rank, the result is not that of one process: {details}"
        can_share = all(part.total >= world.size() for part in window.parts)
        if can_share and self.share < _LEAST_SHARE and not window.program.config.whole_batch:
            return (
                f"only {self.share:.0%} of the work lies in modules that work row by row, so more ranks would gain "
                "nothing. With whole_batch=True it goes on all the same"
            )
        return None

    def describe(self, window: Window, cause: str | None) -> str:
        names = listing(name or "the model" for name in self.joined) or "nothing"
        return (
            f"{f'{cause}, so ' if cause else ''}every rank runs the loss on the whole batch"
            f"{', without compiling it' * window.compiles}. Shared out: {names} ({self.share:.0%} of the work). Joined "
            f"in each step: the samples, and {sum(self.joined.values()) / 1e6:.3g} MB of those modules' results."
            + f" The cheaper cure by hand is to {CURE_BY_HAND}."
            * bool(cause)
        )


def share_out(window: Window, batches: Batches, rules: Rules, trial: Trial) -> Outcome:
    """Adds to the rules what holds for these batches. Unless the report is sound, no sharing can make it so."""
    modules = dict(window.program.named_modules())

    def check(names: list[str] | None = None) -> tuple[Report, Sharing]:
        calls = rules.calls if names is None else {name: rules.calls[name] for name in names}
        sharing = Sharing(modules, replace(rules, calls=calls), has_frozen_rng=True)
        report = Comparison(window, _subject(window, sharing), batches, batches, world.size()).report(trial)
        if sharing.misfits:
            report.doubts.append("whether the ranks' results can be joined")
        return report, sharing

    while True:
        finder = _Finder(modules, rules, has_frozen_rng=True)
        # What fails here fails in the comparison too, which can tell why.
        with suppress(CannotTellError):
            passes = on_all_ranks(
                window, _subject(window, finder), batches, trial._replace(with_gradients=False, repeats=1)
            )
            rules.gathers = any(own.mixes_samples for own in passes)
        report, sharing = check()
        used = sorted(set().union(*gather_objects("the shared modules", finder.tried.union(sharing.joined))))
        used = [name for name in used if name in sharing.names()]
        if report.is_sound:
            return _outcome(window, batches, report, sharing.joined)
        if not used or (report.failure and report.failure.is_out_of_memory):
            return Outcome(report, {}, 0.0)
        if not (unshared := check([])[0]).is_sound:
            return Outcome(unshared, {}, 0.0)
        rules.keep_whole(_culprits(used, lambda names: check(names)[0].is_sound))


def _subject(window: Window, sharing: Sharing) -> Subject:
    def run(parts: list[Part], measure: Callable[[Window], None]) -> None:
        if not world.is_pretending():
            sharing.joined = dict.fromkeys(sharing.joined, 0)
        measure(replace(window, parts=parts, around_pass=sharing.around_pass))

    return run


def _culprits(names: list[str], holds: Callable[[list[str]], bool]) -> list[str]:
    """Finds by bisection those with which the loss differs. It does so with all of `names` together."""
    halves = [names[: len(names) // 2], names[len(names) // 2 :]] if len(names) > 1 else []
    return [name for half in halves if not holds(half) for name in _culprits(half, holds)] or names


def _outcome(window: Window, batches: Batches, report: Report, joined: dict[str, int]) -> Outcome:
    shared, whole = sum(own.work[0] for own in report.passes), report.passes[0].work[1]
    share = shared / (shared + whole) if shared + whole else float(bool(joined))
    factor = window.samples / batches.samples
    return Outcome(report, {name: int(size * factor) for name, size in joined.items()}, share)


@dataclass
class _Finder(Sharing):
    """Tries each call that reaches it, and shares it out at once if it can. So it finds the outermost modules."""

    def __post_init__(self) -> None:
        self.tried: set[str] = set()
        self._signatures: set[tuple[str, str]] = set()
        self._is_trying = self._has_failed = False

    def names(self) -> list[str]:
        return [name for name, own in self.modules.items() if next(own.parameters(), None) is not None]

    def _forward(self, scope: Any, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_trying:
            return super()._forward(scope, name, forward, *args, **kwargs)
        try:
            return forward(*args, **kwargs)
        except Exception:
            # The module's hooks must still run, since they free a sharded block's weights.
            self._has_failed = True
            return None

    def rule_for(self, window: Window, name: str, forward: Any, args: Any, kwargs: Any) -> tuple[Rule, Call] | None:
        if name in self.rules.kept_whole or not _has_work(self.modules[name]):
            return None
        module, rules = self.modules[name], self.rules.calls.setdefault(name, {})
        calls, least = [Call(args, kwargs, axis) for axis in (0, 1)], max(world.size(), 2)
        # Sequences may come with time first.
        may_be_second = calls[0].rows < least or any(calls[1].rows == part.total for part in window.parts)
        for call in (call for call in calls[: 1 + may_be_second] if call.rows >= least):
            signature = call.signature(module)
            if (name, signature) not in self._signatures and not is_replaying():
                self._signatures.add((name, signature))
                self.tried.add(name)
                everyones = gather_objects(f"a trial of {name}", self._tried(window, module, forward, call))
                rules[signature] = everyones[0] if len(set(everyones)) == 1 else None
            if rule := rules.get(signature):
                return rule, call
        return None

    def _tried(self, window: Window, module: nn.Module, forward: Any, call: Call) -> Rule | None:
        """Returns a rule if one row and the next few, each by themselves, make up what they give together."""
        rows, self._is_trying, self._has_failed = min(call.rows, _ROWS_TRIED), True, False
        try:
            cuts = slice(0, rows), slice(0, 1), slice(1, rows)
            (whole, buffers), *parts = (_call(window, module, forward, call, cut) for cut in cuts)
            if not all(_are_close(one, other) for _, own in parts for one, other in zip(buffers, own, strict=True)):
                return None
            joins = tuple(_join_of(*column) for column in zip(whole, parts[0][0], parts[1][0], strict=True))
        except Exception:
            return None
        finally:
            self._is_trying = False
        return Rule(call.axis, joins) if not self._has_failed and any(axis is not None for axis in joins) else None


def _has_work(module: nn.Module) -> bool:
    """Joining the result of a mere norm or scale would cost more than it saves."""
    return any(weight.ndim > 1 for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _call(window: Window, module: nn.Module, forward: Any, call: Call, rows: slice) -> tuple[list[Tensor], ...]:
    """Returns the results for some rows, and the module's buffers after that."""
    with torch.no_grad(), rehearsal(window.program, [call.args, call.kwargs]) as traces:
        own = call.narrowed(rows)
        for inner in module.modules():
            # Batch norm is made global, so its mixing does not count.
            inner.training = inner.training and not isinstance(inner, BatchNorm)
        results = [tensor.clone() for tensor in tensors_of(forward(*own.args, **own.kwargs))]
        return results, [buffer.clone() for buffer in traces.changed(dict(module.named_buffers())).values()]


def _join_of(whole: Tensor, first: Tensor, rest: Tensor) -> int | None:
    """Returns the axis along which the parts make up the whole, or None if each equals it. Raises ValueError else."""
    axes = [axis for axis, (size, own) in enumerate(zip(whole.shape, first.shape, strict=True)) if size != own]
    if not axes and torch.equal(whole, first) and torch.equal(whole, rest):
        return None
    if len(axes) == 1 and _are_close(whole, torch.cat([first, rest], axes[0])):
        return axes[0]
    raise ValueError


def _are_close(one: Tensor, other: Tensor) -> bool:
    return is_near(other, one, _TOLERANCES.get(one.real.dtype, _HALF_TOLERANCE)) and one.isnan().equal(other.isnan())
