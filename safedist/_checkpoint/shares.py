"""The tensors that ranks write and read for themselves, through torch.distributed.checkpoint.

They go into safetensors files, since its usual metadata is a pickle. `state.pt` has a note in the place of each.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from safedist._checkpoint.values import STORED, Stored, mapped
from safedist._compat import is_sharded, local
from safedist._parallel.fsdp_tensor import bare
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._runtime.randomness import CPU
from safedist.errors import SafedistError

# The writer holds two copies of a file in memory.
_BYTES_IN_A_FILE = 2**24


class Shares:
    """What this rank will write."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}

    def take(self, value: Any, name: str, *, whole_too: bool = False) -> Any:
        """The value with notes for its sharded tensors. Of a whole one that several ranks take, one writes it."""

        def note(tensor: Any, path: tuple[Any, ...]) -> Any:
            is_plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_quantized
            if not (is_sharded(tensor) or (whole_too and is_plain and tensor.numel() > 1 and not tensor.is_complex())):
                return tensor
            key = "/".join(map(str, (name, *path)))
            self._tensors[key] = bare(tensor)
            return {STORED: key}

        return mapped(value, note)

    def write(self, folder: Path) -> list[str]:
        """Every rank calls this, and gets the names of its files, or the same OSError."""
        sizes = gather_objects("the shares", {key: local(tensor).nbytes for key, tensor in self._tensors.items()})
        files, filled = {}, 0
        for own in sizes:
            for key in (key for key in own if key not in files):
                files[key], filled = filled // _BYTES_IN_A_FILE + 1, filled + own[key]
        if not files:
            return []
        writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        # The planner makes the copies.
        writer.per_thread_copy_ahead = 0
        try:
            dcp.save(
                self._tensors, storage_writer=writer, planner=_Planner(), process_group=world.own_group("control", CPU)
            )
        except dcp.CheckpointException as error:
            raise OSError(next(iter(error.failures.values()))[0]) from None
        return sorted(path.name for path in folder.glob(f"shard-{world.rank() + 1:05d}-*"))


class _Planner(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item: Any) -> Any:
        # safetensors takes no tensors that share memory, as tied weights do, or that are channels-last.
        tensor: Any = super().resolve_data(write_item)
        return tensor.to(CPU, memory_format=torch.contiguous_format, copy=True)


class _Reader(dcp.HuggingFaceStorageReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self.read_metadata = cache(self.read_metadata)  # type: ignore[method-assign]


@dataclass
class _InFiles(Stored):
    key: str
    reader: _Reader

    def copy_to(self, target: Tensor) -> Tensor:
        try:
            # It warns that it is not distributed.
            with warnings.catch_warnings(action="ignore"):
                dcp.load({self.key: bare(target)}, storage_reader=self.reader, no_dist=True)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise SafedistError(f"cannot read {self.key} from {self.reader.path}: {cause}") from None
        return target


def with_stored_tensors(state: Any, folder: Path, damaged: Callable[[str], Exception]) -> Any:
    """The state with a `Stored` for each note. No values are read yet."""
    reader = _Reader(folder)
    try:
        found: Any = reader.read_metadata().state_dict_metadata
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise damaged(f"a safetensors file in it is unreadable ({error})") from None

    def stored(value: Any, _: Any) -> Any:
        if not (isinstance(value, dict) and STORED in value):
            return value
        if (key := value[STORED]) not in found:
            raise damaged(f"no file holds {key}")
        return _InFiles(found[key].size, found[key].properties.dtype, key, reader)

    return mapped(state, stored)
