"""What a trainer's constructor does to bring every rank to the same start."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safedist._checkpoint.folder import new_run_folder
from safedist._checkpoint.format import list_checkpoints
from safedist._checkpoint.meta_device import MetaValues, meta_tensors
from safedist._checkpoint.weights import initialise_from
from safedist._data.feed import Feed
from safedist._parallel.ddp import Replicated
from safedist._parallel.strategy import Strategy
from safedist._parallel.zero1 import Zero1
from safedist._reporting.trackers import check_installed
from safedist._run.kernels import fix_cublas_workspace
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.communication import on_every_rank, on_rank, require_agreement
from safedist._runtime.failures import report_uncaught_errors
from safedist._runtime.memory import explaining_lack_of_memory
from safedist._step.optimizers import Optimizers, refuse_foreign_tensors
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# Paths may differ from one machine to the next.
_MAY_DIFFER = ("output_dir", "init_from", "trackers", "timeout_seconds", "max_time")


def start_run(model: nn.Module, optimizer: Any, scheduler: Any, loader: Any, config: Any, trainer: Any) -> RunState:
    report_uncaught_errors()
    config = TrainerConfig() if config is None else config
    if not isinstance(config, TrainerConfig):
        raise SafedistError(f"config is a {type(config).__name__}. Give a TrainerConfig(max_epochs=...).")
    if config.deterministic:
        fix_cublas_workspace()
    device = world.choose_device(config.device)
    config = replace(config, precision=_best_precision(device)) if config.precision == "auto" else config
    now.step = 0
    with phase("building the trainer"):
        world.join(device, config.timeout_seconds)
        settings = {name: value for name, value in asdict(config).items() if name not in _MAY_DIFFER}
        require_agreement("the TrainerConfig", settings, "Give every rank the same. Each gets its own random stream.")
        # This copy is the trainer's own, so a resume may give it the run's settings.
        config = replace(config, output_dir=on_rank("naming the folder", lambda: config.output_dir or new_run_folder()))
        strategy = _strategy_for(config.shard)(model, config, device)
        optimizers = Optimizers(optimizer, scheduler, config, strategy)
        feed = Feed("train_loader", loader, config.seed, device, training=True, resume_settings=config.resume_settings)
        on_every_rank("checking the model", lambda: _check_locally(model, optimizers, config))
        meta = MetaValues(model, device)
        failure = on_rank("init_from", lambda: _initialise(model, config, meta))
        meta.give(strategy)
        on_every_rank("checking the optimizers", lambda: strategy.check(optimizers.by_name))
        has_to_move = any(parameter.device != device for parameter in model.parameters())
        with explaining_lack_of_memory(config, lambda: True):
            strategy.prepare()
        if has_to_move:
            optimizers.move_state_to_parameters()
        require_agreement("the optimizers", optimizers.identity(), "Build the same ones on every rank.")
        optimizers.require_equal_settings()
    state = RunState(
        config,
        device,
        model,
        strategy,
        optimizers,
        feed,
        trainer,
        failed_init=SafedistError(failure) if failure else None,
    )
    if meta_tensors(model):
        # Its blocks get their values as they are sharded, and the program may use them before fit.
        with phase("building the trainer"), strategy.running(optimizers.by_name, getattr(state.average, "model", None)):
            pass
    return state


def _best_precision(device: torch.device) -> Any:
    if device.type == "cpu":
        return "fp32"
    # A GPU before Ampere only emulates bf16, and is slower in it than in fp32.
    options = {"including_emulation": False} if device.type == "cuda" else {}
    has_bf16 = getattr(torch.get_device_module(device), "is_bf16_supported", lambda: False)(**options)
    return "bf16" if has_bf16 else "fp16"


def _strategy_for(shard: str) -> type[Strategy]:
    if world.size() == 1:
        return Strategy
    if shard != "model":
        return Zero1 if shard == "optimizer" else Replicated
    # FSDP2 takes a second to import.
    from safedist._parallel.fsdp import FullySharded

    return FullySharded


def _check_locally(model: nn.Module, optimizers: Optimizers, config: TrainerConfig) -> None:
    if not isinstance(model, nn.Module):
        raise SafedistError(f"model is a {type(model).__name__}. Give a torch.nn.Module; put several in a ModuleDict.")
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise SafedistError("the model is already wrapped for data parallelism. Give the bare module, model.module.")
    refuse_foreign_tensors(optimizers, model)
    if world.rank() == 0:
        check_installed(config.trackers)


def _initialise(model: nn.Module, config: TrainerConfig, meta: MetaValues) -> str | None:
    """Returns why it could not, if the run has a checkpoint to resume from and so may not need to."""
    try:
        initialise_from(model, None if config.init_from is None else Path(config.init_from), meta)
    except SafedistError as error:
        if not list_checkpoints(Path(config.output_dir or "", "checkpoints")):
            raise
        return str(error)
    return None


def planned_steps(state: RunState) -> int | None:
    config, batches = state.config, state.feed.batches_per_epoch()
    by_epochs = batches and config.max_epochs and math.ceil(batches / config.accumulation_steps) * config.max_epochs
    return min(filter(None, (config.max_steps, by_epochs)), default=None)
