"""What the trainers of all tasks share: weights for the loss terms, and cuDNN's choice of kernels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field

from safedist import Mean, SafedistError
from safedist.tasks._predicting import PredictingTrainer

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TaskTrainer(PredictingTrainer):
    """`loss_weights` gives a factor for each named term, or for a group of terms, also for those that a subclass adds.

    With `cudnn_benchmark`, cuDNN times its kernels and takes the fastest, unless the run is `deterministic`.
    """

    def __init__(
        self, *args: Any, loss_weights: dict[str, Weight] | None = None, cudnn_benchmark: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.loss_weights, self.cudnn_benchmark = dict(loss_weights or {}), cudnn_benchmark
        if self.loss_weights:
            # On the instance, so that it runs around a subclass's method too.
            self.compute_loss = self._weighted_loss  # type: ignore[method-assign]

    def fit(self, resume: str | Path | None = None) -> dict[str, float]:
        # Only in training: `predict` may meet a new size in every picture, and each would be timed anew.
        before = torch.backends.cudnn.benchmark
        if self.cudnn_benchmark and not self.config.deterministic:
            torch.backends.cudnn.benchmark = True
        try:
            return super().fit(resume)
        finally:
            torch.backends.cudnn.benchmark = before

    def _weighted_loss(self, batch: Any) -> Any:
        losses = type(self).compute_loss(self, batch)
        names: list[str] = []
        weighted = _weighted(losses if isinstance(losses, Mapping) else {"loss": losses}, self.loss_weights, names)
        if unknown := [name for name in self.loss_weights if name not in names]:
            raise SafedistError(f"trainer.loss_weights has {unknown[0]}, but the loss's terms are {', '.join(names)}.")
        return weighted


def _weighted(
    terms: Mapping[str, Any], weights: dict[str, float], names: list[str], prefix: str = "", outer: float = 1.0
) -> dict[str, Any]:
    """The terms times their weights and those of their groups. Adds each name that it meets to `names`."""
    result: dict[str, Any] = {}
    for key, term in terms.items():
        name = f"{prefix}{key}"
        names.append(name)
        factor = outer * weights.get(name, 1.0)
        if isinstance(term, Mapping):
            result[key] = _weighted(term, weights, names, f"{name}/", factor)
        elif term is None or factor == 1:
            result[key] = term
        else:
            result[key] = Mean(factor * term.total, term.count) if isinstance(term, Mean) else factor * term
    return result
