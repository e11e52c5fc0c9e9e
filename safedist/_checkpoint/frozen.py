"""Weights that do not change go into one file, which a run's checkpoints share."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safedist._checkpoint import format, migrations
from safedist._checkpoint.format import DamagedError
from safedist._checkpoint.tensor_files import FileFacts, flush
from safedist._compat import local, tree_leaves
from safedist._runtime.drafts import draft_of
from safedist.errors import SafedistError

# Below these, a checkpoint that is whole by itself is worth more than the space.
_LEAST_BYTES, _LEAST_SHARE = 2**16, 0.25
Frozen = dict[str, FileFacts]
"""The name of the shared file, with the digest of each weight that a checkpoint leaves to it. It may be empty."""


def untrained_names(weights: dict[str, Tensor], optimized: Iterable[Tensor]) -> list[str]:
    """Returns none if they are too few for a file of their own."""
    trained = {local(parameter).data_ptr() for parameter in optimized if parameter.requires_grad}
    names = [name for name, value in weights.items() if value.numel() and local(value).data_ptr() not in trained]
    return names if _are_many(names, weights) else []


def unfrozen(weights: dict[str, Tensor], frozen: Frozen) -> dict[str, Tensor]:
    return {name: value for name, value in weights.items() if not any(name in own for own in frozen.values())}


def frozen_averages(averages: dict[str, Any], weights: dict[str, Tensor], frozen: Frozen) -> set[str]:
    """Returns those that equal their frozen weights on this rank. An average takes from the model what it lacks."""
    names = (name for digests in frozen.values() for name in digests if name in averages)
    shards = {name: local(tree_leaves(averages[name])[0]) for name in names}
    return {name for name, own in shards.items() if torch.equal(own, local(weights[name]).to(own))}


class FrozenWeights:
    """It goes by the digests of untrained weights, since a momentum teacher needs no gradient and still changes."""

    def __init__(self, parent: Path) -> None:
        self._parent, self._file = parent, parent / format.FROZEN.format("")
        self._stamp: tuple[int, int] | None = None
        self._in_file: FileFacts = {}
        self._previous: FileFacts | None = None

    def wanted(self, weights: dict[str, Tensor], digests: FileFacts) -> FileFacts:
        """Returns those that a checkpoint should first write to `path_for` them, and `adopt`."""
        present = self._present(digests)
        unchanged, self._previous = _common(digests, self._previous or {}), digests or self._previous
        return unchanged if _are_many(unchanged.keys() - present.keys(), weights) else {}

    def path_for(self, digests: FileFacts) -> Path:
        """The file is named by its content, so it never takes the place of one that an older checkpoint needs."""
        content = hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()
        return self._parent / format.FROZEN.format(content[:16])

    def adopt(self, path: Path, digests: FileFacts) -> None:
        flush(self._parent)
        self._file, self._in_file = path, digests
        self._stamp = self._stamp_now()

    def shared(self, weights: dict[str, Tensor], digests: FileFacts) -> Frozen:
        return {self._file.name: present} if _are_many(present := self._present(digests), weights) else {}

    def give_way_to(self, whole: Path, frozen: Frozen) -> None:
        """The file becomes a second name for the whole model's, if that holds every tensor that a checkpoint may need.

        Either name can then be deleted or replaced, and the other stays whole.
        """
        digests = frozen[self._file.name]
        # Some file systems have no hard links.
        with suppress(OSError, SafedistError):
            manifests = [format.read_manifest(path.parent) for path in self._parent.rglob(format.MANIFEST)]
            if all(own.frozen.get(self._file.name, {}).items() <= digests.items() for own in manifests):
                with draft_of(self._file) as draft:
                    os.link(whole, draft)
                self.adopt(self._file, digests)

    def _present(self, digests: FileFacts) -> FileFacts:
        """Returns those that the file holds."""
        if digests and self._previous is None:
            self._adopt_newest()
            self._previous = self._in_file or digests
        return _common(digests, self._in_file) if self._stamp == self._stamp_now() else {}

    def _adopt_newest(self) -> None:
        """A resumed run goes on with the file that it has."""
        for folder in format.list_checkpoints(self._parent)[-1:]:
            with suppress(DamagedError):
                manifest = format.read_manifest(folder)
                usable = {} if migrations.describes_frozen_file(manifest.format) else manifest.frozen
                for name, digests in usable.items():
                    format.read_frozen(self._parent, name, manifest)
                    self.adopt(self._parent / name, digests)

    def _stamp_now(self) -> tuple[int, int] | None:
        """It changes if someone deletes or overwrites the file."""
        return ((status := self._file.stat()).st_size, status.st_mtime_ns) if self._file.exists() else None


def _are_many(names: Iterable[str], weights: dict[str, Tensor]) -> bool:
    sizes = {name: value.numel() * value.element_size() for name, value in weights.items()}
    return sum(map(sizes.__getitem__, names)) >= max(_LEAST_BYTES, _LEAST_SHARE * sum(sizes.values()))


def _common(digests: FileFacts, others: FileFacts) -> FileFacts:
    return {name: digest for name, digest in digests.items() if others.get(name) == digest}
