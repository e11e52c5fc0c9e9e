"""One block under `fully_shard`.

FSDP2 gathers a block for backward when the gradient reaches its outputs, and sums the gradients that exist once it has
reached its inputs. Both would depend on a rank's samples. So FSDP2 gets an empty tensor as the input, and a copy of it
as an output, from which backward also starts. Autograd runs later nodes first, so these two enclose the block's own.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from safedist._compat import (
    base_of,
    creation_number,
    local,
    next_creation_number,
    padded_shards,
    parameter_table,
    replace_conversion,
    set_gathered_dtype,
    shield_fsdp_hooks,
    storage_number,
    tree_leaves,
    tree_map_only,
    without_function_modes,
)
from safedist._parallel.forward_pass import ForwardPass, current_pass, is_replaying
from safedist._parallel.fsdp_messages import Messages
from safedist._parallel.fsdp_order import CollectiveOrder, require_everywhere
from safedist._parallel.fsdp_plan import BlockPlan
from safedist._parallel.fsdp_tensor import ON_EVERY_RANK, succeed
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_shards, proceed_together, request, sum_shards
from safedist.errors import SafedistError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_blocks: weakref.WeakValueDictionary[int, "Block"] = weakref.WeakValueDictionary()


@dataclass
class StepState:
    """What the blocks of one trainer know of the step."""

    order: CollectiveOrder = field(default_factory=CollectiveOrder)
    messages: Messages = field(default_factory=Messages)
    update: str = ""
    """It tells the update at hand from those that train other parameters."""
    is_stepping: bool = False
    is_in_loss: bool = False
    is_in_float64: bool = False
    has_replays: bool = False
    """Whether backward calls blocks again, as it does for a checkpoint around them."""
    needs_reset: bool = False
    latest: "Block | None" = None
    """The last that backward will need, of those called so far."""
    watcher: Callable[[Tensor, Tensor], None] | None = None
    """In a rehearsal, it gets each parameter with this rank's gradient."""

    @property
    def is_training(self) -> bool:
        return self.is_stepping and current_pass().mode == "real"


@dataclass
class _BlockCall:
    arguments: Any
    """The block's own, unless FSDP2 has been given them."""
    first_node: int
    anchor: Tensor | None = None
    output: Any = None


class Block:
    def __init__(self, name: str, plan: BlockPlan, mesh: DeviceMesh, state: StepState) -> None:
        self.name, self.module, self._half, self._state = name, plan.module, plan.half, state
        self._number = next(world.once("blocks", itertools.count))
        _blocks[self._number] = self
        self.trained: Sequence[int] | None = None
        """During an update's backward, the numbers of the parameters that it trains."""
        self.used: set[int] = set()
        """Those to which this rank has given a gradient."""
        self.unsummed: set[int] = set()
        self._calls: list[_BlockCall] = []
        self._anchored_in: Callable[[], ForwardPass | None] = lambda: None
        self._shard(plan, mesh)
        self.originals = list(plan.parameters.values())
        self.parameters = [self.module.get_parameter(path) for path in plan.parameters]
        self.paths = list(plan.parameters)
        for path, original, parameter in zip(self.paths, self.originals, self.parameters, strict=True):
            succeed(original, parameter, f"{name}.{path}".lstrip("."))
        self._like = local(self.parameters[0]).new_empty(0)
        self._dtype = self._half or self._like.dtype
        replace_conversion(self.module, self._refuse_conversion)

    def _shard(self, plan: BlockPlan, mesh: DeviceMesh) -> None:
        module, first = self.module, {"prepend": True, "with_kwargs": True}
        for original in plan.parameters.values():
            original.data = original.data.to(mesh.device_type).contiguous()
        module.register_forward_pre_hook(self._restore_inputs, **first)
        module.register_forward_hook(self._hide_output)
        policy = MixedPrecisionPolicy(plan.half, plan.half and torch.float32, cast_forward_inputs=False)
        whole = set(module.parameters()) - set(plan.parameters.values())
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=whole)
        shield_fsdp_hooks(module)
        module.register_forward_pre_hook(self._hide_inputs, **first)
        module.register_forward_hook(self._restore_output)
        # Our terms are weighted for a sum.
        module.set_gradient_divide_factor(1)
        module.set_force_sum_reduction_for_comms(True)
        module.set_custom_all_gather(_Comm(self._gather, self._state.messages))
        module.set_custom_reduce_scatter(_Comm(self._sum, self._state.messages))
        for layer in {path.rpartition(".")[0] for path in plan.parameters} - {""} if plan.half else ():
            module.get_submodule(layer).register_forward_pre_hook(self._widen_without_autocast)

    def _refuse_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        if ((after := convert(self._like)).dtype, after.device) != (self._like.dtype, self._like.device):
            raise SafedistError(
                f"{self.name} is sharded, so it cannot be cast or moved.\nDo that before the first fit, evaluate or "
                "check. Afterwards, load the run's model.safetensors into a new model."
            )

    def find_gathered(self) -> None:
        """FSDP2 puts another object in each parameter's place during forward, and that one gets the gradient."""
        self.module.unshard()
        self.gathered = [self.module.get_parameter(path) for path in self.paths]
        self.module.reshard()
        self._storages = set(map(storage_number, self.gathered))
        for number, gathered in enumerate(self.gathered):
            gathered.register_post_accumulate_grad_hook(partial(self._see_gradient, number))

    def reset(self) -> None:
        """Forgets a pass that may have failed halfway."""
        self._calls.clear()
        self.module.set_reshard_after_backward(True, recurse=False)
        while self.unsummed:
            self.gathered[self.unsummed.pop()].grad = None
        self.module.reshard()

    # Forward. FSDP2's hooks run between those that hide, and those that restore.

    @torch.compiler.disable
    def _hide_inputs(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        # A reentrant checkpoint starts a backward of its own, which would not know our anchors.
        if is_replaying():
            self._state.has_replays = self._state.needs_reset = True
            self._calls.append(_BlockCall(None, next_creation_number()))
            return None
        if not self._has_graph() and (dtype := self._wanted_dtype()) != self._dtype:
            with torch.inference_mode(False), without_function_modes():
                set_gathered_dtype(self.module, dtype)
            self._dtype, self._storages = dtype, set(map(storage_number, self.gathered))
        self._calls.append(_BlockCall((args, kwargs), next_creation_number()))
        return (torch.empty(0, device=self._like.device, requires_grad=True),), {}

    def _wanted_dtype(self) -> torch.dtype:
        if self._state.is_in_float64:
            return torch.float64
        device = self._like.device.type
        is_cast = self._half and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self._half
        return self._half if self._half and is_cast else self._like.dtype

    def _has_graph(self) -> bool:
        own = self._anchored_in()
        return own is not None and bool(own.anchors)

    def _widen_without_autocast(self, layer: nn.Module, _: Any) -> None:
        """A layer that the model runs in float32, such as a router, ends its block's gathering in 16 bits."""
        if self._dtype.itemsize == 2 and not torch.is_autocast_enabled(self._like.device.type):
            # FSDP2 puts its own back when it frees them.
            table, self._half = parameter_table(layer), None
            table.update({name: own.float() for name, own in table.items() if own is not None})

    @torch.compiler.disable
    def _restore_inputs(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        call = self._calls[-1]
        for watched in _made_since(call.first_node, (args, kwargs))[:1]:
            watched.grad_fn.register_prehook(self.fill_gradients)
            call.anchor = watched if call.arguments else None
        return call.arguments

    @torch.compiler.disable
    def _hide_output(self, _: nn.Module, inputs: Any, output: Any) -> Any:
        call, state = self._calls[-1], self._state
        if any(isinstance(leaf, Tensor) and self._is_weight(leaf) for leaf in tree_leaves(output)):
            output = tree_map_only(Tensor, lambda own: own.clone() if self._is_weight(own) else own, output)
        # A backward without the anchors, such as that of a gradient penalty, must still find the weights.
        call.output, watched = output, _made_since(call.first_node, output)
        for tensor in watched:
            tensor.register_hook(self._stay_if_differentiated_again)
        is_in_pass = state.is_stepping or current_pass().mode == "rehearsal"
        has_nodes = next_creation_number() > call.first_node + 1
        if call.anchor is not None and is_in_pass and (has_nodes or any(own.requires_grad for own in self.gathered)):
            earlier = state.latest if state.latest and state.latest._has_graph() else self
            # FSDP2's own guess would also gather frozen blocks.
            self.module.set_modules_to_backward_prefetch([earlier.module])
            watched.append(call.anchor.clone())
            current_pass().anchors.append(watched[-1])
            state.latest, self._anchored_in = self, weakref.ref(current_pass())
        elif not self._has_graph():
            self.module.set_modules_to_backward_prefetch([self.module])
        if self._dtype == torch.float32:
            # Else autocast would keep a copy of every block's weights.
            torch.clear_autocast_cache()
        return watched

    @torch.compiler.disable
    def _restore_output(self, *_: Any) -> Any:
        output = self._calls.pop().output
        # None would leave the hidden result in place.
        return () if output is None else output

    def _is_weight(self, output: Tensor) -> bool:
        """The gathered weights are about to be freed."""
        return storage_number(output) in self._storages

    # Backward.

    def _stay_if_differentiated_again(self, gradient: Tensor) -> None:
        # The graph of a gradient penalty holds the weights, and has no hook that would gather them.
        if torch.is_grad_enabled():
            self.module.set_reshard_after_backward(False, recurse=False)
            self._state.needs_reset = True

    def _see_gradient(self, number: int, gathered: Tensor) -> None:
        state, own = self._state, current_pass()
        if gathered.grad is None:
            return
        if state.watcher:
            state.watcher(self.parameters[number], gathered.grad)
        elif state.is_training and self.trained is None and not state.is_in_loss:
            gathered.grad = None
            raise SafedistError(
                f"train_step called backward by itself, so the gradients of {self.name} would get no weight.\n"
                "Give the loss to self.optimize(loss_fn, batches)."
            )
        elif own.mode == "real" and (self.trained is None or number in self.trained):
            if own.is_placeholder:
                # Zero times NaN is NaN, so a weight of zero is not enough.
                gathered.grad.zero_()
            else:
                self.used.add(number)
            self.unsummed.add(number)
            return
        gathered.grad = None

    def fill_gradients(self, _: Any = None) -> None:
        """A message must hold the same parameters on every rank, whichever this rank has used."""
        for number in self.trained or ():
            if number not in self.unsummed:
                self.gathered[number].grad = torch.zeros_like(self.gathered[number])
        self.unsummed.update(self.trained or ())

    # Collectives.

    def _gather(self, result: Tensor, own: Tensor) -> None:
        if self._state.is_training:
            self._state.order.follow(f"gather {self.name} in {own.dtype}")
            proceed_together()
            gather_shards(result, own, self._state.messages.scratch_for(result))
            return
        # Ranks evaluate different numbers of batches, and one may rehearse alone. The others then serve it.
        with world.pretending_to_be_alone(False), phase(f"gathering {self.name}, which is sharded", ON_EVERY_RANK):
            request(serve, self._number, _DTYPES.index(own.dtype), self._state.has_replays)
            gather_shards(result, own, self._state.messages.scratch_for(result))

    def _sum(self, result: Tensor, own: Tensor) -> None:
        action = f"sum {len(self.unsummed)} gradients of {self.name} (set {hash(frozenset(self.unsummed)) % 2**32:x})"
        self.unsummed.clear()
        (self._state.order.follow if self._state.is_training else require_everywhere)(action)
        proceed_together()
        sum_shards(result, own, self._state.messages.scratch_for(own))


@torch.no_grad()
def serve(number: int, dtype: int, has_replays: int) -> None:
    """Gives this rank's shards of a block that another rank has asked for."""
    block = _blocks[number]
    block._state.has_replays |= bool(has_replays)
    with without_function_modes():
        own = torch.cat(padded_shards(block.module)).to(_DTYPES[dtype])
        result = own.new_empty(len(own) * world.size())
        gather_shards(result, own, block._state.messages.scratch_for(result))


def _made_since(first_node: int, values: Any) -> list[Any]:
    """A view stands for its base, since a write to the view would drop a hook on it."""
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.grad_fn)
    pairs = ((base_of(tensor), tensor) for tensor in tensors)
    found = (tensor if base is None or base.grad_fn is None else base for base, tensor in pairs)
    return [tensor for tensor in found if creation_number(tensor.grad_fn) >= first_node]


class _Comm:
    """What FSDP2 calls in place of its own collective, so that the watchdog sees it."""

    def __init__(self, run: Callable[[Tensor, Tensor], None], messages: Messages) -> None:
        self._run, self.allocate = run, messages.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)
