"""What a resume restores of a loader, and its refusal where the loader would give other samples than before."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset

from safedist._data.reloading import copy_of
from safedist._data.settings import EMPTY, Entry, entries_of
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import set_state, state_of, streams_preserved
from safedist._runtime.reach import generators_among, reachable
from safedist._runtime.saved_state import SavedState
from safedist._wording import listing
from safedist.errors import SafedistError

_SAMPLES_TRIED = 8


class _Change(NamedTuple):
    path: str
    owner: str
    before: str
    after: str
    is_saved: bool
    value: Any
    is_beside_cache: bool
    """Such a flag or number may describe the cache, which is not saved."""


class LoaderState:
    """Holds the dataset's own generators, what the program has changed in it, and the batch that opened the epoch."""

    def __init__(self, name: str, loader: Any, may_differ: bool) -> None:
        """With `may_differ`, a resume goes on where it would be refused."""
        self._name, self._may_differ = name, may_differ
        is_loader = isinstance(loader, DataLoader)
        self._roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn} if is_loader else {name: loader}
        self._is_indexed = is_loader and not isinstance(loader.dataset, IterableDataset)
        self._has_workers = is_loader and loader.num_workers > 0
        self._keeps_workers = is_loader and loader.persistent_workers
        self._start = self._at_opening = _marks_of(entries_of(self._roots))
        self._opening: tuple[int, int | None] | None = None
        """An epoch that has been begun, and the digest of its first batch."""
        self._resumed: dict[str, Any] | None = None
        self._lost: list[_Change] = []

    @cached_property
    def generators(self) -> list[Any]:
        """Those with which a map-style dataset, or its collate function, draws for itself."""
        return generators_among(reachable(self._roots.values())) if self._is_indexed else []

    def state_dict(self) -> dict[str, Any]:
        entries = entries_of(self._roots)
        changes = self._changes(entries)
        unseen = [own.path for own in changes if own.after != self._at_opening.get(own.path, EMPTY)]
        return {
            "opening": self._opening,
            "generators": [(type(generator).__name__, state_of(generator)) for generator in self.generators],
            "changes": [tuple(change) for change in (*changes, *self._lost)],
            "unseen_by_workers": [path for path in unseen if self._has_workers and not entries[path].is_shared],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._opening = state["opening"]
        self._apply([_Change(*change) for change in state.get("changes", ())])
        # Workers draw from copies, so the saved state is still that of the seed, if there is one.
        saved = {fingerprint(own) for _, own in state["generators"]}
        is_seeded = any(fingerprint(state_of(generator)) in saved for generator in self.generators)
        self._resumed = state | {"workers_draw": self._has_workers and is_seeded}
        for generator, (kind, own) in zip(self.generators, state["generators"], strict=False):
            if type(generator).__name__ == kind:
                set_state(generator, own)

    def check(self, epoch: int, position: int, first_digest: int | None) -> None:
        """Is called when a batch has been read, and before it trains."""
        earlier, self._opening = self._opening, (epoch, first_digest)
        resumed, self._resumed = self._resumed, None
        if position and earlier and earlier[0] == epoch and earlier != self._opening:
            self._refuse(
                f"gives other batches in epoch {epoch} than it gave before the stop, so some samples would repeat and "
                "others be missed",
                "Let it draw from torch's, NumPy's or Python's global generator, or seed its own in set_epoch.",
            )
        if self._has_workers and (resumed or not position):
            self._at_opening = _marks_of(entries_of(self._roots))
        if resumed:
            self._check_resumed(resumed, position)

    def _check_resumed(self, state: dict[str, Any], position: int) -> None:
        marks, lost, self._lost = _marks_of(entries_of(self._roots)), self._lost, []
        if lost := [change for change in lost if marks.get(change.path, EMPTY) == change.before]:
            named = listing([f"{own.path} (saved {own.after}, here {own.before})" for own in lost], most=4)
            self._refuse(
                f"was changed during the run in a way that a checkpoint cannot hold: {named}",
                "Make that change again in the trainer's load_state_dict, or switch by a flag or a number.",
            )
        if position and (unseen := state.get("unseen_by_workers")):
            self._refuse(
                f"had {listing(unseen, most=4)} changed inside an epoch. Its workers had not seen that yet, and new "
                "ones would",
                "Resume from a checkpoint at the end of an epoch, and make such a change in after_epoch.",
            )
        if state["workers_draw"] and (position or self._keeps_workers) and self._try_loading()[1]:
            self._refuse(
                "has a dataset that draws from a seeded generator of its own, which new workers start afresh. So its "
                "draws would differ from those of an unbroken run",
                "Draw from torch's, NumPy's or Python's global generator.",
            )

    def _refuse(self, fault: str, cure: str) -> None:
        if not self._may_differ:
            raise SafedistError(
                f"cannot resume: {self._name} {fault}.\n{cure} "
                "To go on all the same, set resume_settings='new' (run.resume_settings=new)."
            )

    def _changes(self, entries: dict[str, Entry]) -> list[_Change]:
        changed = {path: own for path, own in entries.items() if own.mark != self._start.get(path, EMPTY)}
        caches = {
            path: own.owner
            for path, own in changed.items()
            if self._start.get(path, EMPTY) == EMPTY and not (own.can_be_saved or own.is_code)
        }
        changes = []
        for path, own in changed.items():
            # What lies in a new object comes and goes with it, and persistent workers keep the dataset that they got.
            if path in caches or own.owner in changed or own.owner not in self._start:
                continue
            if (self._keeps_workers and not own.is_shared) or not (self._is_indexed or _is_switch(own)):
                continue
            value = copy.deepcopy(own.value) if own.can_be_saved else None
            is_beside_cache = own.owner in caches.values() and not isinstance(own.value, float)
            before = self._start.get(path, EMPTY)
            changes.append(_Change(path, own.owner, before, own.mark, own.can_be_saved, value, is_beside_cache))
        return changes

    def _apply(self, changes: list[_Change]) -> None:
        """A change comes back only where the program still builds the value that the run began with."""
        entries = entries_of(self._roots)
        marks = _marks_of(entries)
        changes = [change for change in changes if marks.get(change.path, EMPTY) == change.before]
        by_loading = self._try_loading()[0] if changes and self._is_indexed else {}
        self._lost = []
        for change in changes:
            entry, is_rebuilt = entries.get(change.path), change.owner in by_loading.values()
            # What loading changes is the dataset's own doing. What it leaves alone as it builds a cache is not.
            if change.path in by_loading or (is_rebuilt and not entry) or (change.is_beside_cache and not is_rebuilt):
                continue
            if change.is_saved and entry and entry.put:
                entry.put(change.value)
            else:
                self._lost.append(change)

    def _try_loading(self) -> tuple[dict[str, str], bool]:
        """Loads a few samples. Returns the paths that this changes, with their owners, and whether it draws."""
        try:
            roots = copy_of(self._roots)
        except Exception:
            # Workers must not inherit the files that loading would open.
            if self._has_workers:
                return {}, True
            roots = self._roots
        entries, generators = entries_of(roots), SavedState(generators_among(reachable(roots.values())))
        inner: list[Any] = [own.value for own in entries.values() if own.owner and isinstance(own.value, Dataset)]
        for dataset in (roots["dataset"], *inner):
            with streams_preserved(), suppress(Exception):
                roots["collate_fn"]([dataset[n] for n in range(0, len(dataset), len(dataset) // _SAMPLES_TRIED + 1)])
        marks, after = _marks_of(entries), entries_of(roots).items()
        return {path: own.owner for path, own in after if own.mark != marks.get(path, EMPTY)}, bool(
            generators.restore()
        )


def _marks_of(entries: dict[str, Entry]) -> dict[str, str]:
    return {path: entry.mark for path, entry in entries.items()}


def _is_switch(entry: Entry) -> bool:
    """A stream's counts and lists are its own doing, which a resume repeats by reading it again."""
    return entry.is_code or isinstance(entry.value, bool | float | str | None)
