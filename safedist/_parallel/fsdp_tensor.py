"""A sharded tensor that refuses to be used as if it were whole.

A bare DTensor goes wrong in silence: `weight.norm().item()` is that of one rank's shard, and `weight.data = x` does
nothing. All ranks together can read this one without a gradient, or overwrite it. Anything else is refused by name.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from safedist._compat import (
    is_sharded,
    local,
    pose_as_sharded,
    share_gradient_hooks,
    storage_number,
    tree_leaves,
    tree_map_only,
    version_of,
    without_subclasses,
)
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import barrier, gather_stacked
from safedist._runtime.fingerprints import quick_checksum
from safedist.errors import SafedistError

# These need no values.
_DESCRIBING = {
    *("__get__", "__set__", "__delete__", "__hash__", "__len__", "__repr__", "__format__"),
    *("size", "dim", "numel", "nelement", "ndimension", "stride", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "untyped_storage", "storage_offset"),
    *("detach", "detach_", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_CASTS = {"to", "cpu", "cuda", "double", "float", "half", "bfloat16", "type_as", "contiguous"}
_ON_THE_SHARD = _DESCRIBING | _CASTS
ON_EVERY_RANK = "Do that on every rank alike, or load the run's model.safetensors into a new model."


@dataclass
class Lineage:
    """What a weight shares with its views."""

    name: str
    checksum: Any = 0
    """Of what the program has written to it. No other rank has this shard, so the ranks compare that in its place."""


class ShardedTensor(DTensor):
    lineage = Lineage("a tensor of the optimizer")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        if _Replaced in types:
            return _Replaced.__torch_function__(func, types, args, kwargs)
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and (name in ("copy_", "zero_") or (name, attribute) == ("__set__", "data")):
            return first._overwrite(args[1] if len(args) > 1 else torch.zeros((), device=first.device))
        if name in _FACTORIES or (name in _CASTS and first is None):
            return func(*map(local, args), **kwargs)
        is_whole_gradient = (name, attribute) == ("__set__", "grad") and not (args[1] is None or is_sharded(args[1]))
        if first is not None and name in _ON_THE_SHARD and attribute not in _VIEWS and not is_whole_gradient:
            with without_subclasses():
                result = func(*args, **kwargs)
            if name in _DESCRIBING or result is first:
                return _derived(result, first, attribute or name) if type(result) is DTensor else result
        return _read(func, attribute or name, args, kwargs)

    @torch.no_grad()
    def _overwrite(self, source: Tensor) -> Tensor:
        if is_sharded(source) and source.shape == self.shape:
            local(self).copy_(local(source))
            return self
        with world.pretending_to_be_alone(False):
            count, rank = _rows_of_a_shard(self), world.rank()
        source = source.detach().clone() if is_sharded(source) else source
        local(self).copy_(source.expand(self.shape)[rank * count : (rank + 1) * count])
        if "lineage" in vars(self):
            self.lineage.checksum = self.lineage.checksum + quick_checksum(source).to(self.device)
        return self

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()

    def numpy(self, **options: Any) -> Any:
        raise _refusal(self, "numpy")

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def _read(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Runs a function on whole copies. They could pass on neither a gradient nor a write."""
    sharded = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ShardedTensor)}
    for tensor in sharded.values():
        if name in ("data_ptr", "grad") or (tensor.requires_grad and torch.is_grad_enabled()):
            raise _refusal(tensor, name)
    # In inference mode, a tensor would not count the writes to it.
    with torch.inference_mode(False), torch.no_grad():
        wholes = {key: _gathered(tensor) for key, tensor in sharded.items()}
    args, kwargs = tree_map_only(ShardedTensor, lambda tensor: wholes[id(tensor)], (args, kwargs))
    result = func(*args, **kwargs)
    aliases = {storage_number(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and name not in _CASTS}
    for key, whole in wholes.items():
        if version_of(whole) or storage_number(whole) in aliases:
            raise _refusal(sharded[key], name)
    return result


def _refusal(tensor: ShardedTensor, name: str) -> SafedistError:
    return SafedistError(
        f"{tensor.lineage.name} is sharded, so a rank has only a part of it, and {name} uses it as if it were whole.\n"
        "Under shard='model' a block's weights are whole only while that block is called. Leave the block out of "
        "shard_blocks, or set shard='optimizer'. For a whole copy, call .detach().full_tensor() on every rank, and "
        "to change it, .detach().copy_(whole)."
    )


def _derived(result: Any, source: ShardedTensor, how: str) -> Any:
    result.__class__ = ShardedTensor
    if how == "grad":
        result.lineage = Lineage(f"the gradient of {source.lineage.name}")
    elif how in ("data", "detach") and "lineage" in vars(source):
        result.lineage = source.lineage
    return result


def _rows_of_a_shard(tensor: Tensor) -> int:
    return -(-len(tensor) // world.size())


def _gathered(tensor: ShardedTensor) -> Tensor:
    name, shard = tensor.lineage.name, local(tensor).detach()
    if world.is_pretending():
        raise SafedistError(f"it reads {name}, which is sharded, and one rank cannot do that alone")
    with phase(f"reading {name}, which is sharded", advice=ON_EVERY_RANK):
        barrier(f"a copy of {name}")
        padded = shard.new_zeros(_rows_of_a_shard(tensor), *tensor.shape[1:])
        padded[: len(shard)] = shard
        return gather_stacked(padded, "gradients").flatten(0, 1)[: len(tensor)].clone()


def bare(tensor: Tensor) -> Tensor:
    """For torch's own code, which knows that it has a DTensor."""
    with without_subclasses():
        return tensor.detach()


def with_shard(like: Any, shard: Tensor) -> Tensor:
    """A tensor that is sharded as `like` is, over the memory of `shard`."""
    tensor = DTensor.from_local(
        shard.detach(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    tensor.__class__ = ShardedTensor
    return tensor


class _Replaced(nn.Parameter):
    """A parameter from before the sharding, which the program may have kept. It stands for its successor."""

    successor: Tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def full_tensor(self) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__hash__":
            return id(args[0])
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.successor, (args, kwargs or {}))
        return func(*args, **kwargs)


def succeed(original: Any, parameter: Any, name: str) -> None:
    """The original gives up its memory for this rank's shard. As a plain parameter again, an optimizer updates it."""
    parameter.__class__ = ShardedTensor
    vars(parameter).update(vars(original), lineage=Lineage(name))
    share_gradient_hooks(original, parameter)
    original.grad, original.data = None, local(parameter).detach()
    pose_as_sharded(original, local(parameter))
    original.successor, original.__class__ = parameter, _Replaced
