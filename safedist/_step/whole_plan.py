"""Whether a run takes the whole batch, and which calls it then shares out. Checkpoints keep this."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safedist._runtime import world
from safedist.config import TrainerConfig


class Rule(NamedTuple):
    """Says how one kind of call of a module is shared out."""

    axis: int
    """That of the rows in its arguments."""
    joins: tuple[int | None, ...]
    """For each tensor of its result, the axis of the rows, or None if every rank has all of it."""


@dataclass
class Rules:
    """Those of one optimizer's loss."""

    calls: dict[str, dict[str, Rule | None]] = field(default_factory=dict)
    """By the name of a module and the signature of a call. None marks a call that mixes its rows."""
    kept_whole: list[str] = field(default_factory=list)
    """The modules that seemed to work row by row, but with which the loss was not one process's."""
    gathers: bool = True
    """Whether the loss may call `all_gather` or `all_sum`."""

    def keep_whole(self, names: list[str]) -> None:
        self.kept_whole += names
        self.calls = {name: own for name, own in self.calls.items() if name not in names}


class WholePlan:
    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        self.cause: str | None = None
        """A clause that says what has made the run go over to the whole batch, if anything has."""
        self.rules: dict[str | None, Rules] = {}

    @property
    def is_on(self) -> bool:
        config = self._config
        is_wanted = config.whole_batch or (self.cause is not None and config.split_check == "cure")
        return is_wanted and (world.size() > 1 or config.micro_batch_size is not None)

    def refusal(self, reason: str, cure: str) -> str:
        opening = f"{self.cause}, and needs the whole batch" if self.cause else "whole_batch is set"
        return (
            f"{opening}, but {reason}.\nThe cure by hand is to {cure}. To train all the same, set split_check='warn'."
        )

    def state_dict(self) -> dict[str, Any]:
        rules = []
        for optimizer, own in self.rules.items():
            calls = [
                (name, key, rule and tuple(rule)) for name, kinds in own.calls.items() for key, rule in kinds.items()
            ]
            rules.append((optimizer, calls, list(own.kept_whole), own.gathers))
        return {"cause": self.cause, "rules": rules}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.cause, self.rules = state["cause"] if state else None, {}
        for optimizer, calls, kept_whole, gathers in state["rules"] if state else ():
            own = self.rules[optimizer] = Rules({}, list(kept_whole), gathers)
            for name, signature, rule in calls:
                own.calls.setdefault(name, {})[signature] = rule and Rule(rule[0], tuple(rule[1]))
