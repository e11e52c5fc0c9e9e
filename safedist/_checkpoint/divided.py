"""The checkpoints of a run with `shard`. A thread of every rank writes that rank's share."""

import shutil
import uuid
from functools import partial, reduce
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from safedist._checkpoint import format
from safedist._checkpoint.checkpointer import Capture, Checkpointer
from safedist._checkpoint.folder import prune
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.frozen import Frozen, frozen_averages, unfrozen, untrained_names
from safedist._checkpoint.shares import Shares, StagedShares
from safedist._checkpoint.tensor_files import FileFacts, digest_of, whole_of
from safedist._checkpoint.weights import split_state
from safedist._compat import is_sharded, local
from safedist._runtime import world
from safedist._runtime.communication import bytes_of, gather_objects, on_rank
from safedist._runtime.drafts import UNFINISHED, writing_to
from safedist._runtime.fingerprints import tensor_fingerprint
from safedist._step.program import Program
from safedist._wording import name_ranks
from safedist.errors import SafedistError


class DividedCheckpointer(Checkpointer):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._checksums: dict[str, Any] = {}
        self._known: FileFacts = {}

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
        with writing_to(self._run, "output_dir"):
            (self._run / mark).mkdir(parents=True)
        return mark

    def save(self, capture: Capture) -> None:
        # The copies are about to be used again, and so may the draft's name.
        self.report_failure(wait=True)
        model, shares = self._program.model, Shares()
        frozen = self._write_frozen(weights := split_state(model)[0])
        live = capture(partial(self._take_parts, shares, weights, frozen))
        weights, rest = _take_weights(shares, unfrozen(live.weights, frozen), model, "model"), None
        if world.rank() == 0:
            weights, state = self._staging.copy([weights, live.state], "rest")
            rest = live._replace(weights=weights, state=state)
        self._pending = self._thread.submit(self._write_shares, live.step, shares.staged(self._staging), rest, frozen)

    def _write_frozen(self, weights: dict[str, Tensor]) -> Frozen:
        """Their file has whole tensors, so the training waits for it. If it fails, the checkpoint holds them."""
        digests = self._digests(weights)
        if new := on_rank("the frozen weights", lambda: self._frozen.wanted(weights, digests)):
            path = self._frozen.path_for(new)
            # Rank 0 may have a buffer that the others lack.
            problem = self._stream({name: weights[name] for name in new if name in weights}, path)
            if not problem and world.rank() == 0:
                self._frozen.adopt(path, new)
        return on_rank("the frozen weights", lambda: self._frozen.shared(weights, digests))

    def _digests(self, weights: dict[str, Tensor]) -> FileFacts:
        """A weight is gathered for its digest only once. The ranks' checksums then tell whether it has changed."""
        names = on_rank("the untrained weights", lambda: untrained_names(weights, self._program.optimizers.tensors()))
        held = [name for name in names if world.rank() == 0 or is_sharded(weights.get(name))]
        everyones = gather_objects("the untrained weights", {name: _checksums(local(weights[name])) for name in held})
        earlier, self._checksums = self._checksums, {name: [own.get(name) for own in everyones] for name in names}
        digests: FileFacts = {}
        for name in held:
            if earlier.get(name, self._checksums[name]) == self._checksums[name]:
                digests[name] = self._known.get(name) or digest_of(whole_of(weights[name]))
        self._known = digests
        return digests

    def _take_parts(
        self, shares: Shares, weights: dict[str, Tensor], frozen: Frozen, parts: dict[str, Any]
    ) -> dict[str, Any]:
        optimizers = parts["optimizers"]
        for name in ("optimizers", "inner"):
            own = shares.take(optimizers[name], name, whole_too=True)
            optimizers[name] = reduce(_merged, gather_objects("the optimizers' state", own))
        if "ema" in parts:
            averages = parts["ema"]["tensors"]
            for name in set.intersection(*gather_objects("the average", frozen_averages(averages, weights, frozen))):
                del averages[name]
            parts["ema"]["tensors"] = _take_weights(shares, averages, self._program.model, "ema")
        return shares.take(parts, "state")

    def _write_shares(self, step: int, shares: StagedShares, rest: Checkpoint | None, frozen: Frozen) -> str | None:
        """Returns what went wrong. Rank 0 has the `rest`, and names the checkpoint only once all have written."""
        draft = format.draft_folder(self._run / "checkpoints", step)
        try:
            files = shares.write(draft)
            if rest:
                format.write_with_shares(rest, draft, files, frozen)
                prune(self._run, self._program.config)
        except (OSError, RuntimeError) as error:
            return self._failure(step, error)
        finally:
            if rest:
                shutil.rmtree(draft, ignore_errors=True)
        return None


def _checksums(shard: Tensor) -> list[int]:
    # Changes to the highest bits of two words may cancel, so the second has those bits lower down.
    return [int(tensor_fingerprint(bytes_of(shard.detach()).roll(shift))) for shift in (0, 4)]


def _take_weights(shares: Shares, tensors: dict[str, Any], model: nn.Module, name: str) -> dict[str, Any]:
    """Buffers stay, since they may differ between the ranks, and rank 0's count."""
    parameters = {key for key, _ in model.named_parameters(remove_duplicate=False)}
    return {key: shares.take(value, f"{name}/{key}", whole_too=key in parameters) for key, value in tensors.items()}


def _merged(ours: Any, theirs: Any) -> Any:
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return ours
    return {key: _merged(ours[key], theirs.get(key)) if key in ours else theirs[key] for key in ours | theirs}
