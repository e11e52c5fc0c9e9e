"""shard="model": FSDP2 divides the weights of the repeated blocks between the ranks.

What lies outside the blocks would be gathered for the whole step anyway. So it stays whole, as under ZeRO-1.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from safedist._compat import Inventory, gradient_hooks_held, is_sharded, local, reset_fsdp, storage_number
from safedist._parallel.divisibility import family_of
from safedist._parallel.forward_pass import current_pass
from safedist._parallel.fsdp_block import Block, StepState, serve
from safedist._parallel.fsdp_plan import BlockPlan, plan_blocks
from safedist._parallel.fsdp_tensor import with_shard
from safedist._parallel.strategy import Reducer, Summary, held_by, take_gradients, total_norm
from safedist._parallel.zero1 import Zero1
from safedist._runtime import world
from safedist._runtime.communication import barrier, require_agreement, sum_in_place, taking_requests
from safedist._runtime.saved_state import attributes_set
from safedist._runtime.tuning import trim_heap_at_new_peak
from safedist._wording import counted, listing
from safedist.errors import SafedistError

_BETWEEN_PASSES = "between passes"


class FullySharded(Zero1):
    divides_gradients = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks: list[Block] = []
        self._models_blocks: list[Block] = []
        """Without those of the average."""
        self._root: Any = None
        self._state = StepState()
        self._originals: dict[Tensor, Any] = {}
        self._gathered: dict[Tensor, Tensor] = {}
        self._checked: Inventory | None = None
        self._is_running = False
        self.materialise: Callable[[dict[str, Tensor]], None] = lambda tensors: None
        """It gives values to those of a block's parameters that are on the meta device."""

    # The start.

    def waiting_parameters(self) -> set[Tensor]:
        return {own for plan in plan_blocks(self._model, self._config).values() for own in plan.parameters.values()}

    def _move_to_device(self) -> None:
        """The blocks wait on the host until their first use, so the program may still copy or change them."""
        self._move_all_but(self._model, plan_blocks(self._model, self._config))

    def _move_all_but(self, model: nn.Module, plans: dict[str, BlockPlan]) -> None:
        waiting = {parameter for plan in plans.values() for parameter in plan.parameters.values()}
        slots = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in waiting
        ]
        for module, name, _ in slots:
            setattr(module, name, None)
        try:
            model.to(self._device)
        finally:
            for module, name, parameter in slots:
                setattr(module, name, parameter)

    def _blocks_of(self, model: nn.Module, mesh: DeviceMesh) -> list[Block]:
        plans = plan_blocks(model, self._config)
        shapes = {name: repr([list(p.shape) for p in plan.parameters.values()]) for name, plan in plans.items()}
        require_agreement("the blocks to shard", shapes, "Every rank must build the same model.")
        self._move_all_but(model, plans)
        blocks = []
        for name, plan in plans.items():
            self.materialise(
                {f"{name}.{path}".lstrip("."): own for path, own in plan.parameters.items() if own.is_meta}
            )
            blocks.append(Block(name, plan, mesh, self._state))
            trim_heap_at_new_peak()
        return blocks

    def _shard(self, optimizers: Iterable[Optimizer], average: nn.Module | None) -> None:
        mesh = DeviceMesh.from_group(world.own_group("gradients", self._device), self._device.type)
        self._models_blocks = self._blocks_of(self._model, mesh)
        self._blocks = self._models_blocks + ([] if average is None else self._blocks_of(average, mesh))
        # It holds the files open.
        self.materialise = lambda tensors: None
        # Under one root, the blocks share their streams, and a block is gathered while the one before it runs.
        root = _Root(block.module for block in self._blocks)
        self._root = fully_shard(root, mesh=mesh, ignored_params={p for p in root.parameters() if not is_sharded(p)})
        with ExitStack() as frozen:
            # FSDP2 takes the gradients' dtype from the parameters that are trained at its first call.
            for parameter in (own for block in self._blocks for own in block.parameters):
                frozen.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
            self._root(lambda: None)
            for block in self._blocks:
                block.find_gathered()
                self._originals.update(zip(block.parameters, block.originals, strict=True))
                self._gathered.update(zip(block.parameters, block.gathered, strict=True))
        for parameter, gathered in self._gathered.items():
            gathered.requires_grad_(parameter.requires_grad)
        successors = {original: parameter for parameter, original in self._originals.items()}
        for own in (own for optimizer in optimizers for own in family_of(optimizer)):
            for group in own.param_groups:
                group["params"][:] = [successors.get(parameter, parameter) for parameter in group["params"]]
            for original in [key for key in own.state if key in successors]:
                own.state[successors[original]] = own.state.pop(original)

    @contextmanager
    def running(self, optimizers: Mapping[str, Optimizer], average: nn.Module | None) -> Iterator[None]:
        if self._is_running:
            yield
            return
        if self._root is None:
            self._shard(optimizers.values(), average)
        self._is_running = True
        try:
            with (
                super().running(optimizers, average),
                taking_requests(serve, lambda: current_pass().mode == "rehearsal"),
            ):
                yield
                barrier("the end of the model's use")
        finally:
            self._is_running, self._state.needs_reset = False, True
            self._state.messages.buffers.clear()
            self._reset()

    def describe_state(self) -> str:
        names = [block.name for block in self._models_blocks]
        if not names:
            return f"{super().describe_state()}. No repeated block was found to shard: name some in shard_blocks"
        return f"{super().describe_state()}. It shards {counted(len(names), 'block')}: {listing(names, most=3)}"

    # A pass.

    @contextmanager
    def stepping(self, inventory: Inventory) -> Iterator[None]:
        if inventory is not self._checked:
            self._refuse_replaced(inventory)
        state, self._checked = self._state, inventory
        state.order.start("before the first pass")
        with attributes_set(state, is_stepping=True), super().stepping(inventory):
            yield
            if state.is_training:
                state.order.end()

    def _refuse_replaced(self, inventory: Inventory) -> None:
        present = set(map(id, inventory.parameters))
        for parameter in (own for block in self._models_blocks for own in block.parameters):
            if id(parameter) not in present:
                raise SafedistError(
                    f"{parameter.lineage.name} was replaced after its block had been sharded.\nChange the model before "
                    "the first fit, evaluate or check. Or leave the block out of shard_blocks, or set "
                    "shard='optimizer'."
                )

    @contextmanager
    def forward(self) -> Iterator[None]:
        state = self._state
        self._reset()
        if state.is_training:
            # A pass that was given up has ended at another place on each rank.
            if state.order.section != state.update:
                state.order.end()
            state.order.start(state.update)
        # No update will tidy up after this pass, or say whether its backward has failed.
        state.needs_reset, state.is_in_loss = not state.is_training, True
        try:
            yield
            if state.is_training:
                # A rank that has left out the last block would else wait in some other collective of backward.
                state.order.follow("end the forward pass")
        except BaseException:
            state.needs_reset = True
            self._reset()
            raise
        finally:
            state.is_in_loss = False

    def call(self, loss_fn: Callable[[Any], Any], batch: Any) -> Any:
        # FSDP2 would search the batch and the losses for tensors, and move or watch them.
        results = []
        self._root(lambda: results.append(loss_fn(batch)))
        return results.pop()

    def _reset(self) -> None:
        if self._state.needs_reset:
            self._state.needs_reset = False
            for block in self._blocks:
                block.reset()
            reset_fsdp(self._root)

    def in_graph(self, parameter: Tensor) -> Tensor:
        return self._gathered.get(parameter, parameter)

    @contextmanager
    def watching_gradients(
        self, parameters: list[nn.Parameter], summarise: Callable[[Tensor], Summary]
    ) -> Iterator[Callable[[], list[list[Summary]]]]:
        seen: dict[Tensor, list[Summary]] = defaultdict(list)

        def take() -> list[list[Summary]]:
            return [[*own, *seen.pop(parameter, ())] for parameter, own in zip(parameters, take_whole(), strict=True)]

        with super().watching_gradients(parameters, summarise) as take_whole, ExitStack() as stack:
            stack.callback(self._reset)
            stack.callback(setattr, self._state, "watcher", self._state.watcher)
            self._state.watcher = lambda parameter, gradient: seen[parameter].append(summarise(gradient))
            yield take

    def gathering_in_float64(self) -> AbstractContextManager[None]:
        return attributes_set(self._state, is_in_float64=True)

    def refuse_lost_writes(self, written: list[Tensor]) -> None:
        storages = set(map(storage_number, written))
        gathered = {name: self._gathered[p] for name, p in self._model.named_parameters() if p in self._gathered}
        if names := [name for name, tensor in gathered.items() if storage_number(tensor) in storages]:
            raise SafedistError(
                f"forward writes to {listing(names, most=3)}, and under shard='model' that would change only a copy.\n"
                "Make it a buffer, leave its block out of shard_blocks, or set shard='optimizer'."
            )

    # An update.

    def reducer(self, parameters: list[nn.Parameter], idle: frozenset[Tensor]) -> Reducer:
        whole = super().reducer([parameter for parameter in parameters if not is_sharded(parameter)], idle)
        if not self._blocks:
            return whole
        return _BlockReducer(whole, parameters, self._blocks, self._root, self._state, self._reset)

    def _has_one_owner(self, parameter: Tensor) -> bool:
        return not is_sharded(parameter) and super()._has_one_owner(parameter)

    def _stand_in(self, parameter: Tensor) -> Tensor:
        return self._originals.get(parameter, parameter)

    def keep_own_state(self, optimizer: Optimizer) -> None:
        super().keep_own_state(optimizer)
        for own in family_of(optimizer):
            for parameter in filter(is_sharded, list(own.state)):
                for key, value in own.state[parameter].items():
                    if isinstance(value, Tensor) and not is_sharded(value) and value.shape == parameter.shape:
                        own.state[parameter][key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    @contextmanager
    def own_share(self, optimizer: Optimizer) -> Iterator[None]:
        """The optimizer works on the objects that it was built with, as plain tensors of this rank's shards."""
        states = list({id(own.state): own.state for own in family_of(optimizer)}.values())
        sharded = list(filter(is_sharded, held_by(optimizer)))
        with super().own_share(optimizer), ExitStack() as stack:
            for parameter in sharded:
                stack.enter_context(_standing_in(self._originals[parameter], parameter, states))
            yield

    def fingerprint(self, parameter: Any) -> Tensor:
        if not is_sharded(parameter):
            return super().fingerprint(parameter)
        return local(parameter).new_zeros((), dtype=torch.int64) + parameter.lineage.checksum


@contextmanager
def _standing_in(original: Any, parameter: Tensor, states: list[Any]) -> Iterator[None]:
    retired, shard, gradient = type(original), local(parameter), parameter.grad
    original.__class__ = nn.Parameter
    original.requires_grad, original.grad = parameter.requires_grad, None if gradient is None else local(gradient)
    entries = [state.pop(parameter, {}) for state in states]
    for state, entry in zip(states, entries, strict=True):
        if entry:
            state[original] = {key: local(value) for key, value in entry.items()}
    try:
        yield
    finally:
        for state, entry in zip(states, entries, strict=True):
            if updated := state.pop(original, None):
                for key, value in updated.items():
                    if key in entry and local(entry[key]) is value:
                        updated[key] = entry[key]
                    elif isinstance(value, Tensor) and value.shape == shard.shape:
                        updated[key] = with_shard(parameter, value)
                state[parameter] = updated
        if original.data_ptr() != shard.data_ptr():
            # It has written `weight.data = ...`.
            original.data = shard.detach().copy_(original.detach())
        original.grad = None
        original.__class__ = retired


class _Root(nn.Module):
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class _BlockReducer(Reducer):
    """FSDP2 sums the blocks' gradients during backward. Another reducer takes the parameters that are whole."""

    def __init__(
        self,
        whole: Reducer,
        parameters: list[nn.Parameter],
        blocks: list[Block],
        root: Any,
        state: StepState,
        reset: Callable[[], None],
    ) -> None:
        ids = set(map(id, parameters))
        self._trained = {block: [n for n, own in enumerate(block.parameters) if id(own) in ids] for block in blocks}
        self._sharded = [block.parameters[number] for block, numbers in self._trained.items() for number in numbers]
        super().__init__(whole.parameters + self._sharded)
        self._whole, self._root, self._state, self._reset = whole, root, state, reset
        self._name = repr(list(self._trained.values()))
        self._shards: set[int] = set()

    def begin(self) -> None:
        self._whole.begin()
        take_gradients(self._sharded)
        self._state.update = self._name
        for block in self._trained:
            block.used.clear()

    def backward(self, terms: Iterable[Tensor], *, is_last: bool = False, retain_graph: bool = False) -> None:
        terms, own, state = list(terms), current_pass(), self._state
        if own.is_placeholder and state.has_replays:
            # Only the loss leads to a checkpoint, whose replay gathers blocks.
            own.anchors += [term for term in terms if term.requires_grad]
        for block, numbers in self._trained.items():
            block.trained = numbers
        try:
            with gradient_hooks_held(self._sharded):
                # The buckets share the blocks' communicator, and would get ready at another moment on each rank.
                self._whole.backward(terms, retain_graph=retain_graph)
                self._sum_what_is_left()
        except BaseException:
            state.needs_reset = True
            raise
        finally:
            for block in self._trained:
                block.trained = None
        state.order.end()
        state.order.start(_BETWEEN_PASSES)

    def _sum_what_is_left(self) -> None:
        """FSDP2 overlooks the second replay of a block by reentrant checkpoints, until another backward ends."""
        if left := [block for block in self._trained if block.unsummed]:
            for block in left:
                block.fill_gradients()
            self._root(lambda: left[0].gathered[0].new_zeros((), requires_grad=True).clone()).backward()

    def start_sum(self) -> list[bool]:
        self._reset()
        idle = [number not in block.used for block, numbers in self._trained.items() for number in numbers]
        return self._whole.start_sum() + idle

    def wait(self) -> list[Tensor]:
        gradients = (parameter.grad for parameter in self._sharded)
        shards = [local(gradient) for gradient in gradients if gradient is not None]
        self._shards = set(map(id, shards))
        return self._whole.wait() + shards

    def norm(self, gradients: list[Tensor]) -> Tensor:
        if not self._sharded:
            return total_norm(gradients)
        shards = [local(own) for own in gradients if is_sharded(own) or id(own) in self._shards]
        whole = [own for own in gradients if not (is_sharded(own) or id(own) in self._shards)]
        zero = local(self._sharded[0]).new_zeros((), dtype=torch.float64)
        squares = sum_in_place(total_norm(shards).square() if shards else zero, "gradients")
        return (squares + total_norm(whole).square() if whole else squares).sqrt()

    def hand_over(self, unused: list[bool]) -> None:
        count, self._shards = len(self._whole.parameters), set()
        self._whole.hand_over(unused[:count])
        # Zeros are not None: weight decay would move a parameter that no rank used.
        take_gradients(own for own, is_unused in zip(self._sharded, unused[count:], strict=True) if is_unused)
