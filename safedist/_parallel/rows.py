"""A sharded tensor that behaves as the whole one would.

A bare DTensor does not: `weight.norm().item()` is that of one rank's rows, and `weight.data = x` does nothing.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from safedist._compat import (
    is_sharded,
    local,
    pose_as_sharded,
    storage_number,
    tree_leaves,
    tree_map_only,
    version_of,
    without_subclasses,
)
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import barrier, gather_stacked
from safedist.errors import SafedistError

# These need no other rank's rows.
_AS_THEY_ARE = {
    *("__get__", "__set__", "__delete__", "__hash__", "__len__", "__repr__", "__format__"),
    *("size", "dim", "numel", "nelement", "ndimension", "stride", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference"),
    *("untyped_storage", "data_ptr", "storage_offset"),
    *("detach", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
_ELEMENTWISE = {
    *("copy_", "zero_", "fill_", "masked_fill_", "clamp_", "nan_to_num_"),
    *("add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_"),
}
_CASTS = {"to", "cpu", "cuda", "double", "float", "half", "bfloat16", "type_as", "contiguous"}
_COMPUTED = {"T", "mT", "H", "mH", "real", "imag"}
blocks_by_storage: WeakValueDictionary[int | None, Any] = WeakValueDictionary()
"""For the rows of each weight, the block that can `read` it."""


class Rows(DTensor):
    """Each rank holds some rows. Whatever needs them all gathers them."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        if any(kind is _Replaced for kind in types):
            return _Replaced.__torch_function__(func, types, args, kwargs)
        if name == "__set__" and attribute == "data":
            args[0].detach().copy_(args[1])
            return None
        if name == "__set__" and attribute == "grad" and not (args[1] is None or is_sharded(args[1])):
            args = args[0], torch.empty_like(args[0]).copy_(args[1])
        if (name in _AS_THEY_ARE and attribute not in _COMPUTED) or (name in _CASTS and is_sharded(args[0])):
            with without_subclasses():
                result = func(*args, **kwargs)
            if name not in _CASTS or result is args[0]:
                return guarded(result) if type(result) is DTensor else result
        if func is torch.autograd.grad:
            args, kwargs = tree_map_only(Rows, _in_graph, (args, kwargs))
            return func(*args, **kwargs)
        if name in _ELEMENTWISE and is_sharded(args[0]):
            target = args[0]
            if block := blocks_by_storage.get(storage_number(target)):
                block.note_write(target, tree_leaves((args[1:], kwargs)))
            own = tree_map_only(Tensor, lambda other: _own_rows(other, target.shape), (args, kwargs))
            with torch.no_grad():
                func(*own[0], **own[1])
            return target
        return _on_the_whole(func, args, kwargs)

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()

    def numpy(self, **options: Any) -> Any:
        return self.clone().numpy(**options)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def guarded(tensor: Any) -> Any:
    tensor.__class__ = Rows
    return tensor


def bare(tensor: Tensor) -> Tensor:
    """For torch's own code, which knows that it has a DTensor."""
    with without_subclasses():
        return tensor.detach()


def with_rows(like: Any, rows: Tensor) -> Tensor:
    """A tensor that is sharded as `like` is, over the memory of `rows`."""
    layout = {"shape": like.shape, "stride": like.stride()}
    return guarded(DTensor.from_local(rows.detach(), like.device_mesh, like.placements, **layout))


def _rows_of_a_rank(shape: torch.Size) -> int:
    with world.pretending_to_be_alone(False):
        return -(-shape[0] // world.size())


def _own_rows(tensor: Tensor, shape: torch.Size) -> Tensor:
    if is_sharded(tensor) and tensor.shape == shape:
        return local(tensor)
    if not tensor.ndim:
        return tensor
    count = _rows_of_a_rank(shape)
    return tensor.expand(shape)[now.rank * count : (now.rank + 1) * count]


def _in_graph(tensor: Tensor) -> Tensor:
    block = blocks_by_storage.get(storage_number(tensor))
    return block.gathered[tensor] if block and tensor in block.gathered else _gathered(tensor)


def _gathered(tensor: Tensor) -> Tensor:
    if block := blocks_by_storage.get(storage_number(tensor)):
        return block.read(tensor)
    if world.is_pretending():
        raise SafedistError("it reads a sharded tensor that is no weight, which one rank cannot do alone")
    barrier(f"reading a sharded tensor of shape {list(tensor.shape)}, which every rank must do alike")
    rows = local(tensor).detach()
    padded = rows.new_zeros(_rows_of_a_rank(tensor.shape), *tensor.shape[1:])
    padded[: len(rows)] = rows
    return gather_stacked(padded, "gradients").flatten(0, 1)[: len(tensor)].clone()


def _on_the_whole(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    sharded = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Rows)}
    has_gradients = torch.is_grad_enabled()
    # In inference mode, a tensor would not count the writes to it.
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        wholes = {key: _gathered(tensor) for key, tensor in sharded.items()}
    args, kwargs = tree_map_only(Rows, lambda tensor: wholes[id(tensor)], (args, kwargs))
    result = func(*args, **kwargs)
    for key, whole in wholes.items():
        if version_of(whole):
            sharded[key].copy_(whole)
            result = sharded[key] if result is whole else result
    return _with_views_marked(result, [(sharded[key], whole) for key, whole in wholes.items()])


def _with_views_marked(result: Any, sources: list[tuple[Tensor, Tensor]]) -> Any:
    by_storage = {storage_number(whole): (tensor, whole) for tensor, whole in sources}

    def marked(tensor: Tensor) -> Tensor:
        if source := by_storage.get(storage_number(tensor)):
            tensor = tensor.as_subclass(_View)
            tensor.source = source
        return tensor

    is_view = any(isinstance(leaf, Tensor) and storage_number(leaf) in by_storage for leaf in tree_leaves(result))
    return tree_map_only(Tensor, marked, result) if is_view else result


class _View(Tensor):
    """Of a gathered copy. What is written to it goes on to the sharded tensor."""

    source: tuple[Tensor, Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind in (Rows, _Replaced) for kind in types):
            return NotImplemented
        views = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        with without_subclasses():
            versions = list(map(version_of, views))
            result = func(*args, **(kwargs or {}))
            written = [view for view, before in zip(views, versions, strict=True) if version_of(view) != before]
            places = [(view.shape, view.stride(), view.storage_offset()) for view in written]
        for view, place in zip(written, places, strict=True):
            tensor, whole = view.source
            is_inside = torch.zeros_like(whole, dtype=torch.bool)
            is_inside.as_strided(*place).fill_(True)
            tensor.masked_fill_(is_inside, 0).add_(whole.detach().masked_fill(~is_inside, 0))
        return _with_views_marked(result, [view.source for view in views])


class _Replaced(nn.Parameter):
    """A parameter from before the sharding, which the program may have kept. It stands for its successor."""

    successor: Tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__hash__":
            return id(args[0])
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.successor, (args, kwargs or {}))
        return func(*args, **kwargs)


def retire(original: nn.Parameter, successor: Tensor) -> None:
    """It gives up its memory for the successor's rows. As a plain parameter again, it is what an optimizer updates."""
    original.grad, original.data = None, local(successor).detach()
    pose_as_sharded(original, local(successor))
    original.successor = successor  # type: ignore[attr-defined]
    original.__class__ = _Replaced
