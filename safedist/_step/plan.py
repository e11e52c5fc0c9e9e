"""What the ranks have learnt from earlier updates. It is kept in checkpoints, so that a resumed run acts alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from safedist._step.terms import Reading, TermKey

# The values of torch.amp.GradScaler, which cannot learn of an overflow that only another rank's loss had.
_FIRST_FP16_SCALE = 2.0**16
_UPDATES_BEFORE_GROWTH = 2000


@dataclass
class Plan:
    """Of the updates of one optimizer, or of all together."""

    terms: list[TermKey] = field(default_factory=list)
    """Every term that any rank has returned so far. Collectives have a slot for each."""
    counted: list[str] = field(default_factory=list)
    """The cross-entropies in which a label has been ignored."""
    has_idle_parameters: bool = False
    mixes_samples: bool = False
    """Whether the loss has been seen to call `all_gather` or `all_sum`."""
    expected_count: float = 1.0
    fp16_scale: float = _FIRST_FP16_SCALE
    updates_at_this_scale: int = 0
    skipped_in_a_row: int = 0

    @property
    def means(self) -> list[TermKey]:
        return [key for key in self.terms if key.kind == "mean"]

    @property
    def groups(self) -> list[str]:
        return sorted({key.group for key in self.terms})

    @property
    def reading(self) -> Reading:
        return Reading(self.counted)

    def count_labels(self, keys: Iterable[TermKey]) -> None:
        for key in keys:
            self.counted.append(key.name)
            self.terms.remove(key)
            self.add_terms([key._replace(kind="mean")])

    def take_terms(self, present: set[TermKey]) -> None:
        """A term that has come as another kind, as a compiled cross-entropy does after the dry run, has one slot."""
        renamed = {key.name for key in present - set(self.terms)}
        self.terms = [key for key in self.terms if key in present or key.name not in renamed]
        self.add_terms(present)

    def add_terms(self, keys: Iterable[TermKey]) -> None:
        self.terms = sorted({*self.terms, *keys})

    def adapt_scale(self, overflowed: bool) -> None:
        self.updates_at_this_scale += 1
        if overflowed or self.updates_at_this_scale == _UPDATES_BEFORE_GROWTH:
            self.fp16_scale *= 0.5 if overflowed else 2.0
            self.updates_at_this_scale = 0


class Plans(dict[str | None, Plan]):
    def state_dict(self) -> list[Any]:
        return [(name, vars(own) | {"terms": [list(key) for key in own.terms]}) for name, own in self.items()]

    def load_state_dict(self, state: list[Any]) -> None:
        self.clear()
        for name, own in state:
            self[name] = Plan(**own | {"terms": [TermKey(*key) for key in own["terms"]]})
