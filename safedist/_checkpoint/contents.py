"""Taking a checkpoint from the parts of a run, and giving it back to them at any number of ranks."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.values import fetched, mapped, revive, saveable
from safedist._checkpoint.weights import load_exactly, misfits, split_state
from safedist._compat import is_sharded
from safedist._parallel.strategy import held_by
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import gather_objects, is_equal_everywhere, on_every_rank
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import CPU
from safedist.errors import SafedistError

# These are kept for each rank, where the ranks differ. At another number of ranks, all get rank 0's.
_MAY_DIFFER = ("changes", "buffers", "tracked", "own", "data", "random")
# Or, for these, nothing.
_OF_ONE_RANK = ("buffers", "random")


def saveable_parts(state: RunState) -> dict[str, Any]:
    names = {"own": "state_dict()"}
    parts = {name: saveable(part.state_dict(), names.get(name, name)) for name, part in state.parts().items()}
    parts |= {"identity": state.identity(), "first_identity": state.first_identity}
    return parts | {"model": saveable(split_state(state.model)[1], "model.state_dict()")}


def capture(state: RunState, take_shares: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> Checkpoint:
    """Every rank calls this. The tensors are the live ones."""
    parts = take_shares(on_every_rank("saving the state", lambda: saveable_parts(state)))
    ranks: list[dict[str, Any]] = [{} for _ in range(world.size())]
    for name in _MAY_DIFFER:
        value = parts.pop(name) if name in _OF_ONE_RANK else parts[name]
        # Most are the same everywhere, and may be as large as the model.
        if name == "random" or (world.size() > 1 and not is_equal_everywhere(name, fingerprint(value))):
            for entry, theirs in zip(ranks, gather_objects(name, value), strict=True):
                entry[name] = theirs
    score = state.progress.monitored(state.config)
    score = score if score is not None and math.isfinite(score) else None
    return Checkpoint(state.progress.step, score, split_state(state.model)[0], parts | {"ranks": ranks})


def _own_share(state: RunState, checkpoint: Checkpoint) -> Checkpoint:
    """Without what belongs to other ranks, so that it is never read."""
    parameters, saved = dict(state.model.named_parameters(remove_duplicate=False)), dict(checkpoint.state)
    optimizers = saved["optimizers"]
    for name, own in optimizers["optimizers"].items():
        held = held_by(state.optimizers.by_name[name]) if name in state.optimizers.by_name else []
        if groups := optimizers["parameters"].get(name):
            held = [parameters.get(path) for group in groups for path in group]  # type: ignore[misc]
        numbers = [number for group in own.get("param_groups", ()) for number in group["params"]]
        by_number = {
            number: parameter for number, parameter in zip(numbers, held, strict=False) if parameter is not None
        }
        for table in (each.get("state", {}) for each in (own, *optimizers.get("inner", {}).get(name, {}).values())):
            with_state = {number: parameter for number, parameter in by_number.items() if number in table}
            owned = state.strategy.owned_among(list(with_state.values()))
            for number, parameter in with_state.items():
                if parameter not in owned:
                    del table[number]
                elif is_sharded(parameter):
                    table[number] = fetched(table[number], parameter)
    for tensors in (checkpoint.weights, saved.get("ema", {}).get("tensors", {})):
        tensors |= {
            name: fetched(tensors[name], own) for name, own in parameters.items() if name in tensors and is_sharded(own)
        }
    # The state outlives the file that it is a view of.
    saved = mapped(saved, lambda value, _: value.clone() if type(value) is Tensor else value)
    return checkpoint._replace(weights=fetched(checkpoint.weights), state=fetched(saved))


def restore(state: RunState, checkpoint: Checkpoint, source: str) -> None:
    if state.strategy.divides_state:
        checkpoint = _own_share(state, checkpoint)
    ranks = checkpoint.state["ranks"]
    saved = checkpoint.state | (ranks[world.rank()] if len(ranks) == world.size() else {})
    saved = {name: revive(value, state.device) for name, value in saved.items() if name != "ranks"}
    now.step = checkpoint.step
    # A buffer may have grown, and its weights then fit only afterwards.
    state.changes.load_state_dict(saved.get("changes"))
    if not misfits(state.model, checkpoint.weights)[1]:
        # The run may have added parameter groups, or taken another loader, and can do so again as it is loaded.
        here, first = state.identity(), saved["first_identity"]
        as_at_first = {name: value for name, value in first.items() if here.get(name) == value}
        _refuse_other_run(saved["identity"] | as_at_first, here, source)
    load_exactly(state.model, checkpoint.weights, saved["model"], source)
    names = [name for name in state.parts() if name != "changes"]
    if state.optimizer_state.lacks_parameters(saved["optimizers"]):
        # The user's load_state_dict gets the first chance to add them.
        names.remove("own")
        names.insert(names.index("optimizers"), "own")
    for name in names:
        loader = state.trainer.train_loader
        state.parts()[name].load_state_dict(saved.get(name))
        if state.trainer.train_loader is not loader:
            state.follow_loader()
    _refuse_other_run(
        saved["identity"], state.identity(), source, " If it took another loader, do so in load_state_dict."
    )
    state.first_identity = saved["first_identity"]


def restore_for_inference(state: RunState, checkpoint: Checkpoint, source: str) -> None:
    state.changes.load_state_dict(revive(checkpoint.state.get("changes"), state.device))
    load_exactly(state.model, checkpoint.weights, revive(checkpoint.state["model"], state.device), source)
    for name, part in state.parts().items():
        if name in ("ema", "tracked", "own"):
            part.load_state_dict(revive(checkpoint.state.get(name), CPU if name == "ema" else state.device))


def _refuse_other_run(saved: dict[str, Any], here: dict[str, Any], source: str, hint: str = "") -> None:
    if changed := [name for name in saved | here if saved.get(name) != here.get(name)]:
        lines = [f"  {name}: saved {saved.get(name)}, here {here.get(name)}" for name in changed]
        cure = f"Resume with the settings of that run.{hint} To start a new run from its weights, use init_from."
        raise SafedistError("\n".join([f"{source} belongs to a run with other data or settings.", *lines, cure]))
