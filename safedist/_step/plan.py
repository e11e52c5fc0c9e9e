"""What an update will do, as the dry run has found it. A step only carries it out, and a surprise makes a new one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from safedist._parallel.forward_pass import Exchange
from safedist._step.scaler import Scaler
from safedist._step.terms import Reading, TermKey


@dataclass(frozen=True)
class Plan:
    """For the updates of one optimizer, or of all together. It is the same on every rank."""

    terms: tuple[TermKey, ...] = ()
    """Every term that any rank has returned so far. Messages have a slot for each."""
    counted: tuple[str, ...] = ()
    """The cross-entropies in which a label has been ignored."""
    mixes_samples: bool = False
    """Whether the loss has been seen to call `all_gather` or `all_sum`."""

    # These change only the speed, so a resumed run finds them anew.
    idle: frozenset[Tensor] = frozenset()
    """The parameters that no rank is expected to use."""
    overlaps: bool = True
    """Whether gradients may go out during backward."""
    exchanges: tuple[Exchange, ...] = ()
    is_regular: bool = False
    """Whether every rank's loss reaches every collective."""

    @property
    def means(self) -> list[TermKey]:
        return [key for key in self.terms if key.kind == "mean"]

    @property
    def groups(self) -> list[str]:
        return sorted({key.group for key in self.terms})

    @property
    def reading(self) -> Reading:
        return Reading(self.counted)

    def with_terms(self, present: set[TermKey]) -> "Plan":
        """A term that has come as another kind keeps one slot."""
        changed = {key.name for key in present - set(self.terms)}
        return replace(self, terms=tuple(sorted(present | {key for key in self.terms if key.name not in changed})))

    def counting_labels_of(self, keys: Iterable[TermKey]) -> "Plan":
        means = {key._replace(kind="mean") for key in keys}
        return replace(self.with_terms(means), counted=(*self.counted, *sorted(key.name for key in means)))

    def after_late_gradient(self) -> "Plan":
        """An idle parameter has woken. If none was idle, a gradient comes in several parts."""
        return replace(self, idle=frozenset(), overlaps=bool(self.idle))

    def resumed_as(self, saved: "Plan") -> "Plan":
        return replace(self, terms=saved.terms, counted=saved.counted, mixes_samples=saved.mixes_samples)


class Plans(dict[str | None, Plan]):
    """By optimizer, each with its scaler. Checkpoints keep them, so that a resumed run acts alike."""

    def __init__(self) -> None:
        self.scalers: dict[str | None, Scaler] = defaultdict(Scaler)

    def state_dict(self) -> list[Any]:
        return [
            (
                name,
                {"terms": list(map(list, own.terms)), "counted": list(own.counted), "mixes_samples": own.mixes_samples}
                | asdict(self.scalers[name]),
            )
            for name, own in self.items()
        ]

    def load_state_dict(self, state: list[Any]) -> None:
        self.clear()
        self.scalers.clear()
        for name, own in state:
            terms = tuple(TermKey(*key) for key in own["terms"])
            self[name] = Plan(terms, tuple(own["counted"]), own["mixes_samples"])
            self.scalers[name] = Scaler(**{key: own[key] for key in asdict(Scaler())})
