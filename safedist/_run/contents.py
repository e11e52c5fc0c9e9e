"""Taking a checkpoint from the parts of a run, and giving it back to them at any number of ranks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.sources import in_memory, open_source, resolve
from safedist._checkpoint.values import fetched, mapped, revive, saveable
from safedist._checkpoint.weights import classes_of, load_exactly, misfits, renamed, split_state
from safedist._compat import is_sharded
from safedist._parallel.strategy import held_by
from safedist._run.settings import settings_of
from safedist._run.state import RunState
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects, is_equal_everywhere, on_every_rank, on_rank
from safedist._runtime.failures import PeerLostError
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import CPU
from safedist.errors import SafedistError

# These are kept for each rank, where the ranks differ. At another number of ranks, all get rank 0's.
_MAY_DIFFER = ("arguments", "changes", "buffers", "tracked", "own", "data", "random")
# Or, for these, nothing.
_OF_ONE_RANK = ("buffers", "random")


class UnsaveableError(SafedistError):
    """Every rank raises it if the state of one cannot be saved."""


def saveable_parts(state: RunState) -> dict[str, Any]:
    names = {"own": "state_dict()"}
    parts = {name: saveable(part.state_dict(), names.get(name, name)) for name, part in state.parts().items()}
    parts |= {"identity": state.identity(), "first_identity": state.first_identity}
    parts |= {"settings": settings_of(state.config), "classes": classes_of(state.model)}
    parts |= {"arguments": state.changes.arguments()}
    return parts | {"model": saveable(split_state(state.model)[1], "model.state_dict()")}


def capture(
    state: RunState, score: float | None, is_early: bool, take_shares: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> Checkpoint:
    """Every rank calls this. The tensors are the live ones."""
    try:
        parts = on_every_rank("saving the state", lambda: saveable_parts(state))
    except PeerLostError:
        raise
    except SafedistError as error:
        raise UnsaveableError(str(error)) from None
    parts = take_shares(parts)
    ranks: list[dict[str, Any]] = [{} for _ in range(world.size())]
    for name in _MAY_DIFFER:
        value = parts.pop(name) if name in _OF_ONE_RANK else parts[name]
        # Most are the same everywhere, and may be as large as the model.
        if name == "random" or (world.size() > 1 and not is_equal_everywhere(name, fingerprint(value))):
            for entry, theirs in zip(ranks, gather_objects(name, value), strict=True):
                entry[name] = theirs
    return Checkpoint(state.progress.step, score, split_state(state.model)[0], parts | {"ranks": ranks}, None, is_early)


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
        for table in (each.get("state", {}) for each in (own, *optimizers["inner"].get(name, {}).values())):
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
    checkpoint = checkpoint._replace(weights=renamed(checkpoint.weights, state.model))
    if state.strategy.divides_state:
        checkpoint = _own_share(state, checkpoint)
    ranks = checkpoint.state["ranks"]
    saved = checkpoint.state | (ranks[world.rank()] if len(ranks) == world.size() else {})
    saved = {name: revive(value, state.device) for name, value in saved.items() if name != "ranks"}
    # A buffer may have grown, and its weights then fit only afterwards.
    state.changes.load_state_dict(saved.get("changes"))
    if not misfits(state.model, checkpoint.weights)[1]:
        # The run may have added parameter groups, or taken another loader, and can do so again as it is loaded.
        here, first = state.identity(), saved["first_identity"]
        as_at_first = {name: value for name, value in first.items() if here.get(name) == value}
        _refuse_other_run(saved["identity"] | as_at_first, here, source)
        _refuse_other_classes(saved["classes"], classes_of(state.model), source)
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


def load_run(state: RunState, run: Path, which: str | None, ema: bool) -> None:
    """For `eval`, `predict` and `export`: the last weights, those of the `best` checkpoint, or those at a path."""
    source = run if which is None else resolve(which, run, state.config)
    checkpoint = in_memory(open_source(source))
    _load_scored(state, checkpoint, source, is_same_program=True)
    if ema:
        if not state.average or not checkpoint.state.get("ema"):
            raise SafedistError(f"{source} has no averaged weights. Train with run.ema_decay set, or leave --ema out.")
        state.average.swap()
        state.average.set_decay(None)


def load_weights(state: RunState, source: str | Path) -> None:
    """Rank 0 reads, since the others may not see the disk."""

    def read() -> tuple[Checkpoint, Path]:
        path = resolve(source, Path(state.config.output_dir or ""), state.config)
        return in_memory(open_source(path)), path

    with phase("loading weights"):
        _load_scored(state, *on_rank("the weights", read), is_same_program=source == "best")


def scored_fingerprint(state: RunState) -> int:
    """It covers all that `_load_scored` brings back."""
    parts = [part for name, part in state.parts().items() if name in ("changes", "ema", "tracked", "own")]
    return fingerprint([own.state_dict() for own in (state.model, *parts)])


def _load_scored(state: RunState, checkpoint: Checkpoint, source: Path, *, is_same_program: bool) -> None:
    """Loads all that a score may depend on, and nothing that only training needs."""
    saved = {name: revive(checkpoint.state.get(name), state.device) for name in ("changes", "model", "tracked", "own")}
    if is_same_program:
        state.changes.load_state_dict([own for own in saved["changes"] or () if own[0][0] not in ("mode", "trained")])
    load_exactly(state.model, checkpoint.weights, saved["model"], source)
    state.failed_init = None
    if state.average:
        state.average.load_state_dict(revive(checkpoint.state.get("ema"), CPU))
    if checkpoint.folder:
        state.tracked.load_state_dict(saved["tracked"])
        here, own = state.own.state_dict(), saved["own"]
        # Another kind of trainer, such as one that only scores, has a state of another kind.
        is_alike = isinstance(here, dict) and isinstance(own, dict) and here.keys() == own.keys()
        if (is_same_program or is_alike) and not (is_alike and fingerprint(here) == fingerprint(own)):
            state.own.load_state_dict(own)


def _refuse_other_classes(saved: dict[str, list[str]], here: dict[str, list[str]], source: str) -> None:
    for path in saved.keys() & here.keys():
        for place, (old, new) in enumerate(zip(saved[path], here[path], strict=False)):
            if old != new:
                raise SafedistError(
                    f"{source} has other classes: class {place} is {old!r} there, and {new!r} here.\n"
                    "Resume with that run's data. A new run with init_from matches the classes by their names."
                )


def _refuse_other_run(saved: dict[str, Any], here: dict[str, Any], source: str, hint: str = "") -> None:
    if changed := [name for name in saved | here if saved.get(name) != here.get(name)]:
        lines = [f"  {name}: saved {saved.get(name)}, here {here.get(name)}" for name in changed]
        cure = f"Resume with the settings of that run.{hint} To start a new run from its weights, use init_from."
        raise SafedistError("\n".join([f"{source} belongs to a run with other data or settings.", *lines, cure]))
