"""The metrics through one evaluation: updated on each rank, then merged and computed once."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from safedist._evaluation.catalogue import Metrics, members
from safedist._evaluation.misuse import UsageWatch, concerns
from safedist._evaluation.scores import flatten
from safedist._evaluation.states import Recording, Share, reset, take_over
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._wording import by_ranks
from safedist.errors import SafedistError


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
        self._watches = [UsageWatch(metric) for metric in self._metrics] if world.size() > 1 else []
        self._merged: set[int] = set()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Frees the metrics' states at its end."""
        with ExitStack() as stack:
            stack.callback(self._reset)
            for watch in self._watches:
                stack.enter_context(watch.watching())
            yield

    def _reset(self) -> None:
        for metric in self._metrics:
            reset(metric)

    def note_batch(self, number: int, samples: int) -> None:
        for recording in self._recordings:
            recording.note_batch(number)
        for watch in self._watches:
            watch.note_batch(number, samples)

    def scores(self) -> dict[str, float]:
        """The same numbers, or the same error, on every rank."""
        shares = self._gather_shares()
        self._review_usage()
        outcomes: dict[str, dict[str, float] | str] = {}
        for name, places in self._places.items():
            # update() may set attributes that compute() needs, so the work falls to a rank that has updated.
            updated = [sum(own[place] is not None for place in places) for own in shares]
            if not any(updated):
                self.concerns.append(f"eval_step never updated metric {name!r}, so it has no score.")
            elif updated.index(max(updated)) == world.rank():
                outcomes[name] = self._outcome(name, shares)
        for others in gather_objects("the scores", outcomes):
            outcomes |= others
        return _joined({name: outcomes[name] for name in self._order if name in outcomes})

    def _gather_shares(self) -> list[list[Share | None]]:
        layout = ", ".join(f"{name} ({type(member).__name__})" for name, member in self._members.items())
        own = (layout, [recording.share() for recording in self._recordings])
        layouts, shares = zip(*gather_objects("the metrics' states", own), strict=True)
        if len(set(layouts)) > 1 or len(set(map(len, shares))) > 1:
            table = "\n".join(f"  {ranks}: {text or 'none'}" for ranks, text in by_ranks(layouts))
            raise SafedistError(f"the ranks have different metrics.\n{table}\nBuild the same ones on every rank.")
        return list(shares)

    def _review_usage(self) -> None:
        by_rank = gather_objects("the use of the metrics", [watch.usage() for watch in self._watches])
        for place, usages in enumerate(zip(*by_rank, strict=True)):
            name = next(name for name, places in self._places.items() if place in places)
            self.concerns += concerns(name, self._metrics[place], usages)

    def _outcome(self, name: str, shares: Sequence[Sequence[Share | None]]) -> dict[str, float] | str:
        member = self._members[name]
        try:
            for place in self._places[name]:
                updates = [share for own in shares if (share := own[place])]
                if updates and world.size() > 1 and place not in self._merged:
                    self._recordings[place].merge(updates)
                    self._merged.add(place)
            return flatten(name, member.compute(), bare_keys=getattr(member, "bare_keys", False))
        except SafedistError as error:
            return f"metric {name!r}: {error}"
        except Exception:
            return f"metric {name!r} could not be computed.\n{traceback.format_exc().rstrip()}"


def _joined(outcomes: Mapping[str, dict[str, float] | str]) -> dict[str, float]:
    scores: dict[str, float] = {}
    owners: dict[str, str] = {}
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            raise SafedistError(outcome)
        for key in outcome:
            if owners.setdefault(key, name) != name:
                raise SafedistError(f"metrics {owners[key]!r} and {name!r} both give a score {key!r}. Rename one.")
        scores |= outcome
    return scores
