"""The metrics through one evaluation: updated on each rank, then merged and computed once."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from safedist._data.parts import Part
from safedist._evaluation.collecting import gather_in_order
from safedist._evaluation.directions import members
from safedist._evaluation.internals import reset, take_over
from safedist._evaluation.merging import merge
from safedist._evaluation.misuse import known_dependence, refuse_if_order_counts, watching_for_logits
from safedist._evaluation.recording import Contribution, Recording
from safedist._parallel.forward_pass import current_pass
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._runtime.randomness import seed_streams
from safedist._wording import table_by_ranks
from safedist.errors import SafedistError

MOST_SCORES = 100_000
Metrics = Mapping[str, Any] | MetricCollection


class Scoring:
    """The work of `evaluate` on one set."""

    subject = "the score"

    def __init__(
        self, metrics: Metrics, eval_step: Callable[[Any], Any], describe: Callable[[Any, Any], list[Any]] | None
    ) -> None:
        self.idle: list[str] = []
        """The metrics that no rank has updated."""
        self._eval_step, self._describe, self.is_in_turn = eval_step, describe, describe is not None
        self._members = dict(sorted(members(metrics), key=lambda member: member[0]))
        self._order = [name for name, _ in members(metrics)]
        trees = {name: take_over(member) for name, member in self._members.items()}
        # One metric may be part of several, as in {"p": p, "r": r, "f": 2 * p * r / (p + r)}.
        self._metrics = list({id(metric): metric for tree in trees.values() for metric in tree}.values())
        places = {id(metric): place for place, metric in enumerate(self._metrics)}
        self._places = {name: [places[id(metric)] for metric in tree] for name, tree in trees.items()}
        self._named = list(zip(self._names(), self._metrics, strict=True))
        self.roots = [eval_step, *self._metrics]
        habits = ((name, type(metric).__name__, known_dependence(metric)) for name, metric in self._named)
        self.known_dependence = next(
            (f"{kind} in metric {name!r} {habit}" for name, kind, habit in habits if habit), None
        )
        self._had_logits: list[set[bool]] = [set() for _ in self._metrics]

    def _names(self) -> list[str]:
        """For each metric, the name of the first member that it is part of."""
        owners = {place: name for name, places in reversed(self._places.items()) for place in places}
        return [owners[place] for place in sorted(owners)]

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Frees the metrics' states at its end."""
        with ExitStack() as stack:
            stack.callback(self._reset)
            for metric, seen in zip(self._metrics, self._had_logits, strict=True):
                stack.enter_context(watching_for_logits(metric, seen))
            yield

    def _reset(self) -> None:
        for metric in self._metrics:
            reset(metric)

    def begin(self) -> None:
        self._reset()
        self._recordings = [Recording(metric) for metric in self._metrics]
        self._merged: set[int] = set()
        self._descriptions: list[tuple[int, list[Any]]] = []

    def take(self, number: int, part: Part, call: Callable[[Callable[[Any], Any]], Any]) -> None:
        result = call(self._eval_step)
        for recording in self._recordings:
            recording.note_batch(number)
        if self._describe and current_pass().mode != "rehearsal":
            self._descriptions.append((number, self._describe(part.batch, result)))

    def outcome(self) -> dict[tuple[str, int], Any]:
        """Whole batches would not help a state that cannot be merged, so such states are left out."""
        return {
            (f"the state {state!r} of metric {name!r}", place): getattr(recording.metric, state)
            for place, ((name, _), recording) in enumerate(zip(self._named, self._recordings, strict=True))
            for state in recording.mergeable_states
        }

    def finish(self) -> tuple[dict[str, float], list[Any] | None]:
        """Returns the scores, and the items of `describe`."""
        scores = self._scores()
        self._reset()
        return scores, self._describe and [item for own in gather_in_order(self._descriptions) for item in own]

    def _scores(self) -> dict[str, float]:
        """The same numbers, or the same error, on every rank."""
        shares, self.idle = self._gather(), []
        results: dict[str, dict[str, float] | str] = {}
        for name, places in self._places.items():
            # update() may set attributes that compute() needs, so the work falls to a rank that has updated.
            updated = [sum(own[place] is not None for place in places) for own in shares]
            if not any(updated):
                self.idle.append(name)
            elif updated.index(max(updated)) == world.rank():
                results[name] = self._compute(name, shares)
        # States that outlive the reset must be whole on every rank. Whichever rank computes has named any fault.
        for place, recording in enumerate(self._recordings):
            if recording.outlives_reset:
                with suppress(Exception):
                    self._merge(place, shares)
        for others in gather_objects("the scores", results):
            results |= others
        return _joined({name: results[name] for name in self._order if name in results})

    def _gather(self) -> Sequence[list[Contribution | None]]:
        layout = ", ".join(f"{name} ({type(member).__name__})" for name, member in self._members.items())
        own = (layout, [recording.share() for recording in self._recordings], self._had_logits)
        layouts, shares, logits = zip(*gather_objects("the metrics' states", own), strict=True)
        if len(set(layouts)) > 1 or len(set(map(len, shares))) > 1:
            table = table_by_ranks([layout or "none" for layout in layouts])
            raise SafedistError(f"the ranks have different metrics.\n{table}\nBuild the same ones on every rank.")
        for (name, _), seen in zip(self._named, zip(*logits, strict=True), strict=True):
            if len(set().union(*seen)) > 1:
                self.known_dependence = (
                    f"metric {name!r} is given logits, and takes them for probabilities where all lie between 0 and 1"
                )
        return shares

    def _merge(self, place: int, shares: Sequence[Sequence[Contribution | None]]) -> None:
        updates = [share for own in shares if (share := own[place])]
        if updates and world.size() > 1 and place not in self._merged:
            merge(self._recordings[place], updates)
            self._merged.add(place)

    def _compute(self, name: str, shares: Sequence[Sequence[Contribution | None]]) -> dict[str, float] | str:
        member = self._members[name]
        try:
            for place in self._places[name]:
                self._merge(place, shares)
            # compute() may draw, as the kernel inception distance does, and each rank has a stream of its own.
            seed_streams(0, member.device)
            return flatten(name, member.compute(), bare_keys=getattr(member, "bare_keys", False))
        except SafedistError as error:
            return f"metric {name!r}: {error}"
        except Exception:
            return f"metric {name!r} could not be computed.\n{traceback.format_exc().rstrip()}"


def _joined(results: Mapping[str, dict[str, float] | str]) -> dict[str, float]:
    scores: dict[str, float] = {}
    owners: dict[str, str] = {}
    for name, result in results.items():
        if isinstance(result, str):
            raise SafedistError(result)
        for key in result:
            if owners.setdefault(key, name) != name:
                raise SafedistError(f"metrics {owners[key]!r} and {name!r} both give a score {key!r}. Rename one.")
        scores |= result
    return scores


def flatten(name: str, result: Any, *, bare_keys: bool) -> dict[str, float]:
    """A mapping gives `name/key`, or just `key` if bare, and a vector `name/0`, `name/1`."""
    path = () if bare_keys and isinstance(result, Mapping) else (name,)
    scores = dict(islice(_numbers(path, result), MOST_SCORES + 1))
    if len(scores) > MOST_SCORES:
        raise SafedistError(f"it gives more than {MOST_SCORES:,} numbers. Sum them up in compute().")
    return scores


def _numbers(path: tuple[str, ...], value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist() if value.ndim < 2 else list(value)
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers((*path, str(key)), item)
    elif isinstance(value, Real):
        yield "/".join(path), float(value)
    else:
        raise SafedistError(
            f"compute() gave a {type(value).__name__} for {'/'.join(path)!r}. "
            "Return a number, a tensor, or a mapping of those."
        )


def adopt(metrics: Metrics, device: torch.device) -> Metrics:
    """The metrics as `eval_step` sees them: on the device, and local to this rank."""
    if not isinstance(metrics, Mapping | MetricCollection):
        raise SafedistError(
            f"metrics is a {type(metrics).__name__}. Give a mapping from name to metric, such as "
            "{'accuracy': MulticlassAccuracy(10)}, or a MetricCollection."
        )
    roots = {"metrics": metrics} if isinstance(metrics, MetricCollection) else metrics
    for name, root in roots.items():
        if not isinstance(name, str):
            raise SafedistError(f"metrics has the key {name!r}. Name each metric with a string.")
        if not isinstance(root, Metric | MetricCollection):
            what = f"the class {root.__name__}" if isinstance(root, type) else f"a {type(root).__name__}"
            raise SafedistError(f"metric {name!r} is {what}. Give an instance of torchmetrics.Metric.")
        for metric in take_over(root):
            metric.to(device)
    if world.size() > 1:
        for name, member in members(metrics):
            for metric in take_over(member):
                refuse_if_order_counts(name, metric)
    return metrics if isinstance(metrics, MetricCollection) else MappingProxyType(dict(metrics))
