"""The one way to save the state of a program's objects, and to put it back."""

import copy
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from safedist._compat import copy_all, local, storage_number, tree_map_only
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import set_state, state_of
from safedist._runtime.reach import CONTAINERS, PLAIN, Variable, generators_among, reachable

_LARGEST_ARRAY = 2**26


class SavedState:
    """What some objects hold at one moment. It looks no deeper than `values`, which `reachable` can list.

    It saves the items of a container or an array, the state of a generator, the value of a variable, and the memory
    to which a tensor points. The `stateful` objects are saved by their `state_dict`. No tensor's values are copied.
    """

    def __init__(self, values: Iterable[Any], longest: float = float("inf"), stateful: Iterable[Any] = ()) -> None:
        values = list(values)
        containers = [value for value in values if isinstance(value, CONTAINERS)]
        # Most are a module's tables of hooks, and these are checked in bulk.
        self._empty = [own for own in containers if not own]
        self._containers = [(own, _items(own)) for own in containers if own and len(own) <= longest]
        arrays = [own for own in values if type(own) is np.ndarray and own.flags.writeable and own.dtype != object]
        self._arrays = [(array, array.copy()) for array in arrays if array.nbytes <= _LARGEST_ARRAY]
        self._generators = [(generator, state_of(generator)) for generator in generators_among(values)]
        self._variables = [(own, own.get()) for own in values if type(own) is Variable]
        self.tensors = list(dict.fromkeys(own for own in values if isinstance(own, Tensor) and not is_lazy(own)))
        self.views = [(local(tensor).data, tensor.requires_grad) for tensor in self.tensors]
        self._states = [(own, _copy_but_tensors(own.state_dict())) for own in stateful]

    def has_drawn(self, but: Any = ()) -> bool:
        """Says whether any generator has moved, except those of the classes in `but`."""
        return any(not isinstance(generator, but) for generator, _ in self._moved_generators())

    def has_changed(self) -> bool:
        return self.has_drawn() or any(self._changed_containers()) or any(self._changed_arrays())

    def restore(self) -> list[Any]:
        """Returns the values that had changed."""
        changed = []
        for generator, state in self._moved_generators():
            set_state(generator, state)
            changed.append(generator)
        for array, values in self._changed_arrays():
            array[...] = values
            changed.append(array)
        for container, items in self._changed_containers():
            _refill(container, items)
            changed.append(container)
        for variable, value in self._variables:
            if variable.get() is not value:
                variable.set(value)
                changed.append(variable)
        return changed + self.restore_views()

    def restore_views(self) -> list[Tensor]:
        changed = []
        for tensor, (view, requires_grad) in zip(self.tensors, self.views, strict=True):
            if memory_of(tensor) != memory_of(view):
                local(tensor).data = view
                changed.append(tensor)
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        return changed

    def restore_stateful(self) -> list[Any]:
        """Returns those that had changed. After `restore`, these keep their state where no attribute leads."""
        changed = [(own, saved) for own, saved in self._states if _outline(own.state_dict()) != _outline(saved)]
        for own, saved in changed:
            own.load_state_dict(_copy_but_tensors(saved))
        return [own for own, _ in changed]

    def _moved_generators(self) -> Iterator[tuple[Any, Any]]:
        return ((own, state) for own, state in self._generators if fingerprint(state_of(own)) != fingerprint(state))

    def _changed_containers(self) -> Iterator[tuple[Any, list[Any]]]:
        yield from ((container, []) for container in self._empty if container)
        for container, items in self._containers:
            current = _items(container)
            if len(current) != len(items) or (
                any(map(operator.is_not, current, items)) and not all(map(_same, current, items))
            ):
                yield container, items

    def _changed_arrays(self) -> Iterator[tuple[Any, Any]]:
        return ((array, values) for array, values in self._arrays if array.tobytes() != values.tobytes())


class TensorCopies:
    """The values of some tensors, copied with one launch for each dtype."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []
        """Each tensor that can be written to, with its copy."""
        self._by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        with torch.no_grad():
            for tensor in filter(is_writable, tensors):
                if _is_dense(tensor):
                    copies, originals = self._by_dtype.setdefault(tensor.dtype, ([], []))
                    copies.append(torch.empty_like(tensor))
                    originals.append(tensor)
                else:
                    self.pairs.append((tensor, tensor.clone()))
            for copies, originals in self._by_dtype.values():
                copy_all(copies, originals)
                self.pairs += zip(originals, copies, strict=True)

    def restore(self) -> None:
        for tensor, value in self.pairs:
            if not _is_dense(tensor) or tensor.shape != value.shape:
                tensor.data = value.clone()
        for copies, originals in self._by_dtype.values():
            # Through .data, because a graph that was built before `optimize` may have saved the tensor.
            copy_all([tensor.data for tensor in originals], copies)


@contextmanager
def attributes_set(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def is_writable(tensor: Tensor) -> bool:
    """Nothing can write to a lazy tensor, an expanded one, or one that was made in inference mode."""
    if is_lazy(tensor) or tensor.is_inference():
        return False
    return not _is_dense(tensor) or tensor.is_contiguous() or 0 not in tensor.stride()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Says where a tensor's values lie. It is empty for a sparse or nested tensor."""
    tensor = local(tensor)
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return (storage_number(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()) if is_strided else ()


def _items(container: Any) -> list[Any]:
    if not isinstance(container, dict):
        return list(container)
    # A hook that was prepended has another place in its OrderedDict than in the dict below that.
    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return [*base.keys(container), *base.values(container)]


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        kept = dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        if list(kept) != list(container):
            container.clear()
        for key, item in kept.items():
            container[key] = item
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in PLAIN and one == other)


def _copy_but_tensors(state: Any) -> Any:
    return copy.deepcopy(state, {id(value): value for value in reachable([state]) if isinstance(value, Tensor)})


def _outline(state: Any) -> int:
    return fingerprint(tree_map_only(Tensor, lambda tensor: repr(memory_of(tensor)), state))
