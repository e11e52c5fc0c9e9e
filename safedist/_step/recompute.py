"""Recomputing the activations of some modules in backward, with no change to their code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from safedist._compat import buffer_table, forwards_replaced, is_sharded, local, parameter_table, version_of
from safedist._data.walking import map_tensors, tensors_in
from safedist._parallel.forward_pass import current_pass
from safedist._runtime.fingerprints import is_near
from safedist._runtime.randomness import capture_streams, restore_streams
from safedist._runtime.reach import holds_state, reachable
from safedist._runtime.saved_state import SavedState, TensorCopies, is_writable
from safedist.errors import SafedistError

_VALUES_COMPARED = 4096
_steps_taken: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def recomputing(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Returns the context of one step. Without modules it costs next to nothing."""
    return _recomputing(modules) if modules else nullcontext()


@contextmanager
def _recomputing(modules: Sequence[nn.Module]) -> Iterator[None]:
    with (
        recomputer(modules) as recomputed,
        forwards_replaced({module: partial(recomputed, module, module.forward) for module in modules}),
    ):
        yield


@contextmanager
def recomputer(modules: Sequence[nn.Module]) -> Iterator[Callable[..., Any]]:
    """Yields `recomputed(module, forward, *args, **kwargs)` for these modules. Backward belongs inside."""
    calls: WeakSet[_RecomputedCall] = WeakSet()
    for module in modules:
        _steps_taken[module] = _steps_taken.get(module, 0) + 1
    try:
        yield partial(_checkpointed, calls)
    finally:
        # A module may keep a result of each step, whose graph would then keep the state of the step before, for ever.
        for call in calls:
            call.forget_state()


@torch.compiler.disable
def _checkpointed(
    calls: WeakSet["_RecomputedCall"], module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The comparison waits for the device, so it is made in steps 1, 2, 4, 8 and so on.
    compares = current_pass().mode == "real" and _steps_taken[module].bit_count() == 1
    calls.add(call := _RecomputedCall(module, forward, (args, kwargs), compares))
    with set_checkpoint_early_stop(not compares):
        # The tensor tells torch whose autocast to restore.
        return checkpoint(call, torch.empty(0, device=call.device), use_reentrant=False, preserve_rng_state=False)


class _RecomputedCall:
    """One call of a module. A replay finds the state that the first pass found, and its changes are dropped."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], arguments: Any, compares: bool) -> None:
        self._name, self._forward, self._compares = type(module).__name__, forward, compares
        self._arguments, self._is_first, self._writes_to_inputs = arguments, True, False
        self._outputs: list[Tensor] = []
        inputs = tensors_in(arguments)
        self._versions = [(tensor, version_of(tensor)) for tensor in inputs if not tensor.is_inference()]
        devices = [tensor.device for tensor in (*inputs, *module.parameters())]
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self._objects = _state_of(module, arguments)
        self._state, self._streams = SavedState(self._objects), capture_streams(self.device)
        tables = [table for own in module.modules() for table in (buffer_table(own), vars(own))]
        self._slots = [(table, name, own) for table in tables for name, own in table.items() if _is_statistic(own)]
        self._copies = TensorCopies(own for _, _, own in self._slots)

    def forget_state(self) -> None:
        self._objects, self._state, self._slots = [], SavedState([]), []
        self._copies = TensorCopies([])

    def __call__(self, _: Tensor) -> Any:
        if self._is_first:
            self._is_first = False
            return self._first_pass()
        if self._has_input_changed():
            raise SafedistError(
                f"recompute needs the input of a {self._name} again in backward, but the model has since changed it "
                "in place.\nWrite x = x + y for x += y, or name a module around both in recompute."
            )
        with self._as_at_first():
            args, kwargs = map_tensors(_copy_of, self._arguments) if self._writes_to_inputs else self._arguments
            output = self._forward(*args, **kwargs)
            outputs = _samples_of(output) if self._compares else []
        if not all(map(_is_repeat, outputs, self._outputs)):
            raise SafedistError(
                f"recompute ran a {self._name} again in backward, and got another result. Its forward depends on state "
                "that has changed since and cannot be restored, such as a global variable or a weight that it writes "
                "to.\nPass that state as an argument or keep it in the module, or leave the module out of recompute."
            )
        return output

    def _first_pass(self) -> Any:
        # Only the call shows whether it writes to its input, as an in-place activation does. If not, these are freed.
        (args, kwargs), copies = self._arguments, map_tensors(_copy_of, self._arguments)
        output = self._forward(*args, **kwargs)
        if self._has_input_changed():
            self._arguments, self._writes_to_inputs, self._versions = copies, True, []
        self._outputs = _samples_of(output) if self._compares else []
        return output

    def _has_input_changed(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self._versions)

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        present, streams = SavedState(self._objects), capture_streams(self.device)
        self._state.restore()
        restore_streams(self._streams, self.device)
        # The replay writes to copies, so statistics move once, and the graph's saved tensors stay as they are.
        earlier = dict(self._copies.pairs)
        copies = dict(TensorCopies(earlier.values()).pairs)
        for table, name, tensor in self._slots:
            table[name] = copies[earlier[tensor]]
        try:
            yield
        finally:
            present.restore()
            restore_streams(streams, self.device)


def _state_of(module: nn.Module, arguments: Any) -> list[Any]:
    """Returns the containers and generators of the module and its arguments, such as a cache of keys and values."""
    found = [*reachable([module], holds_state), *reachable(arguments, lambda own: not isinstance(own, nn.Module))]
    # FSDP2 puts gathered weights in these tables as it needs them, and must find them as it left them.
    tables = [parameter_table(own) for own in found if isinstance(own, nn.Module)]
    sharded = {id(table) for table in tables if table and any(map(is_sharded, table.values()))}
    return [value for value in found if not isinstance(value, Tensor) and id(value) not in sharded]


def _is_statistic(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad and is_writable(value)


def _copy_of(tensor: Tensor) -> Tensor:
    # The clone of a leaf that needs a gradient needs one too, and can be written to.
    return tensor.detach().requires_grad_(tensor.requires_grad).clone() if is_writable(tensor) else tensor


def _samples_of(output: Any) -> list[Tensor]:
    tensors = [local(own.detach()) for own in tensors_in(output) if own.requires_grad]
    flat = [own.flatten() for own in tensors if own.layout == torch.strided and not own.is_nested and own.numel()]
    # An odd stride does not keep to a few channels.
    return [own[:: len(own) // _VALUES_COMPARED | 1].clone() for own in flat]


def _is_repeat(output: Tensor, first: Tensor) -> bool:
    # Some kernels add in another order each time, and a model may round to float32 inside.
    return is_near(output, first, max(torch.finfo(output.dtype).eps, 1e-9) ** 0.5)
