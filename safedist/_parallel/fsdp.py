"""shard="model": FSDP2 divides the rows of the repeated blocks between the ranks.

What lies outside the blocks would be gathered for the whole step anyway. So it stays whole, and has an owner.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import Optimizer

from safedist._compat import (
    Inventory,
    as_one_forward,
    gradient_hooks_held,
    is_sharded,
    local,
    reduce_what_is_left,
    storage_number,
)
from safedist._parallel.block import Block, serve
from safedist._parallel.blocks import matching_modules, repeated_blocks
from safedist._parallel.divisibility import family_of, holding
from safedist._parallel.rows import blocks_by_storage, with_rows
from safedist._parallel.sparse import sparse_weights
from safedist._parallel.strategy import Reducer, Summary, held_by, take_gradients, total_norm
from safedist._parallel.transport import Transport
from safedist._parallel.zero1 import Owned
from safedist._runtime import world
from safedist._runtime.communication import (
    proceed_together,
    require_agreement,
    sum_in_place,
    taking_requests,
)
from safedist._wording import counted, listing
from safedist.errors import SafedistError

_Plan = dict[str, tuple[nn.Module, dict[str, nn.Parameter]]]
"""By name, each block and those of its parameters that can be sharded."""


class Sharded(Owned):
    divides_gradients = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not all(hasattr(FSDPModule, name) for name in ("set_reduce_scatter_unused_params", "reset_iter_state")):
            raise SafedistError(
                f"shard='model' needs a newer torch than {torch.__version__}. Upgrade, or set shard='optimizer'."
            )
        self._blocks: list[Block] = []
        self._models_blocks: list[Block] = []
        """Without those of the average."""
        self._root: Any = None
        self._transport = Transport()
        self._originals: dict[Tensor, Any] = {}
        self._gathered: dict[Tensor, Tensor] = {}
        self._is_running = False

    # The start.

    def _move_to_device(self) -> None:
        """The blocks wait on the host until their first use, so the program may still copy or change them."""
        self._move_all_but(self._model, self._plan(self._model))

    def _move_all_but(self, model: nn.Module, plan: _Plan) -> None:
        waiting = {parameter for _, own in plan.values() for parameter in own.values()}
        slots = [
            (module, *pair)
            for module in model.modules()
            for pair in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        slots = [slot for slot in slots if slot[2] in waiting]
        for module, name, _ in slots:
            setattr(module, name, None)
        try:
            model.to(self._device)
        finally:
            for module, name, parameter in slots:
                setattr(module, name, parameter)

    def _plan(self, model: nn.Module) -> _Plan:
        patterns = self._config.shard_blocks
        blocks = matching_modules(model, patterns, "shard_blocks") if patterns else repeated_blocks(model)
        names = {block: name for name, block in reversed(blocks.items())}
        homes: dict[Tensor, set[nn.Module | None]] = defaultdict(set)
        pending: list[tuple[nn.Module, nn.Module | None]] = [(model, None)]
        for module, home in pending:
            home = module if home is None and module in names else home
            for parameter in module.parameters(recurse=False):
                homes[parameter].add(home)
            pending += [(child, home) for child in module.children()]
        plan, tables = {}, sparse_weights(model)
        for block, name in reversed(names.items()):
            own = {
                path: p
                for path, p in block.named_parameters()
                if type(p) is nn.Parameter and p.is_floating_point() and p.ndim and p.numel()
                if homes[p] == {block} and p not in tables and p.layout == torch.strided
            }
            # FSDP2 takes one dtype in a block.
            sizes: Counter[torch.dtype] = Counter()
            for parameter in own.values():
                sizes[parameter.dtype] += parameter.nbytes
            for dtype, _ in sizes.most_common(1):
                plan[name] = block, {path: p for path, p in own.items() if p.dtype == dtype}
        return plan

    def _blocks_of(self, model: nn.Module, mesh: DeviceMesh) -> list[Block]:
        plan = self._plan(model)
        shapes = {name: repr([list(p.shape) for p in own.values()]) for name, (_, own) in plan.items()}
        require_agreement("the blocks to shard", shapes, "Every rank must build the same model.")
        self._move_all_but(model, plan)
        return [Block(name, block, own, mesh, self._transport) for name, (block, own) in plan.items()]

    def _shard(self, optimizers: Iterable[Optimizer], average: nn.Module | None) -> None:
        mesh = DeviceMesh.from_group(world.own_group("gradients", self._device), self._device.type)
        self._models_blocks = self._blocks_of(self._model, mesh)
        self._blocks = self._models_blocks + ([] if average is None else self._blocks_of(average, mesh))
        # Under one root, the blocks share their streams and their buffers.
        root = _Root(block.module for block in self._blocks)
        self._root = fully_shard(root, mesh=mesh, ignored_params={p for p in root.parameters() if not is_sharded(p)})
        self._root()
        for block in self._blocks:
            block.find_gathered()
            self._originals |= block.originals
            self._gathered |= block.gathered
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
            with super().running(optimizers, average), taking_requests(serve):
                yield
                proceed_together()
        finally:
            self._is_running = False
            self._reset()
            self._transport.free()

    # A pass.

    @contextmanager
    def stepping(self, inventory: Inventory) -> Iterator[None]:
        present = set(map(id, inventory.parameters))
        for block in self._models_blocks:
            if gone := [path for path, parameter in block.parameters.items() if id(parameter) not in present]:
                raise SafedistError(
                    f"{block.name}.{gone[0]} was replaced after its block had been sharded.\nChange the model before "
                    "the first fit, evaluate or check. Or leave the block out of shard_blocks, or set "
                    "shard='optimizer'."
                )
        with super().stepping(inventory):
            yield

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._reset()
        try:
            with as_one_forward(self._root):
                yield
        except BaseException:
            self._reset()
            raise

    def _reset(self) -> None:
        self._root.reset_iter_state()
        for block in self._blocks:
            block.reset()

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
            for block in self._blocks:
                stack.callback(setattr, block, "watcher", block.watcher)
                block.watcher = lambda parameter, gradient: seen[parameter].append(summarise(gradient))
            yield take

    @contextmanager
    def gathering_in_float64(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self._blocks:
                stack.callback(setattr, block, "widens", False)
                block.widens = True
            yield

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
        return _BlockReducer(whole, list(filter(is_sharded, parameters)), self._blocks, self._root, self._reset)

    def _has_one_owner(self, parameter: Tensor) -> bool:
        return not is_sharded(parameter) and super()._has_one_owner(parameter)

    def keep_own_state(self, optimizer: Optimizer) -> None:
        super().keep_own_state(optimizer)
        for own in family_of(optimizer):
            for parameter in filter(is_sharded, list(own.state)):
                for key, value in own.state[parameter].items():
                    if isinstance(value, Tensor) and not is_sharded(value) and value.shape == parameter.shape:
                        own.state[parameter][key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    @contextmanager
    def own_share(self, optimizer: Optimizer) -> Iterator[None]:
        """The optimizer works on the objects that it was built with, as plain tensors of this rank's rows."""
        held = held_by(optimizer)
        states = list({id(own.state): own.state for own in family_of(optimizer)}.values())
        with super().own_share(optimizer), ExitStack() as stack:
            for parameter in filter(is_sharded, held):
                stack.enter_context(_standing_in(self._originals[parameter], parameter, states))
            with holding(optimizer, {parameter: self._originals.get(parameter, parameter) for parameter in held}):
                yield

    def fingerprint(self, parameter: Tensor) -> Tensor:
        if not is_sharded(parameter):
            return super().fingerprint(parameter)
        storage = storage_number(parameter)
        return local(parameter).new_zeros((), dtype=torch.int64) + blocks_by_storage[storage].writes[storage]

    def describe_state(self) -> str:
        names = [block.name for block in self._models_blocks]
        if not names:
            return f"{super().describe_state()}. No repeated block was found to shard: name some in shard_blocks"
        return f"{super().describe_state()}. It shards {counted(len(names), 'block')}: {listing(names, most=3)}"


@contextmanager
def _standing_in(original: Any, parameter: Tensor, states: list[Any]) -> Iterator[None]:
    retired, rows, gradient = type(original), local(parameter), parameter.grad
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
                    elif isinstance(value, Tensor) and value.shape == rows.shape:
                        updated[key] = with_rows(parameter, value)
                state[parameter] = updated
        if original.data_ptr() != rows.data_ptr():
            # It has written `weight.data = ...`.
            original.data = rows.detach().copy_(original.detach())
        original.grad = None
        original.__class__ = retired


class _Root(nn.Module):
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self) -> None:
        pass


class _BlockReducer(Reducer):
    """FSDP2 sums the blocks' gradients during backward. Another reducer takes the parameters that are whole."""

    def __init__(
        self, whole: Reducer, sharded: list[nn.Parameter], blocks: list[Block], root: Any, reset: Callable[[], None]
    ) -> None:
        super().__init__(whole.parameters + sharded)
        self._whole, self._sharded, self._blocks, self._root, self._reset = whole, sharded, blocks, root, reset
        self._has_named_skips = False

    def begin(self) -> None:
        self._whole.begin()
        take_gradients(self._sharded)
        for block in self._blocks:
            block.used.clear()
            block.was_called = block.was_called_elsewhere = False

    def backward(self, terms: Iterable[Tensor], *, is_last: bool = False, retain_graph: bool = False) -> None:
        with gradient_hooks_held(self._sharded):
            self._whole.backward(terms, is_last=False, retain_graph=retain_graph)
            if any(block.has_gradients for block in self._blocks):
                reduce_what_is_left(self._root)

    def start_sum(self) -> list[bool]:
        self._reset()
        used = set().union(*(block.used for block in self._blocks))
        return self._whole.start_sum() + [parameter not in used for parameter in self._sharded]

    def wait(self) -> list[Tensor]:
        gradients = (parameter.grad for parameter in self._sharded)
        return self._whole.wait() + [local(gradient) for gradient in gradients if gradient is not None]

    def norm(self, gradients: list[Tensor]) -> Tensor:
        rows = {storage_number(own.grad) for own in self._sharded if own.grad is not None}
        own, whole = (
            total_norm([local(g) for g in gradients if (storage_number(g) in rows) == kind])
            .to(self._sharded[0].device)
            .square()
            for kind in (True, False)
        )
        return (sum_in_place(own, "gradients") + whole).sqrt()

    def hand_over(self, unused: list[bool]) -> None:
        count = len(self._whole.parameters)
        self._whole.hand_over(unused[:count])
        # Zeros are not None: weight decay would move a parameter that no rank used.
        take_gradients(
            parameter for parameter, is_unused in zip(self._sharded, unused[count:], strict=True) if is_unused
        )
