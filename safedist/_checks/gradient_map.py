"""The dry run's report: a table of loss term by module, and the findings."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from safedist._checks.dataflow import Break
from safedist._checks.dry_run import Observation, Reach
from safedist._checks.modules import fold, owner_of, uniform_subtrees
from safedist._runtime.notices import warn
from safedist._step.program import Program
from safedist._wording import listing, printable, table
from safedist.errors import SafedistError

_CELLS = {Reach.NONE: "none", Reach.ZERO: "zero", Reach.REACHED: "reached", Reach.NON_FINITE: "non-finite"}
_MOST_ROWS_FOR_A_CHILD = 8
_Subtree = tuple[str, list[str], tuple[str, ...]]
"""Its path, its parameters, and its cell for each term."""
_MOST_MODULES = 16
_UNUSED_KINDS = ("not called", "left out of the loss", "detach or no_grad", "not differentiable")


class Finding(NamedTuple):
    kind: str
    modules: list[str]
    message: str
    term: str | None = None
    last_reached: str | None = None
    first_not_reached: str | None = None


class _Stop(NamedTuple):
    term: str
    reach: Reach
    cut: Break | None
    is_harmless: bool


class _Diagnosis:
    def __init__(self, model: nn.Module, observation: Observation, held: list[nn.Parameter]) -> None:
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self._seen = observation
        parameters = dict(model.named_parameters())
        self._trainable = [name for name, value in parameters.items() if value.requires_grad]
        self._trained = [name for name in parameters if name in observation.trained]
        self._foldable = [name for name, value in parameters.items() if value.requires_grad or name in self._trained]
        self._best = {name: observation.best_reach(name) for name in self._trained}
        # A bias before batch norm has a zero gradient by rights, so zero counts only for a whole module.
        self._moving = {owner_of(name) for name, reach in self._best.items() if reach > Reach.ZERO}
        ids = {id(parameter) for parameter in held}
        self._find_orphans([name for name in self._trainable if id(parameters[name]) not in ids])
        explained = self._find_stops()
        self._find_idle([name for name in self._trained if self._best[name] == Reach.NONE and name not in explained])
        self._find_non_finite()

    def _name(self, parameters: list[str]) -> tuple[list[str], str]:
        modules = fold(parameters, self._foldable)
        return modules, listing(modules, _MOST_MODULES)

    def _find_orphans(self, orphans: list[str]) -> None:
        if orphans:
            modules, names = self._name(orphans)
            message = (
                f"{names}: trainable, but in no optimizer ({listing(orphans, most=4)}). "
                "Add these parameters to one, or freeze them with requires_grad_(False)."
            )
            self.findings.append(Finding("in no optimizer", modules, message))

    def _is_trained_somehow(self, name: str) -> bool:
        return self._best[name] != Reach.NONE and owner_of(name) in self._moving

    def _find_stops(self) -> set[str]:
        """Parameters whose values flow into a term from which no gradient comes back."""
        stops: dict[_Stop, list[str]] = {}
        waiting = {owner_of(name) for name in self._seen.awaiting_zero_weights}
        for term, trace in self._seen.terms.items():
            moved = {owner_of(name) for name, reach in trace.reach.items() if reach > Reach.ZERO}
            is_inert = trace.count > 0 and not any(trace.reach.values())
            has_others = any(self._best.values())
            if is_inert and trace.is_detached and has_others and all(map(self._is_trained_somehow, trace.paths)):
                message = (
                    f"the term {term} has no gradient, so it trains nothing, and is only added to the logged loss. To "
                    f"show a value, call self.log({term!r}, value) in place of returning it. If it is meant to train, "
                    "look for detach, no_grad, argmax, .item() or NumPy."
                )
                self.findings.append(Finding("no gradient", [], message, term))
                continue
            for name, path in trace.paths.items():
                reach = trace.reach[name]
                if reach == Reach.NONE:
                    is_harmless = self._is_trained_somehow(name) and not is_inert
                    stops.setdefault(_Stop(term, reach, path.cut, is_harmless), []).append(name)
                elif reach == Reach.ZERO and owner_of(name) not in moved | waiting:
                    is_harmless = self._is_trained_somehow(name) or trace.count == 0
                    stops.setdefault(_Stop(term, reach, None, is_harmless), []).append(name)
            if is_inert and not trace.paths and self._trained:
                message = (
                    f"the term {term} reaches no parameter. It is a constant, or was rebuilt from .item() or NumPy "
                    "values. Keep it in torch; a value that is only to be shown belongs in self.log."
                )
                self.findings.append(Finding("not differentiable", [], message, term))
        for stop, names in stops.items():
            finding = self._describe(stop, names)
            if stop.is_harmless:
                self.notes.append(finding.message)
            else:
                self.findings.append(finding)
        if unmoved := [name for name in self._trained if owner_of(name) in waiting - self._moving]:
            self.notes.append(f"{self._name(unmoved)[1]}: zero only until the weights that start at zero have moved.")
        return {name for names in stops.values() for name in names}

    def _describe(self, stop: _Stop, names: list[str]) -> Finding:
        first = max(names, key=lambda name: self._seen.last_use.get(name, 0))
        last = self._seen.terms[stop.term].paths[first].last_reached
        last_module, (modules, shown) = last and owner_of(last), self._name(names)
        if stop.reach == Reach.ZERO:
            kind, what = "exactly zero", "a gradient of exactly zero"
            cause = "a zero factor, a dead activation, or nothing to learn from this batch"
        elif stop.cut:
            kind, what = stop.cut.kind, "no gradient"
            cause = f"{stop.cut.operation} at {stop.cut.place} ({kind})"
        else:
            kind, what = "not differentiable", "no gradient"
            cause = "an autograd.Function that returns none, or a reentrant checkpoint whose inputs need none"
        message = (
            f"{shown}: {what} from the term {stop.term}. Last reached: {last_module or 'the term itself'}; first not "
            f"reached: {owner_of(first)}. Between them is {cause}."
        )
        return Finding(kind, modules, message, stop.term, last_module, owner_of(first))

    def _find_idle(self, idle: list[str]) -> None:
        causes: dict[tuple[str, str], list[str]] = {}
        for name in idle:
            if name not in self._seen.last_use:
                cause = "not called", "not called"
            elif (path := self._seen.exits.get(name)) and path.cut:
                way_out = f"{path.cut.operation} at {path.cut.place} ({path.cut.kind})"
                cause = "left out of the loss", f"called, but left out of the loss, or taken out of torch by {way_out}"
            else:
                cause = "left out of the loss", "called, but left out of the loss"
            causes.setdefault(cause, []).append(name)
        for (kind, text), names in causes.items():
            modules, shown = self._name(names)
            self.findings.append(Finding(kind, modules, f"{shown}: no gradient from any term; {text}."))

    def _find_non_finite(self) -> None:
        for term, trace in self._seen.terms.items():
            if names := [name for name in self._trained if trace.reach.get(name) == Reach.NON_FINITE]:
                modules, shown = self._name(names)
                first = owner_of(max(names, key=lambda name: self._seen.last_use.get(name, 0)))
                message = f"{shown}: a non-finite gradient from the term {term}, first in {first}."
                self.findings.append(Finding("non-finite", modules, message, term))


@dataclass(frozen=True)
class GradientMap:
    terms: list[str]
    rows: list[dict[str, Any]]
    findings: list[Finding]
    notes: list[str]

    @classmethod
    def of(cls, program: Program, observation: Observation) -> "GradientMap":
        diagnosis = _Diagnosis(program.model, observation, program.optimizers.tensors())
        return cls(list(observation.terms), _rows(program.model, observation), diagnosis.findings, diagnosis.notes)

    def as_dict(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        return {"terms": self.terms, "rows": self.rows, "findings": findings, "notes": self.notes}

    def __str__(self) -> str:
        rows = [["module", "parameters", *self.terms]]
        for row in self.rows:
            cells = ["None" if cell == "none" else cell for cell in row["cells"]]
            rows.append([row["module"], f"{row['parameters']:,}", *cells])
        lines = [*table(rows), "", *(f"Note: {note}" for note in self.notes)]
        lines += [f"Finding: {finding.message}" for finding in self.findings] or ["No findings."]
        return printable("\n".join(lines))

    def act_on(self, policy: str, *, with_orphans: bool) -> None:
        """What `fit` does about the findings, as `unused_parameters` says."""
        orphans = [finding for finding in self.findings if finding.kind == "in no optimizer"]
        # A non-finite first batch is skipped like any other.
        untrained = [finding for finding in self.findings if finding.kind in (*_UNUSED_KINDS, "exactly zero")]
        if orphans and with_orphans and policy != "ignore":
            warn(orphans[0].message)
        if (shown := [f.message for f in self.findings if f.kind == "no gradient"]) and policy != "ignore":
            warn("\n".join(shown))
        if not untrained or policy == "ignore":
            return
        lines = "".join(f"\n  {finding.message}" for finding in untrained)
        report = f"the dry run found parameters that the first batch does not train.{lines}\n"
        if policy == "error" and any(finding.kind in _UNUSED_KINDS for finding in untrained):
            raise SafedistError(f"{report}Mend the loss or freeze them. To go on, set unused_parameters='warn'.")
        warn(f"{report}They stay as they are until a gradient comes. If that is meant, set unused_parameters='ignore'.")


def _rows(model: nn.Module, observation: Observation) -> list[dict[str, Any]]:
    parameters = dict(model.named_parameters())
    columns = []
    for trace in observation.terms.values():
        moved = {owner_of(name) for name, reach in trace.reach.items() if reach > Reach.ZERO}
        column = {}
        for name, value in parameters.items():
            reach = trace.reach.get(name, Reach.NONE)
            reach = Reach.REACHED if reach == Reach.ZERO and owner_of(name) in moved else reach
            column[name] = _CELLS[reach] if value.requires_grad or name in observation.trained else "frozen"
        columns.append(column)
    children: dict[str, list[_Subtree]] = {}
    for subtree in uniform_subtrees({name: tuple(column[name] for column in columns) for name in parameters}):
        children.setdefault(subtree[0].partition(".")[0], []).append(subtree)
    return [
        {"module": path, "parameters": sum(parameters[name].numel() for name in names), "cells": list(cells)}
        for subtrees in children.values()
        for path, names, cells in (subtrees if len(subtrees) <= _MOST_ROWS_FOR_A_CHILD else _merge_alike(subtrees))
    ]


def _merge_alike(subtrees: list[_Subtree]) -> list[_Subtree]:
    """One row for each kind, where kinds alternate, as frozen norms do all through a backbone."""
    kinds: dict[tuple[str, ...], list[tuple[str, list[str]]]] = {}
    for path, names, cells in subtrees:
        kinds.setdefault(cells, []).append((path, names))
    return [
        (
            alike[0][0] if len(alike) == 1 else f"{alike[0][0]} and {len(alike) - 1} more",
            [name for _, names in alike for name in names],
            cells,
        )
        for cells, alike in kinds.items()
    ]
