"""Taking a checkpoint from the parts of a run, and giving it back to them at any number of ranks."""

import math
from typing import Any

from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.values import revive, saveable
from safedist._checkpoint.weights import load_exactly, misfits, split_state
from safedist._runtime import world
from safedist._runtime.activity import now
from safedist._runtime.communication import gather_objects, is_equal_everywhere, on_every_rank
from safedist._runtime.fingerprints import fingerprint
from safedist._state import RunState
from safedist.errors import SafedistError

# These are kept for each rank, where the ranks differ. At another number of ranks, all get rank 0's.
_MAY_DIFFER = ("buffers", "own", "random")
# Or, for these, nothing.
_OF_ONE_RANK = ("buffers", "random")


def saveable_parts(state: RunState) -> dict[str, Any]:
    names = {"own": "state_dict()"}
    parts = {name: saveable(part.state_dict(), names.get(name, name)) for name, part in state.parts().items()}
    return parts | {"identity": state.identity(), "model": saveable(split_state(state.model)[1], "model.state_dict()")}


def capture(state: RunState) -> Checkpoint:
    """Every rank calls this. The tensors are the live ones."""
    parts = on_every_rank("saving the state", lambda: saveable_parts(state))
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


def restore(state: RunState, checkpoint: Checkpoint, source: str) -> None:
    ranks = checkpoint.state["ranks"]
    saved = checkpoint.state | (ranks[world.rank()] if len(ranks) == world.size() else {})
    if not misfits(state.model, checkpoint.weights)[1]:
        _refuse_other_run(saved["identity"], state.identity(), source)
    load_exactly(state.model, checkpoint.weights, revive(saved["model"], state.device), source)
    now.step = checkpoint.step
    for name, part in state.parts().items():
        part.load_state_dict(revive(saved.get(name), state.device))


def restore_for_inference(state: RunState, checkpoint: Checkpoint, source: str) -> None:
    load_exactly(state.model, checkpoint.weights, revive(checkpoint.state["model"], state.device), source)
    state.own.load_state_dict(revive(checkpoint.state["own"], state.device))


def _refuse_other_run(saved: dict[str, Any], here: dict[str, Any], source: str) -> None:
    if changed := [name for name in saved | here if saved.get(name) != here.get(name)]:
        lines = [f"  {name}: saved {saved.get(name)}, here {here.get(name)}" for name in changed]
        cure = "Resume with the settings of that run. To start a new run from its weights, use init_from."
        raise SafedistError("\n".join([f"{source} belongs to a run with other data or settings.", *lines, cure]))
