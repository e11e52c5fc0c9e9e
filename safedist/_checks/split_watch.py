"""When the split check runs during `fit`, and what is made of its findings: a cure, a stop or a warning."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from safedist._checks.drift import DriftWatch
from safedist._checks.examiner import Examiner
from safedist._checks.passes import HIGH_DRAWS, LOW_DRAWS, Trial
from safedist._checks.shapes import GraphWatch, ShapeWatch, differing_slots
from safedist._checks.shared_modules import Outcome
from safedist._checks.split_check import CURE_BY_HAND, Dependence, Report
from safedist._checks.steps import Steps
from safedist._checks.together import CannotTellError
from safedist._data.feed import Feed
from safedist._reporting import run_files
from safedist._reporting.journal import Journal
from safedist._runtime import world
from safedist._runtime.notices import say, warn
from safedist._step.micro_batches import is_cut
from safedist._step.program import Program
from safedist._step.roll_call import RollCall
from safedist._step.terms import Reading
from safedist._step.whole_batch import Sharing
from safedist._step.whole_plan import Rules
from safedist._step.window import Window
from safedist._wording import listing
from safedist.errors import SafedistError

# By the first, weights that start at zero have moved.
_EARLY_STEP, _FIRST_LATE_STEP = 3, 500
_MOST_NEW_CALLS = 6
_MOST_BUFFERS = 4


class SplitWatch:
    def __init__(self, program: Program, steps: Steps, journal: Journal, val_feeds: Iterable[Feed]) -> None:
        self._program, self._steps, self._journal, self._val_feeds = program, steps, journal, val_feeds
        self._examiner, self._shapes = Examiner(program, steps), ShapeWatch(program.model)
        self._graphs: dict[str | None, GraphWatch] = defaultdict(GraphWatch)
        self._seen: set[Any] = set()
        self._due: dict[tuple[str | None, bool], int] = {}
        self._checks = self._new_calls = 0
        self._surprise: list[int] | None = None
        """The ranks around which the next check takes its samples, if the last pass has met something new."""
        self._latest: tuple[Any, list[int]] = None, []
        """The update that was checked last, and the ranks whose samples that took."""
        self._inferred: set[str] = set()
        self._opaque: set[str] = set()
        self._sharing: dict[str | None, Sharing] = {}
        self._refusal: str | None = None
        """A stop that waits for one real pass, since the program's own error would say more."""
        self._has_tried_for_real = False
        self._findings: dict[tuple[str, str], Dependence] = {}
        self._doubts: list[str] = []
        self._account: dict[str, Any] = {}

    def is_on(self, window: Window) -> bool:
        return self._program.config.split_check != "off" and (world.size() > 1 or is_cut(window))

    def check_split(self, window: Window) -> None:
        """Checks at the start, now and then, and after something new. A cure leaves the step, or makes it whole."""
        if not self.is_on(window):
            return
        if trial := self._trial_due(window):
            for focus in self._surprise or [0]:
                with self._shapes.learning():
                    report, ranks = self._examiner.as_split(window, trial, focus, self._new_val_feeds())
                self._latest = (window.step, window.optimizer), ranks
                self._shapes.watch_calls_of([name.rpartition(".")[0] for own in report.passes for name in own.tensors])
                self._learn(window, report)
                if not report.is_sound:
                    break
            self._surprise = None
            self._act_on(window, report)
        if not window.is_whole:
            self._shapes.begin(window, may_lose_rows=not self._steps.feed.has_default_collate)

    def cure_failure(self, window: Window, failure: CannotTellError) -> None:
        """Acts on a loss that has raised on the ranks' parts."""
        self._steps.whole.cause = f"the loss fails on a rank's part of a batch ({failure})"
        self._steps.go_whole(window)

    def check_whole(self, window: Window) -> None:
        """Finds what to share out, and compares the result with one process's, on the same schedule."""
        rules, name = self._steps.whole.rules.setdefault(window.optimizer, Rules()), window.optimizer
        sharing = self._sharing.get(name)
        if sharing and sharing.has_met_new_call and self._new_calls < _MOST_NEW_CALLS:
            self._new_calls, self._surprise = self._new_calls + 1, [0]
        if trial := self._trial_due(window):
            outcome = self._examiner.as_whole(window, trial, rules, self._new_val_feeds())
            self._surprise = None
            self._learn(window, outcome.report)
            self._act_on_whole(window, outcome)
        if trial or sharing is None or sharing.rules is not rules:
            self._sharing[name] = Sharing(dict(self._program.named_modules()), rules)
        window.around_pass = self._sharing[name].around_pass

    def must_check(self, window: Window, roll: RollCall) -> bool:
        """Says whether the pass has met something that no check has seen, so that its update must wait for one."""
        if self._refusal:
            self._has_tried_for_real = True
            return True
        if window.is_whole and (misfits := self._sharing[window.optimizer].misfits):
            self._sharing[window.optimizer].rules.keep_whole(sorted(misfits))
            self._surprise = [0]
            return True
        if not (window.is_whole or self.is_on(window)) or window.samples == len(window.parts):
            return False
        slots = {} if window.is_whole else differing_slots(roll.shapes)
        # Uneven parts may differ in harmless ways, which must not use up the check of a harmful one.
        is_even = not slots or all(part.total % world.size() == 0 for part in window.parts)
        kinds = {("shapes", window.optimizer, slot, is_even): rank for slot, rank in slots.items()}
        focuses = {rank for kind, rank in kinds.items() if kind not in self._seen}
        if not window.is_whole:
            changed = self._graphs[window.optimizer].changed_ranks(roll.shapes)
            focuses |= {min(rank, max(world.size() - 2, 0)) for rank in changed[:1]}
        if self._latest[0] == (window.step, window.optimizer):
            focuses = {
                rank for rank in focuses if not {rank, min(rank + 1, world.size() - 1)}.issubset(self._latest[1])
            }
        self._seen.update(kinds)
        if (terms := (window.optimizer, *roll.terms)) not in self._seen:
            self._seen.add(terms)
            if self._has_new_terms(window, roll):
                # Any rank may be the only one to have the term.
                focuses |= {0} if window.is_whole or world.size() <= 3 else set(range(0, world.size(), 2))
        self._surprise = sorted(focuses) or None
        return bool(focuses)

    def _has_new_terms(self, window: Window, roll: RollCall) -> bool:
        label = self._program.optimizers.label(window.optimizer)
        names = {key: f"{label}/{key.name}" if label else key.name for key in roll.terms}
        # A compiled graph may hide a cross-entropy that the check, which runs eagerly, has read as one.
        read = {name for key, name in names.items() if key.kind != "scalar"}
        opaque = {key.name for key, name in names.items() if name in self._inferred - read} - self._opaque
        self._opaque |= opaque
        return bool([name for name in names.values() if self._is_new(("term", window.is_whole, name))] or opaque)

    def _trial_due(self, window: Window) -> Trial | None:
        if self._refusal and self._has_tried_for_real:
            refusal, self._refusal, self._has_tried_for_real = self._refusal, None, False
            self._seen.clear()
            raise SafedistError(refusal)
        name, ranks, step = (window.optimizer, window.is_whole), world.size(), self._steps.current
        setting = name, self._steps.feed.number, window.micro_batch_size.samples, step and step.changes_batches
        totals = [part.total for part in window.parts if part.total > 1]
        cuts = {(setting, total % ranks != 0, min(total // ranks, 2)) for total in totals}
        is_new, is_due = not cuts <= self._seen, window.step >= self._due.get(name, 0)
        if not totals or not (is_new or is_due or self._surprise):
            return None
        is_first = name not in self._due
        if is_due:
            self._due[name] = window.step + _EARLY_STEP if is_first else max(4 * window.step, _FIRST_LATE_STEP)
        self._seen |= cuts
        self._checks += 1
        return Trial(
            draws=(HIGH_DRAWS, LOW_DRAWS) if is_new or self._surprise else ((LOW_DRAWS, HIGH_DRAWS)[self._checks % 2],),
            with_gradients=is_new or bool(self._surprise) or window.step < _FIRST_LATE_STEP,
            reading=Reading(counts_all=True, opaque=frozenset(self._opaque)),
            tries_lopsided=is_first and self._program.config.split_check == "cure",
            repeats=2 if is_first and window.optimizer in self._program.side_effects else 1,
        )

    def _new_val_feeds(self) -> list[Feed]:
        return [feed for feed in self._val_feeds if self._is_new(("feed", feed.number))]

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _learn(self, window: Window, report: Report) -> None:
        if report.is_postponed:
            self._due[window.optimizer, window.is_whole] = window.step + 1
        if report.findings:
            # Weights that have come apart give other results too, and the split is then not the cause.
            DriftWatch(self._program, set()).compare()
        keys = {key for own in report.passes for key in own.terms}
        self._seen |= {("term", window.is_whole, key.name) for key in keys}
        self._inferred |= {key.name for key in keys if key.kind != "scalar"}

    def _act_on(self, window: Window, report: Report) -> None:
        policy, loaders = self._program.config.split_check, self._examiner.take_loader_report()
        is_curable = policy == "cure" and not loaders.findings
        self._record(window, loaders, report, is_quiet=is_curable)
        if not is_curable or report.is_sound:
            return
        if report.failure and not report.failure.may_follow_split:
            self._refusal = (
                f"the split check could not finish at step {window.step}: {report.failure}.\n"
                "To train without it, set split_check='warn'."
            )
            return
        self._steps.whole.cause = report.cause()
        self._steps.go_whole(window)

    def _act_on_whole(self, window: Window, outcome: Outcome) -> None:
        whole, report, config = self._steps.whole, outcome.report, self._program.config
        loaders = self._examiner.take_loader_report()
        self._record(window, Report() if config.split_check == "off" else loaders, Report(), is_quiet=True)
        if obstacle := outcome.obstacle(window):
            self._record(window, Report(), report, is_quiet=True)
            refusal = whole.refusal(obstacle, CURE_BY_HAND)
            if config.split_check == "warn":
                warn(refusal)
            elif config.split_check != "off" and report.failure and not report.failure.is_out_of_memory:
                self._refusal = refusal
            elif config.split_check != "off":
                self._seen.clear()
                raise SafedistError(refusal)
        elif self._is_new(("shared", window.optimizer, *outcome.joined)):
            self._journal.say(outcome.describe(window, whole.cause))
            name = self._program.optimizers.label(window.optimizer) or "loss"
            self._account[name] = {"from_step": window.step, "joined_bytes": outcome.joined, "share": outcome.share}
            self._record(window, Report(), Report(), is_quiet=True)

    def _record(self, window: Window, loaders: Report, loss: Report, *, is_quiet: bool) -> None:
        """Keeps the findings, and stops or warns. With `is_quiet`, the caller acts on those of the loss."""
        found = {(finding.kind, finding.name): finding for finding in (*loaders.findings, *loss.findings)}
        open_ = [own for own in found.values() if not is_quiet or own.kind == "loader"]
        new = [own for own in open_ if (own.kind, own.name) not in self._findings]
        self._findings = found | self._findings
        for doubt in (doubt for doubt in (*loaders.doubts, *loss.doubts) if doubt not in self._doubts):
            self._doubts.append(doubt)
            if world.rank() == 0 and (not is_quiet or doubt in loaders.doubts):
                say(f"The split check cannot tell {doubt}. `safedist verify` may.")
        if self._journal.reporter:
            table = {"findings": [own.as_dict() for own in self._findings.values()], "cannot_tell": self._doubts}
            self._journal.reporter.table(
                run_files.SPLIT_CHECK, table | ({"whole_batch": self._account} if self._account else {})
            )
        if open_ and self._program.config.split_check != "warn":
            self._seen.clear()
            raise SafedistError(f"{_wording(window, open_)}\nTo train all the same, set split_check='warn'.")
        if new:
            warn(f"{_wording(window, new)}\nIf that is meant, set split_check='off'.")


def _wording(window: Window, findings: list[Dependence]) -> str:
    buffers = [finding for finding in findings if finding.kind == "buffer"]
    lines = [finding.message for finding in findings if finding not in buffers[_MOST_BUFFERS:]]
    if others := [finding.name for finding in buffers[_MOST_BUFFERS:]]:
        lines.append(f"so do the buffers {listing(others, most=24)}.")
    who = f"{world.size()} ranks" if world.size() > 1 else "the micro-batches"
    headline = f"the split check found that {who} do not give the result of one process, at step {window.step}."
    is_curable = all(finding.kind != "loader" for finding in findings)
    cure = f"\nWith split_check='cure' the loss runs on the whole batch. The cheaper cure is to {CURE_BY_HAND}."
    return "\n  ".join([headline, *lines]) + cure * is_curable
