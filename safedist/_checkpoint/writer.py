"""Writing checkpoints on a thread of their own."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError

from safedist._checkpoint import format
from safedist._checkpoint.folder import prune
from safedist._checkpoint.format import Checkpoint
from safedist._checkpoint.staging import Staging
from safedist._runtime.activity import phase
from safedist._runtime.notices import warn
from safedist.config import TrainerConfig
from safedist.errors import SafedistError


class Writer:
    def __init__(self, run: Path, config: TrainerConfig) -> None:
        self._run, self._config = run, config
        self._staging = Staging()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="safedist-checkpoint")
        self._pending: Future[str | None] | None = None

    def submit(self, live: Checkpoint) -> None:
        """Returns once the state is copied. It waits for the disk only if the last checkpoint is still on its way."""
        if problem := self.wait():
            warn(problem)
        weights = self._staging.copy(live.weights, "weights", contiguous=True)
        staged = live._replace(weights=weights, state=self._staging.copy(live.state, "state"))
        self._pending = self._thread.submit(self._write, staged)

    def report_failure(self) -> None:
        if self._pending and self._pending.done() and (problem := self.wait()):
            warn(problem)

    def wait(self) -> str | None:
        """What went wrong with the last checkpoint, if anything did."""
        pending, self._pending = self._pending, None
        with phase("writing a checkpoint"):
            return pending.result() if pending else None

    def close(self) -> None:
        self._thread.shutdown()
        if problem := self.wait():
            warn(problem)

    def _write(self, checkpoint: Checkpoint) -> str | None:
        try:
            format.write(checkpoint, self._run / "checkpoints")
            prune(self._run, self._config.keep_checkpoints, self._config.monitor_mode)
        except (OSError, RuntimeError, SafetensorError) as error:
            # torch.save hides the OSError of a full disk behind an error of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            cure = "" if isinstance(error, SafedistError) else " Free some space, or check the folder's permissions."
            return (
                f"the checkpoint of step {checkpoint.step} could not be written to {self._run}: {cause}\n"
                f"Earlier checkpoints are untouched.{cure}"
            )
        return None
