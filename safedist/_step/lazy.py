"""Giving lazy modules their weights, alike on every rank."""

from copy import copy
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from safedist._compat import HOOK_TABLES, BatchNorm, Inventory
from safedist._runtime.activity import phase
from safedist._runtime.communication import copy_from_first_rank, gather_objects, require_agreement
from safedist._step.micro_batches import micro_batches
from safedist._step.rehearsal import rehearsal, uncompiled
from safedist._step.terms import Reading
from safedist._step.window import Window
from safedist._wording import listing
from safedist.errors import SafedistError


def initialise_lazy_modules(window: Window) -> None:
    """Runs a pass of the loss, of which only their new shapes and weights stay."""
    program = window.program
    modules = [module for module in program.model.modules() if isinstance(module, LazyModuleMixin)]
    if not modules:
        return
    tensors = dict((*program.model.named_parameters(), *program.model.named_buffers()))
    lazy = {name: tensor for name, tensor in tensors.items() if is_lazy(tensor)}
    norms: list[Any] = [
        module for module in modules if isinstance(module, BatchNorm) and module.has_uninitialized_params()
    ]
    with phase("initialising lazy modules"):
        with rehearsal(program, window.batches), uncompiled():
            for part in micro_batches(window, Reading(), with_gradients=False):
                with window.forward(part, Reading()):
                    pass
            # The rehearsal would put back the hooks by which a lazy module initialises itself.
            attributes = [
                {name: copy(value) if name in HOOK_TABLES else value for name, value in vars(module).items()}
                for module in modules
            ]
        for module, own in zip(modules, attributes, strict=True):
            _keep_initialised(module, own)
        for norm in norms:
            norm.reset_running_stats()
        held = set(program.optimizers.tensors(window.optimizer))
        # Those of another optimizer wait for its first update.
        left = gather_objects("the lazy modules", [name for name, tensor in lazy.items() if is_lazy(tensor)])
        if stuck := sorted(
            {name for own in left for name in own if lazy[name] in held or any(name not in o for o in left)}
        ):
            raise SafedistError(
                f"the model has lazy modules, so {listing(stuck, most=4)} get their shapes from a batch, and the "
                "first does not reach them on every rank.\nRun one that does through the model before you build the "
                "trainer."
            )
        ready = {name: tensor for name, tensor in lazy.items() if not is_lazy(tensor)}
        shapes = {name: repr(list(tensor.shape)) for name, tensor in ready.items()}
        require_agreement("the shapes of lazy modules", shapes, "Their inputs must have one width on every rank.")
        copy_from_first_rank(list(ready.values()), program.device)
    window.inventory = Inventory(*program.modules.values())


def _keep_initialised(module: nn.Module, attributes: dict[str, Any]) -> None:
    for name in HOOK_TABLES:
        # The handles of the user's hooks refer to these very tables.
        if isinstance(table := vars(module)[name], dict):
            table.clear()
            table.update(attributes[name])
            attributes[name] = table
    vars(module).clear()
    vars(module).update(attributes)
