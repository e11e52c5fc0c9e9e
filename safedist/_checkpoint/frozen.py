"""Weights that do not change go into one file, which a run's checkpoints share."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from safedist._checkpoint import format, migrations
from safedist._checkpoint.format import DamagedError
from safedist._checkpoint.tensor_files import FileFacts, digest_of, flush, write_weights
from safedist._runtime.drafts import draft_of
from safedist.errors import SafedistError

# Below these, a checkpoint that is whole by itself is worth more than the space.
_LEAST_BYTES, _LEAST_SHARE = 2**16, 0.25


def untrained_names(weights: dict[str, Tensor], optimized: Iterable[Tensor]) -> list[str]:
    trained = {parameter.data_ptr() for parameter in optimized if parameter.requires_grad}
    return [name for name, value in weights.items() if value.numel() and value.data_ptr() not in trained]


class FrozenWeights:
    """It goes by the bytes, since a momentum teacher needs no gradient and changes all the same."""

    def __init__(self, parent: Path) -> None:
        self._parent, self._file = parent, parent / format.FROZEN.format("")
        self._stamp: tuple[int, int] | None = None
        self._in_file: FileFacts = {}
        self._previous: FileFacts | None = None

    def split(
        self, weights: dict[str, Tensor], untrained: list[str], *, may_write: bool = True
    ) -> tuple[dict[str, Tensor], dict[str, FileFacts]]:
        """The weights that a checkpoint must hold itself, and the file of the others, which is then on the disk."""
        least = max(_LEAST_BYTES, _LEAST_SHARE * sum(value.nbytes for value in weights.values()))

        def are_many(names: Iterable[str]) -> bool:
            return sum(weights[name].nbytes for name in names) >= least

        if not are_many(untrained):
            return weights, {}
        digests: FileFacts = {name: digest_of(weights[name]) for name in untrained}
        if self._previous is None:
            self._adopt_newest()
            self._previous = self._in_file or digests
        if self._stamp != self._stamp_now():
            self._in_file = {}
        unchanged, self._previous = _common(digests, self._previous), digests
        if may_write and are_many(unchanged.keys() - _common(digests, self._in_file).keys()):
            self._write({name: weights[name] for name in unchanged}, unchanged)
        if not are_many(shared := _common(digests, self._in_file)):
            return weights, {}
        return {name: value for name, value in weights.items() if name not in shared}, {self._file.name: shared}

    def give_way_to(self, whole: Path, frozen: dict[str, FileFacts]) -> None:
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
                self._stamp, self._in_file = self._stamp_now(), digests

    def _write(self, weights: dict[str, Tensor], digests: FileFacts) -> None:
        """The file is named by its content, so it never takes the place of one that an older checkpoint needs."""
        name = format.FROZEN.format(hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:16])
        write_weights(weights, self._parent / name)
        flush(self._parent)
        self._file, self._in_file = self._parent / name, digests
        self._stamp = self._stamp_now()

    def _adopt_newest(self) -> None:
        """A resumed run goes on with the file that it has."""
        for folder in format.list_checkpoints(self._parent)[-1:]:
            with suppress(DamagedError):
                manifest = format.read_manifest(folder)
                usable = {} if migrations.describes_frozen_file(manifest.format) else manifest.frozen
                for name, digests in usable.items():
                    format.read_frozen(self._parent, name, manifest)
                    self._file, self._in_file = self._parent / name, digests
                    self._stamp = self._stamp_now()

    def _stamp_now(self) -> tuple[int, int] | None:
        """It changes if someone deletes or overwrites the file."""
        return ((status := self._file.stat()).st_size, status.st_mtime_ns) if self._file.exists() else None


def _common(digests: FileFacts, others: FileFacts) -> FileFacts:
    return {name: digest for name, digest in digests.items() if others.get(name) == digest}
