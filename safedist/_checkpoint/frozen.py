"""Weights that do not change go into one file, which a run's checkpoints share."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from safedist._checkpoint import format
from safedist._checkpoint.format import DamagedError, FileFacts
from safedist._runtime.communication import bytes_of

# Below these, a checkpoint that is whole by itself is worth more than the space.
_LEAST_BYTES, _LEAST_SHARE = 2**16, 0.25


def untrained_names(weights: dict[str, Tensor], optimized: Iterable[Tensor]) -> list[str]:
    trained = {parameter.data_ptr() for parameter in optimized if parameter.requires_grad}
    return [name for name, value in weights.items() if value.numel() and value.data_ptr() not in trained]


class FrozenWeights:
    """It goes by the bytes, since a momentum teacher needs no gradient and changes all the same."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._file: dict[str, FileFacts] = {}
        self._stamp: list[tuple[int, int]] | None = None
        self._in_file: dict[str, bytes] = {}
        self._previous: dict[str, bytes] | None = None

    def split(self, weights: dict[str, Tensor], untrained: list[str]) -> tuple[dict[str, Tensor], dict[str, FileFacts]]:
        """The weights that a checkpoint must hold itself, and the file of the others, which is then on the disk."""
        least = max(_LEAST_BYTES, _LEAST_SHARE * sum(value.nbytes for value in weights.values()))

        def are_many(names: Iterable[str]) -> bool:
            return sum(weights[name].nbytes for name in names) >= least

        if not are_many(untrained):
            return weights, {}
        digests = {name: _digest(weights[name]) for name in untrained}
        if self._previous is None:
            self._adopt_newest()
            self._previous = self._in_file or digests
        if self._stamp != self._stamp_now() or not self._in_file.keys() <= weights.keys():
            self._in_file = {}
        steady = {name: digest for name, digest in digests.items() if self._previous.get(name) == digest}
        self._previous = digests
        shared = {name for name, digest in digests.items() if self._in_file.get(name) == digest}
        if are_many(steady.keys() - shared):
            self._file = format.write_frozen({name: weights[name] for name in steady}, self._parent)
            self._in_file, self._stamp, shared = steady, self._stamp_now(), set(steady)
        if not are_many(shared):
            return weights, {}
        return {name: value for name, value in weights.items() if name not in shared}, self._file

    def _adopt_newest(self) -> None:
        """A resumed run goes on with the file that it has."""
        for folder in format.list_checkpoints(self._parent)[-1:]:
            with suppress(DamagedError):
                for name, facts in format.read_manifest(folder).frozen.items():
                    if format.is_as_written(self._parent / name, facts):
                        tensors = format.load_tensors(self._parent / name)
                        self._file, self._in_file = {name: facts}, {key: _digest(tensors[key]) for key in tensors}
                        self._stamp = self._stamp_now()

    def _stamp_now(self) -> list[tuple[int, int]]:
        """It changes if someone deletes or overwrites the file."""
        found = [path.stat() for name in self._file if (path := self._parent / name).exists()]
        return [(status.st_size, status.st_mtime_ns) for status in found]


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(bytes_of(tensor).numpy().data)
    return digest.digest()
