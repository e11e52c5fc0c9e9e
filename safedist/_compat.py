"""Every private interface of torch that safedist uses. The tests run them on torch 2.14."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction as PythonNode
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["BatchNorm", "PythonNode", "tree_leaves", "tree_map_only"]

multiply_all = torch._foreach_mul_
copy_all = torch._foreach_copy_
add_all = torch._foreach_add_
differences_of_all = torch._foreach_sub
zero_all = torch._foreach_zero_
norms_of_all = torch._foreach_norm
flag_non_finite = torch._amp_foreach_non_finite_check_and_unscale_
batch_norm_moments = torch.batch_norm_update_stats
batch_norm_backward = torch.ops.aten.native_batch_norm_backward
_functional = torch.ops._c10d_functional
_tables_of = attrgetter("_modules", "_parameters", "_buffers")
_hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


# Modules and tensors.


class Inventory:
    """One quick walk over a model. Module.parameters() and its like build names, and take several times as long."""

    def __init__(self, *models: nn.Module) -> None:
        self.parameters: list[nn.Parameter] = []
        self.buffers: list[tuple[dict[str, Any], str, Tensor]] = []
        self.batch_norms: list[BatchNorm] = []
        modules: list[Any] = list(dict.fromkeys(models))
        seen = {*map(id, models), id(None)}
        for module in modules:
            for child in module._modules.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
            if module._parameters:
                self.parameters += [value for value in module._parameters.values() if value is not None]
            if buffers := module._buffers:
                self.buffers += [(buffers, name, value) for name, value in buffers.items() if value is not None]
                if isinstance(module, BatchNorm):
                    self.batch_norms.append(module)
        self.buffer_values = list({id(value): value for _, _, value in self.buffers}.values())
        statistics = {id(value) for module in self.batch_norms for value in module._buffers.values()}
        self.other_buffers = [value for value in self.buffer_values if id(value) not in statistics]
        """Those that are not batch norm's."""
        tables = list(chain.from_iterable(map(_tables_of, modules)))
        # A dict's view follows its changes. TorchScript's tables are no dicts, so their changes cannot be seen.
        self._models = models if all(isinstance(table, dict) for table in tables) else None
        tables = tables if self._models else []
        self._empty, self._views = [own for own in tables if not own], [own.values() for own in tables if own]
        self._members = list(chain.from_iterable(self._views))

    def is_current(self, models: list[nn.Module]) -> bool:
        """It takes no loop in Python."""
        members = list(chain.from_iterable(self._views))
        is_alike = tuple(models) == self._models and len(members) == len(self._members) and not any(self._empty)
        return is_alike and all(map(is_, members, self._members))


def check_batch_norm_input(module: BatchNorm, x: Tensor) -> None:
    module._check_input_dim(x)


@cache
def has_batch_norm_kernels(device: torch.device) -> bool:
    """Those that SyncBatchNorm uses."""
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::batch_norm_stats", key)


HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hook" in name)


@contextmanager
def forwards_replaced(forwards: dict[nn.Module, Any]) -> Iterator[None]:
    """Outside this context the modules are as the user made them, and can be copied, saved and exported."""
    tables = list(map(vars, forwards))
    own = list(map(methodcaller("get", "forward"), tables))
    for table, forward in zip(tables, forwards.values(), strict=True):
        table["forward"] = forward
    try:
        yield
    finally:
        for table, previous in zip(tables, own, strict=True):
            del table["forward"]
            if previous:
                table["forward"] = previous


def set_pre_hook(module: nn.Module, key: int, hook: Callable[..., None] | None) -> None:
    """The hook also gets the keywords. Under one key for all steps, it leaves the guards of a compiled graph true."""
    if hook is None:
        module._forward_pre_hooks.pop(key, None)
        module._forward_pre_hooks_with_kwargs.pop(key, None)
    else:
        module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key] = hook, True


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> Any:
    """The owner that an `Inventory` lists with each of the module's buffers."""
    return module._buffers


def buffers_of(module: nn.Module) -> tuple[dict[str, Tensor | None], set[str]]:
    """Its own, and the names of those that `state_dict` leaves out."""
    return dict(module._buffers.items()), module._non_persistent_buffers_set


def storage_number(tensor: Tensor) -> int | None:
    """The same for all views of one memory."""
    tensor = local(tensor)
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def version_of(tensor: Tensor) -> int:
    """It rises with each write."""
    return tensor._version


def users_of_storage(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def gradient_hooks(parameter: Tensor) -> list[dict[int, Any]]:
    """Those of `register_hook` and of `register_post_accumulate_grad_hook`. Autograd reads these very dicts."""
    return [{} if hooks is None else hooks for hooks in _hooks_of(parameter)]


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """The handles that were made for one then serve both."""
    if source._backward_hooks is not None:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    """Those that its `step` calls before and after."""
    names = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return [getattr(optimizer, name, {}) if hasattr(type(optimizer).step, "hooked") else {} for name in names]


def global_step_hooks() -> list[dict[int, Any]]:
    return [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]


@contextmanager
def hooks_held(tables: Iterable[dict[int, Any]]) -> Iterator[None]:
    held = [(hooks, hooks.copy()) for hooks in tables if hooks]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, functions in held:
            hooks.update(functions)


def gradient_hooks_held(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    return hooks_held(gradient_hook_tables(parameters))


def gradient_hook_tables(parameters: Iterable[Tensor]) -> list[dict[int, Any]]:
    """Those that hold a hook."""
    return list(filter(None, chain.from_iterable(map(_hooks_of, parameters))))


# Sharding. DTensor takes a second to import, so it goes by its attribute here.


without_subclasses = torch._C.DisableTorchFunctionSubclass


without_function_modes = torch._C.DisableTorchFunction


def shield_fsdp_hooks(module: nn.Module) -> None:
    """From a mode that changes dtypes, under which the ranks would send messages of different sizes."""

    def shielded(hook: Any, *arguments: Any) -> Any:
        with without_function_modes():
            return hook(*arguments)

    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                hooks[key] = torch.compiler.disable(partial(shielded, hook))


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or any other as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def pose_as_sharded(tensor: Tensor, rows: Tensor) -> None:
    vars(tensor)["_local_tensor"] = rows


def padded_shards(block: Any) -> list[Tensor]:
    """This rank's part of each parameter, flat, and in the order of FSDP2's messages."""
    return [own._sharded_param_data for own in block._get_fsdp_state()._fsdp_param_group.fsdp_params]


def set_gathered_dtype(block: Any, dtype: torch.dtype) -> None:
    """Changes the `param_dtype` of a block's policy, which FSDP2 reads only once. Its gathered parameters stay."""
    block.reshard()
    for own in block._get_fsdp_state()._fsdp_param_group.fsdp_params:
        gathered = own.unsharded_param
        memory = torch.empty(len(own.all_gather_outputs[0]), dtype=dtype, device=own.device)
        gathered.data = memory[: gathered.numel()].view(gathered.shape)
        own.param_dtype, own.all_gather_outputs = None if dtype == own.orig_dtype else dtype, [memory]
        memory.untyped_storage().resize_(0)


def replace_conversion(module: nn.Module, convert: Callable[[Callable[[Tensor], Tensor]], Any]) -> None:
    """`to`, `half` and their like then call `convert` with what they would do to each of the module's tensors."""
    vars(module)["_apply"] = lambda function, recurse=True: convert(function) or module


def reset_fsdp(root: Any) -> None:
    """After a pass that may have failed halfway, and has left no gradient."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        state = root._get_fsdp_state()
        state._state_ctx.iter_forward_root = None
        state._root_post_backward_final_callback()


# Operators.


unseen_by_modes = torch._C._DisableTorchDispatch


class OperatorMode(TorchDispatchMode):
    """Sees each operator that runs outside a compiled graph."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    # FSDP2's operators fill buffers of its own.
    arguments = operator._schema.arguments if hasattr(operator, "_schema") and operator.namespace != "fsdp" else ()
    # Batch norm's operators do not declare that they write their running statistics.
    return [
        (index, argument.name)
        for index, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    ]


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = [args[n] if n < len(args) else (kwargs or {}).get(name) for n, name in _written_arguments(operator)]
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)] if given else []


def arguments_by_name(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """In the order of the operator's schema, with its defaults."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(operator._schema.arguments)
    }


@cache
def makes_new_tensors(operator: Any) -> bool:
    if operator is torch.ops.aten.lift_fresh.default or not hasattr(operator, "_schema"):
        return True
    is_aten = operator.namespace == "aten" and operator is not torch.ops.aten._unsafe_view.default
    return is_aten and not any(result.alias_info for result in operator._schema.returns)


# Autograd.


def is_inside_function() -> bool:
    """Whether this is the forward of an autograd.Function, where gradients are off and yet nothing is cut."""
    return not torch._C._is_fwd_grad_enabled()


def enclosing_node() -> Any:
    """The node of the outermost autograd.Function whose forward is running, such as a reentrant checkpoint."""
    node, frame = None, sys._getframe() if is_inside_function() else None
    while frame:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            node = first if isinstance(first, PythonNode) and any(first.needs_input_grad) else node
        frame = frame.f_back
    return node


def zero_gradient_for(node: Any) -> tuple[torch.autograd.graph.GradientEdge, Tensor]:
    """What starts a backward pass at a node whose outputs may be gone."""
    number, output = next(
        (n, output) for n, output in enumerate(node._input_metadata) if output.dtype.is_floating_point
    )
    zeros = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
    return torch.autograd.graph.GradientEdge(node, number), zeros


class Likelihood(NamedTuple):
    """The call of `nll_loss`, or of `cross_entropy`, that made a value."""

    is_sum: bool
    labels: int
    is_weighted: bool
    counted: Tensor
    total_and_count: Callable[[], tuple[Tensor, Tensor]]


def _total_and_count(node: Any) -> tuple[Tensor, Tensor]:
    """Afresh, since the mean is NaN where every label is ignored."""
    inputs, weight = node._saved_self, node._saved_weight
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    ignored = node._saved_ignore_index - 2**64 * (node._saved_ignore_index >= 2**63)
    forward = torch.ops.aten.nll_loss2d_forward if "2D" in node.name() else torch.ops.aten.nll_loss_forward
    return forward(inputs.to(dtype), node._saved_target, None if weight is None else weight.to(dtype), _SUM, ignored)


_MEAN, _SUM = 1, 2
# What leaves a single number as it is.
_IDENTITIES = {f"{name}Backward0" for name in ("Mean", "Sum", "View", "Clone", "ToCopy", "Squeeze", "Unsqueeze")}


def likelihood_behind(value: Tensor) -> Likelihood | None:
    node: Any = value.grad_fn
    while node and node.name() in _IDENTITIES:
        node = node.next_functions[0][0]
    if not node or node.name() not in ("NllLossBackward0", "NllLoss2DBackward0"):
        return None
    # Reading what a checkpointed block has saved would replay it.
    if node._saved_reduction not in (_MEAN, _SUM) or node._raw_saved_self.unpack_hook is not None:
        return None
    facts = node._saved_reduction == _SUM, node._saved_target.numel(), node._saved_weight is not None
    return Likelihood(*facts, node._saved_total_weight, partial(_total_and_count, node))


def creation_number(node: Any) -> int:
    """On one thread, backward runs the nodes from the highest number to the lowest."""
    return node._sequence_nr()


def next_creation_number() -> int:
    return torch.autograd._get_sequence_nr()


# Process groups.


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []


def operations_entered(group: Any) -> int:
    """By this rank, finished or not. gloo counts sends and receives too, and some back ends count nothing."""
    count = 0
    for device in group._device_types:
        with suppress(RuntimeError, AttributeError):
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def traced_all_gather(own: Tensor, ranks: int, group: str) -> Tensor:
    return _functional.wait_tensor(_functional.all_gather_into_tensor(own, ranks, group))


def traced_all_reduce(own: Tensor, group: str) -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(own, "sum", group))


# Compiling. Its modules take seconds to import.


def inductor(module: Any, inputs: Any, options: dict[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=options)  # type: ignore[return-value]


def example_of(node: Any) -> Tensor:
    """A tensor without data that stands for the result of a node in torch.compile's graph."""
    return node.meta["example_value"]


@contextmanager
def compiling_afresh() -> Iterator[None]:
    """What cannot be traced runs eagerly, and backward compiles with forward, where a failure can be caught."""
    from torch._dynamo import config as tracing
    from torch._functorch import config as differentiating

    with (
        tracing.patch(suppress_errors=True, recompile_limit=64),
        differentiating.patch(force_non_lazy_backward_lowering=True),
    ):
        yield
