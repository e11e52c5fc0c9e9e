"""Finding that a loss term, a buffer or a loader depends on how the batch is split, or on the rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safedist._checks.comparison import Difference, Measured, Measurements, Quantity, Tolerance, differences, size_of
from safedist._checks.passes import (
    OWN_BACKWARD,
    Batches,
    Pass,
    Subject,
    Trial,
    on_all_ranks,
    on_one_process,
    summary_of,
    tensors_of,
)
from safedist._checks.together import CannotTellError
from safedist._compat import buffers_of
from safedist._runtime import world
from safedist._step.program import Program
from safedist._step.window import Window
from safedist._wording import counted, listing

_MOST_PARAMETERS_IN_FLOAT64 = 2 * 10**8
_MOST_BYTES_FOR_GRADIENTS = 2**29
# A difference beyond the first is tried again in float64, where rounding cannot be its cause.
_SUSPECT, _EXACT = Tolerance(1e-5, 2e-2, 1e-7), Tolerance(1e-6, 1e-4, 1e-11)
# These serve a program that does not run in float64.
_SINGLE, _HALF = Tolerance(3e-4, 0.1, 1e-6), Tolerance(5e-2, math.inf, 1e-3)
CURE_BY_HAND = (
    "return a sum, or a mean over tokens, pixels or nodes, as `Mean(total, count)`, and bring together samples that "
    "meet with `x = all_gather(x)` or `total = all_sum(total)`"
)


class Dependence(NamedTuple):
    kind: str
    """One of term, buffer and loader."""
    name: str
    difference: float | None
    """It is relative."""
    message: str

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | ({} if math.isfinite(self.difference or 0) else {"difference": None})


@dataclass
class Report:
    """What a check has found. It is the same on every rank."""

    findings: list[Dependence] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """What it could not tell about the loss, and why."""
    failure: CannotTellError | None = None
    """Why it could not finish."""
    passes: list[Pass] = field(default_factory=list)
    """Each rank's."""
    is_postponed: bool = False
    """Whether the update will be skipped as non-finite, so that only the next can tell."""

    @classmethod
    def of_failure(cls, reason: CannotTellError) -> "Report":
        return cls(doubts=[f"whether the loss depends on the split: {reason}"], failure=reason)

    @property
    def is_sound(self) -> bool:
        return not (self.findings or self.doubts)

    def subjects(self) -> str:
        return listing(f"the {finding.kind} {finding.name}" for finding in self.findings)

    def cause(self) -> str:
        """Returns a clause on why the whole batch is needed."""
        if not self.findings:
            return f"the split check cannot tell {self.doubts[0]}"
        return f"{self.subjects()} depend{'s' * (len(self.findings) == 1)} on how the batch is split"


class Comparison(NamedTuple):
    """Some samples as the ranks take them, and as one process does."""

    window: Window
    subject: Subject
    shared: Batches
    whole: Batches
    ranks: int
    """How many have samples."""

    def report(self, trial: Trial) -> Report:
        try:
            report = self._report(trial)
        except CannotTellError as reason:
            return Report.of_failure(reason)
        if trial.draws[1:] and report.is_sound and any(own.may_branch_on_draws for own in report.passes):
            other = self.report(trial._replace(draws=trial.draws[1:], repeats=1))
            return report if other.is_sound else other
        return report

    def _report(self, trial: Trial) -> Report:
        window = self.window
        dtypes = {parameter.dtype for parameter in window.inventory.parameters}
        is_half = bool(dtypes & {torch.float16, torch.bfloat16})
        try:
            many, one = self._passes(trial)
        except CannotTellError as reason:
            if reason.is_refusal or (window.precision == "fp32" and not trial.with_gradients):
                raise
            is_half |= window.precision != "fp32"
            trial = trial._replace(with_gradients=False)
            many, one = self._passes(trial._replace(precision=window.precision))
        if not all(map(_is_finite, many)) and all(map(_is_finite, one)) and self._is_one_ranks_fault(many, trial):
            return Report(passes=many, is_postponed=True)
        report = Report(passes=many)
        if suspects := self._findings(many, one, _EXACT if dtypes == {torch.float64} else _SUSPECT):
            report.findings = self._findings(many, one, _HALF if is_half else _SINGLE)
            try:
                if sum(weight.numel() for weight in window.inventory.parameters) <= _MOST_PARAMETERS_IN_FLOAT64:
                    # A model in float64 has had that graph already, and its gradients' findings must not get lost.
                    values_first = bool(report.findings) and dtypes != {torch.float64}
                    report.findings = self._in_float64(trial, values_first=values_first)
            except CannotTellError as reason:
                # On the whole batch, and in half precision, there is no finer test than the one that has passed.
                if not (report.findings or is_half or window.is_whole):
                    names = Report(suspects).subjects()
                    report.doubts.append(f"whether {names} differs by more than rounding: in float64, {reason}")
        draws = {own.unfrozen_draws for own in (*many, *one)}
        if report.findings and not window.is_whole and (len(draws) > 1 or "unknown" in draws):
            cause = "it draws for each sample from NumPy, `random` or a generator, which cannot be frozen"
            return Report([], [f"whether {report.subjects()} depends on the split: {cause}"], passes=many)
        return report

    def _is_one_ranks_fault(self, many: list[Pass], trial: Trial) -> bool:
        """A NaN may come from a rank's samples, as a mean over none does. If not, it is there with all samples too."""
        if self.window.is_whole:
            return any(map(_is_finite, many))
        everywhere = self.whole._replace(make=self._everywhere)
        return not all(map(_is_finite, on_all_ranks(self.window, self.subject, everywhere, trial)))

    def _in_float64(self, trial: Trial, *, values_first: bool) -> list[Dependence]:
        """A plain difference shows in the values, and one process's graph in float64 would be the run's peak."""
        for with_gradients in dict.fromkeys([trial.with_gradients and not values_first, trial.with_gradients]):
            passes = self._passes(trial._replace(precision="float64", with_gradients=with_gradients))
            if findings := self._findings(*passes, _EXACT):
                return findings
        return []

    def _passes(self, trial: Trial) -> tuple[list[Pass], list[Pass]]:
        """Returns each rank's pass, and those that stand for one process."""
        window = self.window
        many = on_all_ranks(window, self.subject, self.shared, trial)
        if len({own.seeds for own in many}) > 1:
            # The program gives each rank or sample a seed, so its draws are as random as any.
            return self._passes(trial._replace(spares_seeded_draws=False))
        if any(own.has_changed_shards for own in many):
            raise CannotTellError("it changes sharded weights, which one rank cannot do alone")
        size = sum(own.bytes_made for own in many[:3]) / trial.repeats
        if window.micro_batch_size.samples or size > _MOST_BYTES_FOR_GRADIENTS:
            trial = trial._replace(with_gradients=False)
        collectives = set().union(*(own.collectives for own in many))
        only_averages = collectives <= {"allreduce_", "barrier"} and not any(own.mixes_samples for own in many)
        if collectives and only_averages and not window.is_whole:
            # With the whole batch on every rank, a mean that the program takes over the ranks is that of one process,
            # even if it has asked for their number long ago.
            return many, on_all_ranks(window, self.subject, self.whole._replace(make=self._everywhere), trial)
        return many, [on_one_process(window, self.subject, self.whole, trial)]

    def _everywhere(self) -> list[Any]:
        return [part._replace(total=part.total * world.size(), largest=1) for part in self.whole.make()]

    def _findings(self, many: list[Pass], one: list[Pass], tolerance: Tolerance) -> list[Dependence]:
        found: dict[tuple[str, str], Dependence] = {}
        for difference in self._differences(many, one, tolerance):
            if difference.counts:
                finding = self._describe(difference)
                found.setdefault((finding.kind, finding.name), finding)
        return list(found.values())

    def _differences(self, many: list[Pass], one: list[Pass], tolerance: Tolerance) -> Iterator[Difference]:
        names = sorted(set().union(*(own.trains for own in (*many, *one))))
        expected = _terms_of(one, names)
        names = [name for name in names if expected[Quantity("term", name)].value.isfinite()]

        def compare(actual: Measurements) -> Iterator[Difference]:
            common = {key: own for key, own in actual.items() if key in expected}
            return differences({key: expected[key] for key in common}, common, tolerance)

        yield from compare(_terms_of(many, names))
        for own in many if self.window.is_whole else ():
            # Each rank must have one process's value by itself, or the ranks have not run the same.
            copies = _terms_of([own] * len(many), names)
            yield from compare({key: value for key, value in copies.items() if key.kind == "term"})
        # With collectives of its own, the program has counted the whole batch once for each rank.
        reference = many[0] if len(one) > 1 else one[0]
        for own in many:
            yield from differences(*_buffers_of(self.window.program, reference, own), tolerance)

    def _describe(self, difference: Difference) -> Dependence:
        (kind, name), relative = difference.quantity, f"(relative difference {difference.relative:.1e})"
        if kind == "buffer":
            message = f"the buffer {name} follows each rank's own samples, or only some ranks update it {relative}."
        elif name.endswith(OWN_BACKWARD):
            message = (
                f"the loss calls backward() itself, and the gradients that this leaves get no weight {relative}. "
                "Return that value as a term, or take `torch.autograd.grad(value, x)`."
            )
        elif kind == "gradient" or difference.one is None or difference.many is None:
            message = f"the term {name} has another gradient than on one process {relative}."
        else:
            where = counted(self.ranks, "rank") + " in micro-batches" * bool(self.window.micro_batch_size.samples)
            values = f"{difference.many:.6g} on {where}, and {difference.one:.6g} on one process"
            message = f"the term {name} is {values} {relative}."
        return Dependence("buffer" if kind == "buffer" else "term", name, difference.relative, message)


def _is_finite(own: Pass) -> bool:
    return all(math.isfinite(total) and bool(gradient.isfinite().all()) for total, _, gradient in own.terms.values())


def _terms_of(passes: list[Pass], names: list[str]) -> Measurements:
    """Returns the terms' values, and their gradients if the passes have taken any."""
    values, sizes = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    gradients: dict[str, Tensor] = dict.fromkeys(names, torch.zeros(()))
    for key in {key for own in passes for key in own.terms if key.name in values}:
        totals, counts, probes = zip(*(own.terms[key] for own in passes if key in own.terms), strict=True)
        factor = 1.0 if key.kind != "mean" else 1 / sum(counts) if sum(counts) else 0.0
        values[key.name] += sum(totals) * factor
        sizes[key.name] += sum(abs(total) for total in totals if math.isfinite(total)) * factor
        gradients[key.name] = gradients[key.name] + sum(probes, torch.zeros(())) * factor
    scale = 1e-3 * max(map(size_of, gradients.values()), default=0.0)
    length = max((own.numel() for own in gradients.values() if own.ndim), default=0)
    return {
        **{Quantity("term", n): Measured(torch.tensor(values[n], dtype=torch.float64), sizes[n]) for n in names},
        **{Quantity("gradient", n): Measured(gradients[n].expand(length), scale) for n in names if length},
    }


def _buffers_of(program: Program, one: Pass, own: Pass) -> tuple[Measurements, Measurements]:
    expected: Measurements = {}
    actual: Measurements = {}
    present, modules = tensors_of(program), dict(program.named_modules())
    for name in one.tensors | own.tensors:
        unchanged = summary_of(present.get(name, torch.zeros(0)))
        (shape, moments), (own_shape, own_moments) = (side.tensors.get(name, unchanged) for side in (one, own))
        path, _, own_name = name.rpartition(".")
        is_cache = path not in modules or own_name in buffers_of(modules[path])[1]
        if shape == own_shape or not is_cache:
            key = Quantity("buffer", name)
            expected[key], actual[key] = Measured(moments), Measured(own_moments)
    return expected, actual
