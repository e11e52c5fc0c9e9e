"""One block that FSDP2 shards, and how ranks that do not need it take part in its collectives.

FSDP2 expects every rank to call the same blocks, and mixes up their weights or hangs if one does not. But ranks
evaluate different numbers of batches, have different numbers of pieces, and route samples to different experts. So each
of its collectives is a request, which the other ranks serve.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from safedist._compat import (
    base_of,
    fsdp_parameters,
    gather_for_backward,
    is_sharded,
    local,
    next_creation_number,
    parameter_table,
    replace_conversion,
    share_gradient_hooks,
    shield_fsdp_hooks,
    storage_number,
    tree_leaves,
    tree_map_only,
    version_of,
    without_function_modes,
)
from safedist._parallel.forward_pass import current_pass, is_replaying
from safedist._parallel.rows import blocks_by_storage, guarded, retire, with_rows
from safedist._parallel.transport import Transport
from safedist._runtime import world
from safedist._runtime.activity import now, users_frames
from safedist._runtime.communication import requested, tag_of, taking_requests
from safedist._runtime.failures import PeerLostError
from safedist._runtime.fingerprints import quick_checksum
from safedist.errors import SafedistError

# A request is a block's number and what is wanted of it. From _READ on, that is one of its parameters.
_FORWARD, _BACKWARD, _SUM, _READ = 1, 2, 3, 4
_KINDS = 2**24
_blocks: WeakValueDictionary[int, "Block"] = WeakValueDictionary()


class Block:
    def __init__(
        self, name: str, module: Any, sharded: dict[str, nn.Parameter], mesh: DeviceMesh, transport: Transport
    ) -> None:
        """`sharded` has the parameters to shard, by their names in the module. They go to the device only now."""
        self.name, self.module, self._number = name, module, next(world.once("blocks", itertools.count))
        self.used: set[Tensor] = set()
        """The parameters to which this rank has given a gradient."""
        self.watcher: Callable[[Tensor, Tensor], None] | None = None
        """It gets this rank's gradients, in place of their sum."""
        self.widens = self.has_gradients = self.was_called = self.was_called_elsewhere = False
        self.writes: dict[int | None, Any] = defaultdict(int)
        """By storage, a checksum of what the program has written to each parameter."""
        _blocks[self._number], self._transport = self, transport
        for original in sharded.values():
            original.data = original.data.to(mesh.device_type).contiguous()
        whole = set(module.parameters()) - set(sharded.values())
        self._first_nodes: list[int] = []
        module.register_forward_hook(self._after_forward)
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        shield_fsdp_hooks(module)
        module.register_forward_pre_hook(self._before_forward)
        _WritableInputs(module)
        # Our terms are weighted for a sum.
        module.set_gradient_divide_factor(1)
        module.set_force_sum_reduction_for_comms(True)
        module.set_modules_to_backward_prefetch([module])
        module.set_custom_all_gather(_Collective(self._gather, transport))
        module.set_custom_reduce_scatter(_Collective(self._sum, transport))
        self.parameters = {path: guarded(module.get_parameter(path)) for path in sharded}
        self.originals = {self.parameters[path]: original for path, original in sharded.items()}
        for path, parameter in self.parameters.items():
            vars(parameter).update(vars(sharded[path]))
            blocks_by_storage[storage_number(parameter)] = self
            share_gradient_hooks(sharded[path], parameter)
            retire(sharded[path], parameter)
        replace_conversion(module, self._refuse_conversion)

    def _refuse_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        before = local(next(iter(self.parameters.values()))).new_empty(0)
        if ((after := convert(before)).dtype, after.device) != (before.dtype, before.device):
            raise SafedistError(
                f"{self.name} is sharded, so it cannot be cast or moved.\nDo that before the first fit, evaluate or "
                "check. Afterwards, load the run's model.safetensors into a new model."
            )

    def find_gathered(self) -> None:
        """FSDP2 puts another object in each parameter's place during forward, and that one gets the gradient."""
        self.module.unshard()
        self.gathered = {parameter: self.module.get_parameter(path) for path, parameter in self.parameters.items()}
        self.module.reshard()
        self._storages = set(map(storage_number, self.gathered.values()))
        for parameter, gathered in self.gathered.items():
            gathered.requires_grad_().register_post_accumulate_grad_hook(partial(self._see_gradient, parameter))
            gathered.requires_grad_(parameter.requires_grad)

    def reset(self) -> None:
        """After a pass that may have failed halfway."""
        self._first_nodes.clear()
        self.module.set_reshard_after_backward(True, recurse=False)
        if self.has_gradients:
            self._expect_gradients(False)
            for gathered in self.gathered.values():
                gathered.grad = None

    # Forward and backward.

    @torch.compiler.disable
    def _before_forward(self, *_: Any) -> None:
        self._first_nodes.append(next_creation_number())
        self.was_called = True
        if self.widens:
            # FSDP2 puts its own back when it frees them.
            gathered = set(self.gathered.values())
            for table in map(parameter_table, self.module.modules()):
                table.update({name: own.double() for name, own in table.items() if own in gathered})

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if any(map(self._must_be_copied, tensors)):
            output = tree_map_only(Tensor, lambda own: own.clone() if self._must_be_copied(own) else own, output)
        self._first_nodes.pop()
        if not is_replaying():
            for tensor in (tensor for tensor in tensors if tensor.grad_fn):
                tensor.register_hook(self._stay_if_differentiated_again)
        # Else autocast would keep a copy of every block's weights.
        torch.clear_autocast_cache()
        return output

    def gather_before(self, node: Any, and_then: "Block | None") -> None:
        """`and_then` is the block that backward will need next. FSDP2 would guess, and also gather frozen ones."""

        def gather(_: Any) -> None:
            hook.remove()
            self.module.set_modules_to_backward_prefetch([(and_then or self).module])
            gather_for_backward(self.module)
            self.module.set_modules_to_backward_prefetch([self.module])

        hook = node.register_prehook(gather)

    def _must_be_copied(self, output: Tensor) -> bool:
        """The gathered weights are about to be freed, and a write to a view would drop FSDP2's hook on it."""
        return storage_number(output) in self._storages or (output.requires_grad and base_of(output) is not None)

    def _stay_if_differentiated_again(self, gradient: Tensor) -> None:
        # The graph of a gradient penalty holds the weights, and has no hook that would gather them.
        if torch.is_grad_enabled():
            self.module.set_reshard_after_backward(False, recurse=False)

    def _see_gradient(self, parameter: Tensor, gathered: Tensor) -> None:
        if gathered.grad is None:
            return
        if self.watcher:
            self.watcher(parameter, gathered.grad)
            gathered.grad = None
            return
        if now.phase == "in train_step" and current_pass().mode == "real":
            raise SafedistError(
                f"train_step called backward by itself at step {now.step}, so the gradients of {self.name} would get "
                "no weight.\nGive the loss to self.optimize(loss_fn, batches)."
            )
        if not current_pass().is_placeholder:
            self.used.add(parameter)
        if not self.has_gradients:
            self._expect_gradients(True)

    def _expect_gradients(self, has_gradients: bool) -> None:
        """A message has all of the block's gradients, whichever this rank has. A block that has none sends nothing."""
        self.has_gradients = has_gradients
        self.module.set_reduce_scatter_unused_params(has_gradients, recurse=False)

    def read(self, rows: Tensor) -> Tensor:
        """A whole parameter, for code outside the block's forward. Its gradient joins those of the block."""
        layout = fsdp_parameters(self.module)
        index = [storage_number(parameter) for parameter, _ in layout].index(storage_number(rows))
        parameter, padded = layout[index]
        with world.pretending_to_be_alone(False):
            self._ask(_READ + index, flat := padded.new_empty(len(padded) * world.size()), padded)
        whole = flat[: parameter.numel()].view(parameter.shape).clone()
        if not (rows.requires_grad and torch.is_grad_enabled()):
            return whole
        for own, gathered in self.gathered.items():
            gathered.requires_grad_(own.requires_grad)
        return _Read.apply(self.gathered[parameter], [whole])

    def note_write(self, rows: Tensor, operands: list[Any]) -> None:
        """No other rank has these rows to compare, so the ranks compare what they have done to them."""
        if current_pass().mode == "real" and current_pass().relay is None:
            tensors = [own for own in operands if isinstance(own, Tensor) and not is_sharded(own)]
            numbers = tag_of(repr([own for own in operands if isinstance(own, int | float)]))
            sums = (quick_checksum(own).to(rows.device) for own in tensors)
            self.writes[storage_number(rows)] += sum(sums, numbers)

    # Collectives.

    def _gather(self, result: Tensor, own: Tensor) -> None:
        self._ask(_BACKWARD if is_replaying() else _FORWARD, result, own)

    def _sum(self, result: Tensor, own: Tensor) -> None:
        self._expect_gradients(False)
        # Zero times NaN is NaN, so a weight of zero is not enough.
        self._ask(_SUM, result, own.zero_() if current_pass().is_placeholder else own)

    def _ask(self, kind: int, result: Tensor, own: Tensor) -> None:
        with world.pretending_to_be_alone(False), taking_requests(serve):
            try:
                with requested(_KINDS * self._number + kind):
                    self._transport.exchange(result, own, is_sum=kind == _SUM)
            except PeerLostError:
                if now.phase:
                    raise
                raise SafedistError(
                    f"rank {now.rank} uses {self.name} by itself, but it is sharded, and another rank has ended.\n"
                    f"{users_frames()}\nAfter fit, use the model on every rank alike, or load the run's "
                    "model.safetensors into a new one."
                ) from None

    @torch.no_grad()
    def serve(self, kind: int) -> None:
        layout = fsdp_parameters(self.module)
        if kind != _SUM:
            self.was_called_elsewhere |= kind == _FORWARD and current_pass().mode == "real"
            own = torch.cat([rows for _, rows in layout]) if kind < _READ else layout[kind - _READ][1]
            self._ask(kind, own.new_empty(len(own) * world.size()), own)
            return
        trained = [(parameter, len(rows)) for parameter, rows in layout if parameter.requires_grad]
        result = layout[0][1].new_empty(sum(size for _, size in trained))
        self._ask(kind, result, result.new_zeros(len(result) * world.size()))
        # FSDP2 adds to the same gradients on a stream of its own.
        synchronise = torch.get_device_module(result.device).synchronize
        synchronise()
        for (parameter, _), padded in zip(trained, result.split([size for _, size in trained]), strict=True):
            rows = padded[: local(parameter).numel()].view_as(local(parameter))
            if parameter.grad is None:
                parameter.grad = with_rows(parameter, rows)
            else:
                local(parameter.grad).add_(rows)
        synchronise()


def _place_in_a_step(request: int) -> tuple[int, int]:
    number, kind = divmod(request, _KINDS)
    # Backward gathers a block before it sums the gradients of the one after it.
    return (1, -2 * number - 3 * (kind == _BACKWARD)) if kind in (_BACKWARD, _SUM) else (0, number)


def serve(requests: Sequence[int]) -> None:
    """The rank that is furthest behind comes first, so that the ranks fall into step again."""
    first = min(filter(None, requests), key=_place_in_a_step)
    if requests[world.rank()] != first:
        number, kind = divmod(first, _KINDS)
        with without_function_modes():
            _blocks[number].serve(kind)


class _WritableInputs:
    """FSDP2 hands a block views that it may not write to, as `ReLU(inplace=True)` does. So it gets copies."""

    def __init__(self, module: nn.Module) -> None:
        self._given: tuple[Any, ...] = ()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._writes: bool | None = None
        """Copies are made until a call has shown that it does not."""
        module.register_forward_pre_hook(self._note, prepend=True)
        module.register_forward_pre_hook(self._copy)
        module.register_forward_hook(self._write_back)

    @torch.compiler.disable
    def _note(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._given, self._copies = inputs, {}

    @torch.compiler.disable
    def _copy(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        for index, (given, view) in enumerate(zip(self._given, inputs, strict=True)):
            if self._writes is not False and isinstance(view, Tensor) and view is not given:
                self._copies[index] = given, view.clone()
        self._given = ()
        return tuple(self._copies[index][1] if index in self._copies else own for index, own in enumerate(inputs))

    @torch.compiler.disable
    def _write_back(self, *_: Any) -> None:
        while self._copies:
            given, copy = self._copies.popitem()[1]
            self._writes = self._writes or version_of(copy) > 0
            if version_of(copy):
                given.copy_(copy)


class _Read(torch.autograd.Function):
    """Joins values to the graph of a gathered parameter whose own memory is free."""

    @staticmethod
    def forward(ctx: Any, gathered: Tensor, values: list[Tensor]) -> Tensor:
        return values.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Collective:
    """As FSDP2 wants one."""

    def __init__(self, run: Callable[[Tensor, Tensor], None], transport: Transport) -> None:
        self._run, self.allocate = run, transport.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)
