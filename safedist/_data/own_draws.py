"""A dataset with a seeded generator of its own makes one process's draws only if it loads every sample, in order."""

from typing import Any

from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import state_of
from safedist._runtime.reach import generators_among, reachable

# A generator that has not moved after so many samples of an epoch is taken to serve another purpose.
_SAMPLES_TO_DECIDE = 256


class OwnDraws:
    """Tells a rank's loader, or one of its workers, when to load the other ranks' samples too. All ranks build one."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        marks = _marks_of(generators_among(reachable([dataset]))) if world.size() > 1 else []
        everyones = gather_objects("the dataset's generators", marks)
        # Generators that were not seeded differ between the ranks, so no rank repeats another's draws.
        self._seeded = [n for n, own in enumerate(zip(*everyones, strict=False)) if len(set(own)) == 1]
        self._epoch: int | None = None
        self._generators: list[Any] = []
        self._marks: list[int] = []
        self._loaded, self._draws, self._is_whole = 0, False, False

    @property
    def is_seeded(self) -> bool:
        return bool(self._seeded)

    def needs_whole_batch(self, epoch: int, samples: int) -> bool:
        """Is asked before each batch. `epoch` is any number that changes with the epoch."""
        if not self._seeded:
            return False
        if epoch != self._epoch:
            found = generators_among(reachable([self._dataset]))
            self._generators = [generator for n, generator in enumerate(found) if n in self._seeded]
            self._epoch, self._marks, self._loaded, self._draws = epoch, _marks_of(self._generators), 0, False
        self._is_whole = self._draws or self._loaded < _SAMPLES_TO_DECIDE
        self._loaded += samples
        return self._is_whole

    def note_batch(self) -> str | None:
        """Is called once a batch has been loaded. Returns the failure if its draws were not one process's."""
        if self._draws or _marks_of(self._generators) == self._marks:
            return None
        self._draws = self._is_whole
        if self._draws:
            return None
        return (
            f"{type(self._dataset).__name__} drew from a seeded generator of its own after {_SAMPLES_TO_DECIDE} "
            "samples that drew nothing, so the ranks would repeat each other's draws.\n"
            "Draw from torch's, NumPy's or Python's global generator."
        )


def _marks_of(generators: list[Any]) -> list[int]:
    return [fingerprint(state_of(generator)) for generator in generators]
