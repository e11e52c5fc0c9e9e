"""How far a run has come, and what is due there."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from safedist._wording import suggestion
from safedist.config import TrainerConfig
from safedist.errors import SafedistError


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    position: int = 0
    """Batches taken in this epoch."""
    unsettled: bool = False
    """The last step's evaluation and end of epoch are still to come. A signal does not wait for them."""
    epoch_is_over: bool = False
    stop_requested: bool = False
    scores: dict[str, float] = field(default_factory=dict)
    scored_step: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # stop() ends one call of fit. It holds over only where a signal came before that end.
        self.stop_requested &= self.unsettled

    def count_step(self, batches: int, epoch_is_over: bool) -> None:
        self.step += 1
        self.position += batches
        self.epoch_is_over, self.unsettled = epoch_is_over, True

    def settle(self) -> None:
        if self.epoch_is_over:
            self.epoch, self.position = self.epoch + 1, 0
        self.epoch_is_over = self.unsettled = False

    def is_due(self, every: int | None) -> bool:
        return self.epoch_is_over if every is None else self.step % every == 0

    def is_finished(self, config: TrainerConfig) -> bool:
        return (
            self.stop_requested
            or self.step >= (config.max_steps or math.inf)
            or self.epoch + self.epoch_is_over >= (config.max_epochs or math.inf)
            or self.evaluations_since_best >= (config.patience or math.inf)
        )

    def monitored(self, config: TrainerConfig) -> float | None:
        """The score of the weights as they are now, if they have one."""
        if config.monitor is None or self.scored_step != self.step:
            return None
        if config.monitor not in self.scores:
            raise SafedistError(
                f"monitor is {config.monitor!r}, but the evaluation has no such key. "
                + suggestion(config.monitor, self.scores)
            )
        return self.scores[config.monitor]

    def beats_best(self, score: float, mode: str | None) -> bool:
        sign = -1 if mode == "min" else 1
        return math.isfinite(score) and (self.best_score is None or sign * score > sign * self.best_score)

    def judge(self, score: float, mode: str | None) -> bool:
        """Counts an evaluation towards `patience`, and returns whether it is the best so far."""
        is_best = self.beats_best(score, mode)
        self.best_score = score if is_best else self.best_score
        self.evaluations_since_best = 0 if is_best else self.evaluations_since_best + 1
        return is_best
