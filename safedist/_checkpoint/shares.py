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
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from safedist._checkpoint.tensor_files import FileFacts, describe
from safedist._checkpoint.values import STORED, Staging, Stored, mapped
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

    def staged(self, staging: Staging) -> "StagedShares":
        """Every rank calls this. The training may go on once it has returned."""
        own = {key: (local(tensor).nbytes, is_sharded(tensor)) for key, tensor in self._tensors.items()}
        everyones = gather_objects("the shares", own)
        files, filled, loads, kept = {}, 0, [0] * world.size(), {}
        for key, (size, is_shard) in {key: facts for theirs in everyones for key, facts in theirs.items()}.items():
            files[key], filled = filled // _BYTES_IN_A_FILE + 1, filled + size
            writer = min((rank for rank, theirs in enumerate(everyones) if key in theirs), key=loads.__getitem__)
            loads[writer] += 0 if is_shard else size
            if key in own and (is_shard or writer == world.rank()):
                kept[key] = self._tensors[key]
        return StagedShares(_Planner(kept, staging), files, world.rank(), world.own_group("checkpoints", CPU))


class _Planner(dcp.DefaultSavePlanner):
    """It has made its plan, and its copies on the host, before the thread that writes starts."""

    def __init__(self, tensors: dict[str, Tensor], staging: Staging) -> None:
        super().__init__()
        self.set_up_planner(tensors)
        self._plan = super().create_local_plan()
        # safetensors takes no tensors that share memory, as tied weights do, or that are channels-last.
        self._copies = staging.copy({key: local(own) for key, own in tensors.items()}, "shares", contiguous=True)

    def create_local_plan(self) -> dcp.SavePlan:
        return self._plan

    def resolve_data(self, write_item: Any) -> Tensor:
        return self._copies[write_item.index.fqn]


@dataclass
class StagedShares:
    """A thread of every rank writes these, while the training goes on."""

    planner: _Planner
    files: dict[str, int]
    rank: int
    group: dist.ProcessGroup

    def write(self, folder: Path) -> dict[str, FileFacts]:
        """Returns the files of all ranks once they are on the disk, or raises an OSError on every rank."""
        if not self.files:
            return {}
        writer = dcp.HuggingFaceStorageWriter(str(folder), self.files, save_distributed=True)
        # Else it would copy ahead on a stream of the accelerator.
        writer.per_thread_copy_ahead = 0
        try:
            dcp.save({}, storage_writer=writer, planner=self.planner, process_group=self.group)
        except dcp.CheckpointException as error:
            raise OSError(next(iter(error.failures.values()))[0]) from None
        own: Any
        try:
            own = {path.name: describe(path) for path in sorted(folder.glob(f"shard-{self.rank + 1:05d}-*"))}
        except OSError as error:
            own = error
        dist.all_gather_object(everyones := [own] * self.group.size(), own, group=self.group)
        if errors := [theirs for theirs in everyones if isinstance(theirs, OSError)]:
            raise errors[0]
        return {name: facts for theirs in everyones for name, facts in theirs.items()}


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
