"""What a trainer's constructor does to bring every rank to the same start."""

import math
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import nn

from safedist._checkpoint.folder import new_run_folder
from safedist._checkpoint.weights import initialise_from
from safedist._data.feed import Feed
from safedist._gradients.optimizers import Optimizers
from safedist._gradients.replicas import refuse_unsupported, replicate
from safedist._gradients.strangers import refuse_strangers
from safedist._reporting.trackers import check_installed
from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.agreement import require_agreement
from safedist._runtime.communication import on_every_rank, on_rank
from safedist._runtime.failures import report_uncaught_errors
from safedist.config import TrainerConfig
from safedist.errors import SafedistError

# Paths may differ from one machine to the next.
_MAY_DIFFER = ("output_dir", "init_from", "trackers", "timeout_seconds")


def join_ranks(config: TrainerConfig) -> tuple[TrainerConfig, torch.device]:
    """Returns the settings with their folder filled in, and this rank's device."""
    report_uncaught_errors()
    if not isinstance(config, TrainerConfig):
        raise SafedistError(f"config is a {type(config).__name__}. Give a TrainerConfig(max_epochs=...).")
    device = world.choose_device(config.device)
    now.step = 0
    with phase("building the trainer"):
        world.join(device, config.timeout_seconds)
        settings = {name: value for name, value in asdict(config).items() if name not in _MAY_DIFFER}
        require_agreement("the TrainerConfig", settings, "Give every rank the same. Each gets its own random stream.")
        folder = on_rank("naming the run folder", lambda: config.output_dir or new_run_folder())
    return config if config.output_dir else replace(config, output_dir=folder), device


def align_ranks(
    model: nn.Module, optimizers: Optimizers, feeds: list[Feed], config: TrainerConfig, device: torch.device
) -> None:
    def check_locally() -> None:
        refuse_unsupported(model)
        refuse_strangers(optimizers, model)
        if world.rank() == 0:
            check_installed(config.trackers)
            if config.init_from is not None:
                initialise_from(model, Path(config.init_from))

    with phase("building the trainer"):
        on_every_rank("checking the model", check_locally)
        require_agreement(
            "the data",
            {name: value for feed in feeds for name, value in feed.identity().items()},
            "Every rank must build the loader that one process would use, over the whole dataset: safedist splits "
            "it. Seed any random split, and sort any list of files.",
        )
        if any(parameter.device != device for parameter in model.parameters()):
            model.to(device)
            optimizers.move_state_to_parameters()
        replicate(model.to(device), device)
        require_agreement("the optimizers", optimizers.identity(), "Build the same ones on every rank.")
    if config.compile:
        model.compile()


def planned_steps(config: TrainerConfig, feed: Feed) -> int | None:
    batches = feed.batches_per_epoch()
    by_epochs = batches and config.max_epochs and math.ceil(batches / config.accumulation_steps) * config.max_epochs
    return min(filter(None, (config.max_steps, by_epochs)), default=None)
