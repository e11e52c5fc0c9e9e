"""One block that FSDP2 shards, and how ranks that do not need it take part in its collectives.

FSDP2 expects every rank to call the same blocks, and mixes up their weights or hangs if one does not. But ranks
evaluate different numbers of batches, have different numbers of pieces, and route samples to different experts. So each
of its collectives is a request, which the other ranks serve.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from safedist._compat import (
    base_of,
    fsdp_parameters,
    gather_for_backward,
    local,
    next_creation_number,
    share_gradient_hooks,
    storage_number,
    tree_leaves,
    tree_map_only,
)
from safedist._parallel.rows import guarded, retire, with_rows
from safedist._parallel.tape import current_tape, is_replaying
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import on_request, taking_requests
from safedist._runtime.notices import warn
from safedist._wording import name_ranks
from safedist.errors import SafedistError

# A request is a block's number and what is wanted of it. The ranks serve the one that comes earliest in a step.
_FORWARD, _BACKWARD, _SUM = 1, 2, 3
_blocks: WeakValueDictionary[int, "Block"] = WeakValueDictionary()


class Block:
    def __init__(self, name: str, module: Any, sharded: dict[str, nn.Parameter], mesh: DeviceMesh) -> None:
        """`sharded` has the parameters to shard, by their names in the module. They go to the device only now."""
        self.name, self.module, self._number = name, module, next(world.once("blocks", itertools.count))
        self.used: set[Tensor] = set()
        """The parameters to which this rank has given a gradient."""
        self.watcher: Callable[[Tensor, Tensor], None] | None = None
        """It gets this rank's gradients, in place of their sum."""
        self.has_gradients = self.is_named = False
        _blocks[self._number] = self
        for original in sharded.values():
            original.data = original.data.to(mesh.device_type).contiguous()
        whole = set(module.parameters()) - set(sharded.values())
        self._first_nodes: list[int] = []
        module.register_forward_hook(self._after_forward)
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        module.register_forward_pre_hook(self._before_forward)
        # Our terms are weighted for a sum.
        module.set_gradient_divide_factor(1)
        module.set_force_sum_reduction_for_comms(True)
        module.set_custom_all_gather(_Collective(self._gather))
        module.set_custom_reduce_scatter(_Collective(self._sum))
        self.parameters = {path: guarded(module.get_parameter(path)) for path in sharded}
        self.originals = {self.parameters[path]: original for path, original in sharded.items()}
        for path, parameter in self.parameters.items():
            vars(parameter).update(vars(sharded[path]), safedist_name=f"{name}.{path}".lstrip("."))
            share_gradient_hooks(sharded[path], parameter)
            retire(sharded[path], parameter)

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

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if any(map(self._must_be_copied, tensors)):
            output = tree_map_only(Tensor, lambda own: own.clone() if self._must_be_copied(own) else own, output)
        first = self._first_nodes.pop()
        if not is_replaying():
            current_tape().spans.append((first, next_creation_number(), partial(gather_for_backward, self.module)))
            for tensor in (tensor for tensor in tensors if tensor.grad_fn):
                tensor.register_hook(self._stay_if_differentiated_again)
        # Else autocast would keep a copy of every block's weights.
        torch.clear_autocast_cache()
        return output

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
        if now.phase == "in train_step" and now.mode == "real":
            raise SafedistError(
                f"train_step called backward by itself, so the gradients of {self.name} would get no weight.\n"
                "Give the loss to self.optimize(loss_fn, batches)."
            )
        if not now.is_placeholder:
            self.used.add(parameter)
        if not self.has_gradients:
            self._expect_gradients(True)

    def _expect_gradients(self, has_gradients: bool) -> None:
        """A message has all of the block's gradients, whichever this rank has. A block that has none sends nothing."""
        self.has_gradients = has_gradients
        self.module.set_reduce_scatter_unused_params(has_gradients, recurse=False)

    # Collectives.

    def _gather(self, result: Tensor, own: Tensor) -> None:
        self._ask(_BACKWARD if is_replaying() else _FORWARD, result, own)

    def _sum(self, result: Tensor, own: Tensor) -> None:
        self._expect_gradients(False)
        # Zero times NaN is NaN, so a weight of zero is not enough.
        self._ask(_SUM, result, own.zero_() if now.is_placeholder else own)

    def _ask(self, kind: int, result: Tensor, own: Tensor) -> None:
        operation = dist.reduce_scatter_single if kind == _SUM else dist.all_gather_single
        with world.pretending_to_be_alone(False), taking_requests(serve):
            on_request(4 * self._number + kind, operation, result, own)

    @torch.no_grad()
    def serve(self, kind: int) -> None:
        layout = fsdp_parameters(self.module)
        if kind != _SUM:
            own = torch.cat([rows for _, rows in layout])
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
    number, kind = divmod(request, 4)
    # Backward gathers a block before it sums the gradients of the one after it.
    return (0, number) if kind == _FORWARD else (1, -2 * number - 3 * (kind == _BACKWARD))


def serve(requests: Sequence[int]) -> None:
    first = min(filter(None, requests), key=_place_in_a_step)
    number, kind = divmod(first, 4)
    block = _blocks[number]
    ahead = [rank for rank, request in enumerate(requests) if request not in (0, first)]
    if ahead and kind == _FORWARD and now.mode == "real" and now.relay is None and not block.is_named:
        block.is_named = True
        warn(
            f"{name_ranks(ahead)} skipped the sharded block {block.name} at step {now.step}, and others called it. "
            "The result is right, but the ranks then wait for each other.\nFor speed, give shard_blocks the blocks "
            "that every rank calls."
        )
    if requests[world.rank()] != first:
        block.serve(kind)


class _Collective:
    """As FSDP2 wants one."""

    def __init__(self, run: Callable[[Tensor, Tensor], None]) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)
