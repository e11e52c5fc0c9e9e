"""The metrics through one evaluation: updated on each rank, then merged and computed once."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import islice
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from safedist._data.parts import Part
from safedist._evaluation.divisors import Divisors
from safedist._evaluation.internals import reset, take_over
from safedist._evaluation.merging import merge
from safedist._evaluation.misuse import Usage, UsageWatch, refuse_if_batch_dependent
from safedist._evaluation.recording import Recording, Share
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._runtime.randomness import seed_streams
from safedist._wording import table_by_ranks
from safedist.errors import SafedistError

MOST_SCORES = 100_000
Metrics = Mapping[str, Any] | MetricCollection


class Tally:
    def __init__(self, metrics: Metrics) -> None:
        self.concerns: list[str] = []
        self._members = dict(sorted(members(metrics), key=lambda member: member[0]))
        self._order = [name for name, _ in members(metrics)]
        trees = {name: take_over(member) for name, member in self._members.items()}
        # One metric may be part of several, as in {"p": p, "r": r, "f": 2 * p * r / (p + r)}.
        self._metrics = list({id(metric): metric for tree in trees.values() for metric in tree}.values())
        places = {id(metric): place for place, metric in enumerate(self._metrics)}
        self._places = {name: [places[id(metric)] for metric in tree] for name, tree in trees.items()}
        self._reset()
        self._recordings = [Recording(metric) for metric in self._metrics]
        self._watches = [
            UsageWatch(*pair) for pair in zip(self._names(), self._metrics, strict=True) if world.size() > 1
        ]
        self._merged: set[int] = set()
        self._divisors: Divisors | None = None

    def _names(self) -> list[str]:
        """For each metric, the name of the first member that it is part of."""
        owners = {place: name for name, places in reversed(self._places.items()) for place in places}
        return [owners[place] for place in sorted(owners)]

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Frees the metrics' states at its end."""
        with ExitStack() as stack:
            stack.callback(self._reset)
            for watch in self._watches:
                stack.enter_context(watch.watching())
            yield

    def watching_batch(self) -> AbstractContextManager[object]:
        """Surrounds each `eval_step`."""
        self._divisors = Divisors() if any(watch.needs_divisors for watch in self._watches) else None
        return self._divisors or nullcontext()

    def _reset(self) -> None:
        for metric in self._metrics:
            reset(metric)

    def note_batch(self, number: int, part: Part) -> None:
        for recording in self._recordings:
            recording.note_batch(number)
        for watch in self._watches:
            watch.note_batch(number, part, self._divisors)

    def scores(self) -> dict[str, float]:
        """The same numbers, or the same error, on every rank."""
        shares, usages = self._gather()
        for watch, by_rank in zip(self._watches, zip(*usages, strict=True), strict=True):
            self.concerns += watch.concerns(by_rank)
        results: dict[str, dict[str, float] | str] = {}
        for name, places in self._places.items():
            # update() may set attributes that compute() needs, so the work falls to a rank that has updated.
            updated = [sum(own[place] is not None for place in places) for own in shares]
            if not any(updated):
                self.concerns.append(f"eval_step never updated metric {name!r}, so it has no score.")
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

    def _gather(self) -> tuple[Sequence[list[Share | None]], Sequence[list[Usage]]]:
        layout = ", ".join(f"{name} ({type(member).__name__})" for name, member in self._members.items())
        own = (layout, [recording.share() for recording in self._recordings], [w.usage() for w in self._watches])
        layouts, shares, usages = zip(*gather_objects("the metrics' states", own), strict=True)
        if len(set(layouts)) > 1 or len(set(map(len, shares))) > 1:
            table = table_by_ranks([layout or "none" for layout in layouts])
            raise SafedistError(f"the ranks have different metrics.\n{table}\nBuild the same ones on every rank.")
        return shares, usages

    def _merge(self, place: int, shares: Sequence[Sequence[Share | None]]) -> None:
        updates = [share for own in shares if (share := own[place])]
        if updates and world.size() > 1 and place not in self._merged:
            merge(self._recordings[place], updates)
            self._merged.add(place)

    def _compute(self, name: str, shares: Sequence[Sequence[Share | None]]) -> dict[str, float] | str:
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


def adopt(metrics: Metrics | None, device: torch.device) -> Metrics:
    """The metrics as `eval_step` sees them: on the device, and local to this rank."""
    if metrics is None:
        metrics = {}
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
                refuse_if_batch_dependent(name, metric)
    return metrics if isinstance(metrics, MetricCollection) else MappingProxyType(dict(metrics))


def members(metrics: Metrics, prefix: str = "") -> Iterator[tuple[str, Metric]]:
    """Each metric that is computed by itself. A collection stands for its members."""
    for name, metric in metrics.items():
        if isinstance(metric, MetricCollection):
            yield from members(metric, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", metric
