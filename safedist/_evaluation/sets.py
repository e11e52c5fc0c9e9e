"""How the ranks share a loader's batches: in parts, or whole and in turn where parts would change the result."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from safedist._data.cutting import cut_out, micro_batch_rows
from safedist._data.feed import Feed
from safedist._data.parts import Part, note_size
from safedist._data.whole import CollateError
from safedist._evaluation.collecting import RowsError
from safedist._evaluation.split_probe import DependenceError, KeptResults, SplitProbe, Unchecked
from safedist._evaluation.sweep import Sweep
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._runtime.failures import is_out_of_memory
from safedist._runtime.notices import say, warn
from safedist._step.program import Program
from safedist._step.window import autocast
from safedist.errors import SafedistError


class Work(Protocol):
    """What is done with each batch: scoring it, or collecting from it."""

    subject: str
    roots: list[Any]
    """The user's function, and the objects that it changes."""
    is_in_turn: bool
    """Whether even the rounding must be the same on any number of ranks."""
    known_dependence: str | None
    """Equal on all ranks. It is read before a pass, and again after `finish`."""

    def begin(self) -> None: ...

    def take(self, number: int, part: Part, call: Callable[[Callable[[Any], Any]], Any]) -> None:
        """`call(function)` runs a function on the part's batch, as a forward pass."""

    def outcome(self) -> dict[tuple[str, int], Any]:
        """Returns what this rank has made since `begin`, by a name for messages and a number that makes it unique."""

    def finish(self) -> Any:
        """Every rank calls this, and gets the same result."""


class EvaluationSet:
    """It belongs to one loader, and remembers what it has found."""

    def __init__(self, program: Program, feed: Feed, said: set[str]) -> None:
        self.feed, self._program, self._said = feed, program, said
        self._passes, self._samples, self._is_in_turn = 0, 0, False

    def run(self, work: Work, micro_batch_size: int | None, is_interrupted: Callable[[], bool]) -> Any:
        mode = self._program.config.split_check
        if self._is_in_turn or mode == "off" or ((world.size() == 1 or work.is_in_turn) and not micro_batch_size):
            return self._run_pass(work, None if self._is_in_turn else micro_batch_size, is_interrupted, None)
        if (reason := work.known_dependence) and mode != "warn":
            self._answer(work, reason)
            return self.run(work, micro_batch_size, is_interrupted)
        self._passes += 1
        side_effects = KeptResults(self._program, work.roots)
        probe = SplitProbe(self._program, self.feed, micro_batch_size, lambda *own: self._try(work, *own), work.roots)
        try:
            result = self._run_pass(work, micro_batch_size, is_interrupted, probe)
            # An untrained model may score the same by any split, so passes 1, 4, 16 and so on are probed.
            is_due = self._passes.bit_count() == 1 and self._passes.bit_length() % 2 == 1
            own = work.known_dependence or (probe.finding() if is_due else None)
            reasons = list(filter(None, gather_objects("the probes of the split", own)))
        except (DependenceError, CollateError) as error:
            if mode != "cure":
                raise
            result, reasons = None, [str(error).partition("\n")[0]]
        if not reasons:
            return result
        reason = min(reasons, key=lambda own: isinstance(own, Unchecked))
        if mode != "cure":
            self._answer(work, reason)
            return result
        side_effects.undo()
        self._is_in_turn, seen = True, self._samples
        result = self._run_pass(work, None, is_interrupted, None, least_samples=seen)
        self._answer(work, reason)
        return result

    def _answer(self, work: Work, reason: str) -> None:
        mode, verb = self._program.config.split_check, "may depend" if isinstance(reason, Unchecked) else "depends"
        finding = f"{work.subject} {verb} on how the batches of {self.feed.name} are split: {reason}."
        cure = "Treat each sample by itself, or set split_check='cure', under which ranks take whole batches in turn."
        if mode == "error" and not isinstance(reason, Unchecked):
            raise SafedistError(f"{finding}\n{cure}")
        self._is_in_turn = mode == "cure"
        if (key := f"{work.subject} {self.feed.name}") not in self._said and world.rank() == 0:
            self._said.add(key)
            say(f"{finding} So each batch goes whole to one rank.") if mode == "cure" else warn(f"{finding}\n{cure}")

    def _run_pass(
        self,
        work: Work,
        micro_batch_size: int | None,
        is_interrupted: Callable[[], bool],
        probe: SplitProbe | None,
        least_samples: int = 0,
    ) -> Any:
        def see(number: int, part: Part) -> None:
            if probe:
                probe.note(number, part)
            rows = micro_batch_rows(part.samples, micro_batch_size) if part.samples else []
            try:
                for micro_batch in (cut_out(part, own) if len(rows) > 1 else part for own in rows):
                    self._take(work, number, micro_batch, self._program.config.precision)
            except Exception as error:
                is_users = isinstance(error, RowsError) or not (
                    isinstance(error, SafedistError) or is_out_of_memory(error)
                )
                may_cure = probe and is_users and self._program.config.split_check == "cure"
                if may_cure and probe and (reason := probe.explain_error(part)):
                    raise DependenceError(reason) from None
                raise

        work.begin()
        sweep = Sweep(self.feed, see, is_interrupted)
        try:
            sweep.run(in_turn=self._is_in_turn or work.is_in_turn)
        finally:
            self._samples = sweep.samples
        if sweep.samples < least_samples:
            raise SafedistError(
                f"{work.subject} depends on how the batches are split, and {self.feed.name} cannot be read again to "
                "take them whole.\nGive a list or a DataLoader, and not an iterator."
            )
        return work.finish()

    def _try(self, work: Work, parts: Iterator[Part], precision: str) -> dict[tuple[str, int], Any]:
        work.begin()
        for part in parts:
            self._take(work, 0, part, precision)
        return work.outcome()

    def _take(self, work: Work, number: int, part: Part, precision: str) -> None:
        def call(function: Callable[[Any], Any]) -> Any:
            try:
                with self._program.strategy.forward(), autocast(self._program.device, precision):
                    return function(part.batch)
            except Exception as error:
                note_size(error, part)
                raise

        work.take(number, part, call)
