"""The checkpoints of a run with `shard`. A thread of every rank writes that rank's share."""

import shutil
import uuid
from functools import partial, reduce
from pathlib import Path
from typing import Any

from torch import nn

from safedist._checkpoint import format
from safedist._checkpoint.checkpointer import Capture, Checkpointer
from safedist._checkpoint.folder import prune
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.shares import Shares, StagedShares
from safedist._checkpoint.tensor_files import in_file_order, stream_weights
from safedist._checkpoint.weights import classes_of, split_state
from safedist._compat import is_sharded
from safedist._runtime import world
from safedist._runtime.communication import broadcast_object, gather_objects, on_rank
from safedist._runtime.drafts import UNFINISHED
from safedist._wording import name_ranks
from safedist.errors import SafedistError


class DividedCheckpointer(Checkpointer):
    def begin(self, step: int, recipe: str | None, *, has_steps_left: bool) -> None:
        super().begin(step, recipe, has_steps_left=has_steps_left)
        mark = on_rank("marking the run folder", self._leave_mark)
        blind = [rank for rank, sees in enumerate(gather_objects("the mark", (self._run / mark).is_dir())) if not sees]
        if world.rank() == 0:
            (self._run / mark).rmdir()
        if blind:
            raise SafedistError(
                f"with shard, every rank writes to the run's folder, but {name_ranks(blind)} cannot see that of "
                "rank 0.\nGive an output_dir that all machines share, or set shard='none'."
            )

    def _leave_mark(self) -> Path:
        mark = Path("checkpoints", f"{UNFINISHED}{uuid.uuid4().hex}")
        try:
            (self._run / mark).mkdir(parents=True)
        except OSError as error:
            raise SafedistError(f"cannot write to {self._run}: {error.strerror}. Choose another output_dir.") from None
        return mark

    def save(self, capture: Capture) -> None:
        # The copies are about to be used again, and so may the draft's name.
        self.report_failure(wait=True)
        shares = Shares()
        live = capture(partial(self._take_parts, shares))
        weights, rest = _take_weights(shares, live.weights, self._program.model, "model"), None
        if world.rank() == 0:
            weights, state = self._staging.copy([weights, live.state], "rest")
            rest = live._replace(weights=weights, state=state)
        self._pending = self._thread.submit(self._write_shares, live.step, shares.staged(self._staging), rest)

    def _take_parts(self, shares: Shares, parts: dict[str, Any]) -> dict[str, Any]:
        optimizers = parts["optimizers"]
        for name in ("optimizers", "inner"):
            own = shares.take(optimizers[name], name, whole_too=True)
            optimizers[name] = reduce(_merged, gather_objects("the optimizers' state", own))
        if "ema" in parts:
            parts["ema"]["tensors"] = _take_weights(shares, parts["ema"]["tensors"], self._program.model, "ema")
        return shares.take(parts, "state")

    def _write_shares(self, step: int, shares: StagedShares, rest: Checkpoint | None) -> str | None:
        """Returns what went wrong. Rank 0 has the `rest`, and names the checkpoint only once all have written."""
        draft = format.draft_folder(self._run / "checkpoints", step)
        try:
            files = shares.write(draft)
            if rest:
                format.write_with_shares(rest, draft, files)
                prune(self._run, self._program.config)
        except (OSError, RuntimeError) as error:
            return self._failure(step, error)
        finally:
            if rest:
                shutil.rmtree(draft, ignore_errors=True)
        return None

    def write_weights(self, average: nn.Module | None) -> None:
        """Rank 0 gets one whole tensor at a time."""
        self.report_failure(wait=True)
        averages = {} if average is None else {format.AVERAGE: average}
        for file, model in {format.WEIGHTS: self._program.model, **averages}.items():
            weights = in_file_order(split_state(model)[0])
            wholes = (value.detach().clone() if is_sharded(value) else value for value in weights.values())
            problem = None
            try:
                if world.rank() == 0:
                    stream_weights(weights, wholes, self._run / file, classes_of(model))
            except OSError as error:
                problem = self._unwritten(error)
            # The other ranks give their shards, and need rank 0 to take them even if it has failed.
            for _ in wholes:
                pass
            if problem := broadcast_object("the weights' file", problem):
                raise SafedistError(problem)


def _take_weights(shares: Shares, tensors: dict[str, Any], model: nn.Module, name: str) -> dict[str, Any]:
    """Buffers stay, since they may differ between the ranks, and rank 0's count."""
    parameters = {key for key, _ in model.named_parameters(remove_duplicate=False)}
    return {key: shares.take(value, f"{name}/{key}", whole_too=key in parameters) for key, value in tensors.items()}


def _merged(ours: Any, theirs: Any) -> Any:
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return ours
    return {key: _merged(ours[key], theirs.get(key)) if key in ours else theirs[key] for key in ours | theirs}
