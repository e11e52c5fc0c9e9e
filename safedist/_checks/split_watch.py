"""When the split check runs during `fit`, and what is made of its findings."""

from collections.abc import Iterable
from typing import Any

from safedist._checks.split_check import Dependence, Verdict, check_loader, check_split
from safedist._checks.split_passes import Trial
from safedist._data.feed import Feed
from safedist._data.parts import count_samples
from safedist._reporting import run_files
from safedist._reporting.journal import Journal
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import gather_objects
from safedist._runtime.notices import say, warn
from safedist._runtime.signals import Requests
from safedist._step.micro_batches import is_cut
from safedist._step.terms import Reading
from safedist._step.update import Update
from safedist._step.window import Window
from safedist._wording import listing
from safedist.errors import SafedistError

# By the first, weights that start at zero have moved, and state that follows a rank's samples has come apart.
_EARLY_STEP, _FIRST_LATE_STEP = 3, 500
_MOST_SURPRISES = 6
_MOST_BUFFERS = 4
# A mask such as `rand(...) < 0.15` is empty under one, and full under the other.
_QUANTILES = (0.6, 0.07)


class SplitWatch:
    def __init__(self, state: RunState, requests: Requests, journal: Journal) -> None:
        self._state, self._requests, self._journal = state, requests, journal
        self._seen: set[Any] = set()
        self._due: dict[str | None, int] = {}
        self._inferred: set[tuple[str | None, str]] = set()
        self._opaque: set[tuple[str | None, str]] = set()
        self._checks = self._surprises = 0
        self._rows_are_samples = False
        self._findings: dict[tuple[str, str], Dependence] = {}
        self._doubts: list[str] = []

    def _is_on(self, window: Window) -> bool:
        state = self._state
        if state.config.split_check == "off" or not (world.size() > 1 or is_cut(window)):
            return False
        # Local batch norm in pieces is a difference that the user has chosen, and it would hide any other.
        is_hidden = state.micro_batch_size.samples and any(module.training for module in window.inventory.batch_norms)
        if is_hidden and self._is_new("hidden"):
            doubt = "whether the loss depends on the split, since each piece has batch-norm statistics of its own"
            self._report([Verdict([], [doubt], set(), set())], with_doubts=True)
        return not is_hidden

    def before_update(self, window: Window, val_feeds: Iterable[Feed]) -> None:
        """At the start, now and then, and when a batch is first cut in a new way."""
        if not self._is_on(window):
            return
        name, ranks = window.optimizer, world.size()
        self._note_rows(window)
        totals = [part.total for part in window.parts if part.total > 1]
        cuts = {
            (name, self._state.feed.number, self._state.micro_batch_size.samples, total % ranks != 0, total < 2 * ranks)
            for total in totals
        }
        is_new, is_due = not cuts <= self._seen, bool(totals) and now.step >= self._due.get(name, 0)
        if not (is_new or is_due):
            return
        if is_due:
            is_first = name not in self._due
            self._due[name] = now.step + _EARLY_STEP if is_first else max(4 * now.step, _FIRST_LATE_STEP)
        self._seen |= cuts
        verdicts = [check_loader(self._state, feed) for feed in val_feeds if self._is_new(feed.number)]
        self._report([self._check(window, with_gradients=is_new or self._checks < 2), *verdicts], with_doubts=is_new)

    def after_update(self, window: Window, update: Update) -> None:
        """When a term first appears, a module with buffers first runs on only some ranks, or a batch has lost rows."""
        if not self._is_on(window) or all(part.total == 1 for part in window.parts):
            return
        name, roll = window.optimizer, update.roll
        # A compiled graph hides a cross-entropy that the check, which runs eagerly, has read as one.
        read = {key.name for key in roll.terms if key.kind != "scalar"}
        opaque = {(name, key.name) for key in roll.terms if key.name not in read} & self._inferred - self._opaque
        self._opaque |= opaque
        new_terms = [key.name for key in roll.terms if self._is_new((name, key.name))]
        has_buffers = len(window.inventory.buffers) > 3 * len(window.inventory.batch_norms)
        is_surprise = roll.requests.lost_rows or (
            has_buffers and self._is_new((name, update.partly_idle)) and bool(update.partly_idle)
        )
        is_here = self._requests.lost_rows or any(key.name in new_terms for key in update.own_terms)
        self._requests.lost_rows = False
        self._surprises += is_surprise
        if opaque or new_terms or (is_surprise and self._surprises <= _MOST_SURPRISES):
            holders = gather_objects("the ranks with something new", is_here)
            self._report([self._check(window, focus=holders.index(True) if any(holders) else 0)], bool(new_terms))

    def findings_for(self, window: Window, val_feeds: Iterable[Feed]) -> list[Verdict]:
        """For `check`, which reports them itself."""
        if not self._is_on(window):
            return []
        trial = Trial("fp32", True, _QUANTILES[0], Reading(counts_all=True))
        return [check_split(self._state, window, trial), *(check_loader(self._state, feed) for feed in val_feeds)]

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _note_rows(self, window: Window) -> None:
        for part in window.parts:
            if part.samples and part.origin is not None:
                rows = count_samples(part.batch) or 0
                self._requests.lost_rows |= self._rows_are_samples and rows < part.samples
                self._rows_are_samples |= rows == part.samples

    def _check(self, window: Window, with_gradients: bool = True, focus: int = 0) -> Verdict:
        opaque = frozenset(term for name, term in self._opaque if name == window.optimizer)
        trial = Trial("fp32", with_gradients, _QUANTILES[self._checks % 2], Reading(counts_all=True, opaque=opaque))
        self._checks += 1
        verdict = check_split(self._state, window, trial, focus)
        self._inferred |= {(window.optimizer, term) for term in verdict.inferred}
        self._seen |= {(window.optimizer, term) for term in verdict.terms}
        return verdict

    def _report(self, verdicts: list[Verdict], with_doubts: bool) -> None:
        found = {(finding.kind, finding.name): finding for verdict in verdicts for finding in verdict.findings}
        new = [finding for key, finding in found.items() if key not in self._findings]
        self._findings = found | self._findings
        doubts = dict.fromkeys(doubt for verdict in verdicts for doubt in verdict.doubts if with_doubts)
        for doubt in (doubt for doubt in doubts if doubt not in self._doubts):
            self._doubts.append(doubt)
            if world.rank() == 0:
                say(f"The split check cannot tell {doubt}. `safedist verify` may.")
        if self._journal.reporter:
            findings = [finding.as_dict() for finding in self._findings.values()]
            self._journal.reporter.table(run_files.SPLIT_CHECK, {"findings": findings, "cannot_tell": self._doubts})
        is_error = self._state.config.split_check in ("cure", "error")
        if new or (found and is_error):
            report = _wording(new or list(found.values()))
            if is_error:
                raise SafedistError(f"{report}\nTo train all the same, set split_check='warn'.")
            warn(f"{report}\nIf that is meant, set split_check='off'.")


def _wording(findings: list[Dependence]) -> str:
    buffers = [finding for finding in findings if finding.kind == "buffer"]
    lines = [finding.message for finding in findings if finding not in buffers[_MOST_BUFFERS:]]
    if others := [finding.name for finding in buffers[_MOST_BUFFERS:]]:
        lines.append(f"so are the buffers {listing(others, most=24)}.")
    who = f"{world.size()} ranks" if world.size() > 1 else "the pieces of a batch"
    headline = f"the split check found that {who} do not give the result of one process, at step {now.step}."
    return "\n  ".join([headline, *lines])
