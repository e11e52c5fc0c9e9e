"""What a checkpoint holds, taken from a trainer and given back to it at any world size."""

import io
import math
import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from safedist._checkpoint.format import Checkpoint, refuse_unloadable
from safedist._checkpoint.progress import Progress
from safedist._checkpoint.staging import Staging, revive
from safedist._checkpoint.weights import load_exactly, misfits, split_state
from safedist._data.feed import Feed
from safedist._gradients.optimizers import Optimizers
from safedist._gradients.plan import Plan
from safedist._runtime import world
from safedist._runtime.communication import gather_objects, is_equal_everywhere
from safedist._runtime.fingerprints import fingerprint
from safedist._runtime.randomness import capture_streams, derive_seed, restore_streams, seed_streams
from safedist.config import TrainerConfig
from safedist.errors import SafedistError


@dataclass
class TrainingState:
    config: TrainerConfig
    device: torch.device
    model: nn.Module
    optimizers: Optimizers
    feed: Feed
    progress: Progress
    plans: dict[str | None, Plan]
    get_own_state: Callable[[], Any]
    set_own_state: Callable[[Any], None]

    def identity(self) -> dict[str, Any]:
        return {"seed": self.config.seed, **self.feed.identity(), **self.optimizers.identity()}

    def refuse_unsaveable(self) -> None:
        """Finds out before the first step, not at the first checkpoint."""
        state = [self.get_own_state(), self.optimizers.state_dict(), split_state(self.model)[1]]
        saved = io.BytesIO()
        try:
            torch.save(_without_tensors(state), saved)
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise SafedistError(
                f"the state to be saved cannot be pickled: {error}\nKeep it to tensors and plain values."
            ) from None
        saved.seek(0)
        refuse_unloadable(saved)

    def capture(self) -> Checkpoint:
        """Every rank calls this. The tensors are the live ones."""
        weights, extras = split_state(self.model)
        buffers = {name: value for name, value in self.model.named_buffers() if name in weights}
        own = self.get_own_state()
        ranks = [{"random": state} for state in gather_objects("the random states", capture_streams(self.device))]
        # These are usually the same everywhere, and may be as large as the model.
        for name, value in (("buffers", buffers), ("own", own)):
            if world.size() > 1 and not is_equal_everywhere(name, fingerprint(value)):
                for entry, theirs in zip(ranks, gather_objects(name, value), strict=True):
                    entry[name] = theirs
        score = self.progress.monitored(self.config)
        state = {
            "identity": self.identity(),
            "progress": asdict(self.progress),
            "plans": [(name, plan.state_dict()) for name, plan in self.plans.items()],
            "model_extras": extras,
            "own": own,
            "ranks": ranks,
            **self.optimizers.state_dict(),
        }
        return Checkpoint(
            self.progress.step, score if score is not None and math.isfinite(score) else None, weights, state
        )

    def restore(self, checkpoint: Checkpoint, source: str) -> None:
        state = revive(checkpoint.state)
        if not misfits(self.model, checkpoint.weights)[1]:
            self._refuse_other_run(state["identity"], source)
        load_exactly(self.model, checkpoint.weights, state["model_extras"], source)
        mine = state["ranks"][world.rank()] if len(state["ranks"]) == world.size() else {}
        for name, value in mine.get("buffers", {}).items():
            self.model.get_buffer(name).copy_(value)
        self.optimizers.load_state_dict(state)
        vars(self.progress).update(state["progress"])
        # stop() ends one call of fit. It holds over only where a signal came before that end.
        self.progress.stop_requested &= self.progress.unsettled
        self.plans.clear()
        self.plans.update({name: Plan.from_state(plan) for name, plan in state["plans"]})
        self.set_own_state(mine.get("own", state["own"]))
        if mine:
            restore_streams(mine["random"], self.device)
        else:
            seed_streams(derive_seed(self.config.seed, "rank", world.rank(), checkpoint.step), self.device)

    def restore_for_inference(self, checkpoint: Checkpoint, source: str) -> None:
        load_exactly(self.model, checkpoint.weights, revive(checkpoint.state["model_extras"]), source)
        self.set_own_state(revive(checkpoint.state["own"]))

    def _refuse_other_run(self, saved: dict[str, Any], source: str) -> None:
        here = self.identity()
        changed = [name for name in saved | here if saved.get(name) != here.get(name)]
        if changed:
            lines = [f"  {name}: saved {saved.get(name)}, here {here.get(name)}" for name in changed]
            cure = "Resume with the settings of that run. To start a new run from its weights, use init_from."
            raise SafedistError("\n".join([f"{source} belongs to a run with other data or settings.", *lines, cure]))


def _without_tensors(state: Any) -> Any:
    return Staging().copy(tree_map_only(torch.Tensor, lambda _: None, state))
