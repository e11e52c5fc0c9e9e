"""The dry run's report: a table of loss term by module, and the findings."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from safedist._diagnosis.dry_run import Observation, Reach
from safedist._diagnosis.findings import UNUSED_KINDS, Diagnosis, Finding
from safedist._diagnosis.subtrees import owner_of, uniform_subtrees
from safedist._runtime.notices import warn
from safedist._wording import printable
from safedist.errors import SafedistError

_CELLS = {Reach.NONE: "none", Reach.ZERO: "zero", Reach.REACHED: "reached", Reach.NON_FINITE: "non-finite"}
_MOST_ROWS_FOR_A_CHILD = 8
_Subtree = tuple[str, list[str], tuple[str, ...]]
"""Its path, its parameters, and its cell for each term."""


@dataclass(frozen=True)
class GradientMap:
    terms: list[str]
    rows: list[dict[str, Any]]
    findings: list[Finding]
    notes: list[str]

    @classmethod
    def of(cls, model: nn.Module, observation: Observation, held: list[nn.Parameter]) -> "GradientMap":
        diagnosis = Diagnosis(model, observation, held)
        return cls(list(observation.terms), _rows(model, observation), diagnosis.findings, diagnosis.notes)

    def as_dict(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        return {"terms": self.terms, "rows": self.rows, "findings": findings, "notes": self.notes}

    def __str__(self) -> str:
        table = [["module", "parameters", *self.terms]]
        for row in self.rows:
            cells = ["None" if cell == "none" else cell for cell in row["cells"]]
            table.append([row["module"], f"{row['parameters']:,}", *cells])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        lines += ["", *(f"Note: {note}" for note in self.notes)]
        lines += [f"Finding: {finding.message}" for finding in self.findings] or ["No findings."]
        return printable("\n".join(lines))

    def act_on(self, policy: str, *, with_orphans: bool) -> None:
        """What `fit` does about the findings, as `unused_parameters` says."""
        orphans = [finding for finding in self.findings if finding.kind == "in no optimizer"]
        # A non-finite first batch is skipped like any other.
        untrained = [finding for finding in self.findings if finding.kind in (*UNUSED_KINDS, "exactly zero")]
        if orphans and with_orphans and policy != "ignore":
            warn(orphans[0].message)
        if not untrained or policy == "ignore":
            return
        lines = "".join(f"\n  {finding.message}" for finding in untrained)
        report = f"the dry run found parameters that the first batch does not train.{lines}\n"
        if policy == "error" and any(finding.kind in UNUSED_KINDS for finding in untrained):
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
