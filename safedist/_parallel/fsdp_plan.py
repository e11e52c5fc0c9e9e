"""Choosing which parameters of a model FSDP2 shards, and the dtype in which it gathers them."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safedist._parallel.blocks import matching_modules, repeated_blocks
from safedist._parallel.sparse import sparse_weights
from safedist.config import TrainerConfig

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Autocast rounds the weights of these anyway, so gathering them in 16 bits changes no result.
_CAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.MultiheadAttention)
_CAST_NAMES = ("weight", "bias", "in_proj_weight", "in_proj_bias")
_MOST_LEFT_WHOLE = 0.1


class BlockPlan(NamedTuple):
    module: Any
    parameters: dict[str, nn.Parameter]
    """Those to shard, by their names in the module."""
    half: torch.dtype | None = None
    """The dtype in which they are gathered under autocast."""


def plan_blocks(model: nn.Module, config: TrainerConfig) -> dict[str, BlockPlan]:
    patterns = config.shard_blocks
    blocks = matching_modules(model, patterns, "shard_blocks") if patterns else repeated_blocks(model)
    names = {block: name for name, block in reversed(blocks.items())}
    homes, tables, plans = _homes(model, names), sparse_weights(model), {}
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
            plan = BlockPlan(block, {path: p for path, p in own.items() if p.dtype == dtype})
            is_mixed = dtype == torch.float32 and config.precision in _HALF
            plans[name] = _in_half(plan, _HALF[config.precision]) if is_mixed else plan
    return plans


def _homes(model: nn.Module, blocks: dict[nn.Module, str]) -> dict[Tensor, set[nn.Module | None]]:
    """For each parameter, the blocks in which it stands. None is the rest of the model."""
    homes: dict[Tensor, set[nn.Module | None]] = defaultdict(set)
    pending: list[tuple[nn.Module, nn.Module | None]] = [(model, None)]
    for module, home in pending:
        home = module if home is None and module in blocks else home
        for parameter in module.parameters(recurse=False):
            homes[parameter].add(home)
        pending += [(child, home) for child in module.children()]
    return homes


def _in_half(plan: BlockPlan, half: torch.dtype) -> BlockPlan:
    """The few weights that must keep their precision, such as those of norms, then stay whole."""
    forwards = [layer.forward for layer in _CAST_LAYERS]
    exact = {
        parameter
        for module in plan.module.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if type(module).forward not in forwards or name not in _CAST_NAMES
    }
    cast = {path: parameter for path, parameter in plan.parameters.items() if parameter not in exact}
    left = sum(parameter.numel() for parameter in plan.parameters.values() if parameter in exact and parameter.ndim > 1)
    is_worth_it = left < _MOST_LEFT_WHOLE * sum(parameter.numel() for parameter in cast.values())
    return BlockPlan(plan.module, cast, half) if is_worth_it else plan
