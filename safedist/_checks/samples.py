"""The samples that a check runs on, and whether every rank's loader gives the same ones."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from safedist._checks.passes import Batches
from safedist._checks.split_check import Dependence
from safedist._checks.together import CannotTellError
from safedist._data.cutting import cut_out
from safedist._data.feed import Feed
from safedist._data.parts import Part
from safedist._data.reloading import Reloaded, digest_of
from safedist._data.whole import joined_parts
from safedist._runtime import world
from safedist._runtime.communication import gather_number, gather_objects
from safedist._step.program import Program
from safedist._step.rehearsal import rehearsal
from safedist._wording import counted, name_ranks

_MOST_RANKS_JOINED = 3
_MOST_SAMPLES_OF_A_LOADER = 64


@dataclass
class Sampler:
    """Loads a batch's samples again, from a copy of the dataset, and notes what is wrong with the loader."""

    program: Program
    findings: list[Dependence] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def check_loader(self, feed: Feed) -> None:
        if (part := feed.first_part_unloaded()) is not None:
            self._reload(feed, part, range(min(part.total, _MOST_SAMPLES_OF_A_LOADER)))

    def as_split(
        self, feed: Feed, parts: list[Part], focus: int, most: int | None, *, is_small: bool, is_lopsided: bool = False
    ) -> tuple[Batches, Batches, list[int]]:
        """Returns the samples as the ranks share them, the same as one batch, and the ranks that have some.

        With many ranks it takes those of `focus` and its neighbour. With `most`, it takes that many of a rank's.
        """
        makers, roots, holders = [], [], set()
        for part in parts:
            sizes = gather_number("the parts' sizes", part.samples)
            ranks = [rank for rank, size in enumerate(sizes) if size]
            if len(ranks) > (2 if most else _MOST_RANKS_JOINED):
                ranks = [rank for rank in ranks if rank >= min(focus, ranks[-2])][:2]
            first = sum(sizes[: ranks[0]])
            sizes = [size * (rank in ranks) for rank, size in enumerate(sizes)]
            if most:
                # Two micro-batches on one rank and one on another show all that more would.
                twice = ranks[0] if len(ranks) == 1 or not is_small else None
                sizes = [min(size, most * (1 + (rank == twice))) for rank, size in enumerate(sizes)]
            if is_lopsided:
                sizes[ranks[0]] = max(sizes[ranks[0]] // 4 * 2, 1)
            shared, whole, root = self._cut(feed, part, first, sizes)
            makers.append((shared, whole))
            roots.append(root)
            holders.update(ranks)
        shared_makers, whole_makers = zip(*makers, strict=True)
        return _batches(shared_makers, roots), _batches(whole_makers, roots), sorted(holders)

    def as_whole(self, feed: Feed, parts: list[Part], micro_batch: int | None) -> Batches:
        """Returns as much of each whole batch as one process can be expected to hold."""
        makers: list[Any] = []
        roots, samples = [], 0
        for part in parts:
            each = min(-(-part.total // world.size()), micro_batch or part.total)
            # Some losses take only pairs.
            total = min(part.total, 2 * max(-(-_MOST_RANKS_JOINED * each // 2), world.size()))
            reloaded = self._reload(feed, part, range(total))
            makers.append(partial(_part, part, reloaded, range(total), total, total, 0) if reloaded else part._replace)
            roots.append(reloaded.samples if reloaded else part.batch)
            samples += total if reloaded else part.total
        return _batches(makers, roots, samples)

    def _cut(self, feed: Feed, part: Part, first: int, sizes: list[int]) -> tuple[Any, Any, Any]:
        *starts, total = accumulate(sizes, initial=0)
        samples = sizes[world.rank()]
        if reloaded := self._reload(feed, part, range(first, first + total), must_collate=not feed.has_default_collate):
            # A rank without samples takes another's as its placeholder.
            holder = world.rank() if samples else next(rank for rank, size in enumerate(sizes) if size)
            rows = range(starts[holder], starts[holder] + sizes[holder])
            shared = partial(_part, part, reloaded, rows, samples, total, max(sizes))
            return shared, partial(_part, part, reloaded, range(total), total, total, 0), reloaded.samples
        own = cut_out(part, slice(0, samples)) if 0 < samples < part.samples else part
        own = own._replace(samples=samples, total=total, largest=max(sizes))
        try:
            whole = own._replace(batch=joined_parts(own), samples=total, largest=0)
        except ValueError as error:
            raise CannotTellError(f"the ranks' batches cannot be joined: {error}") from None
        return own._replace, whole._replace, [own.batch, whole.batch]

    def _reload(self, feed: Feed, part: Part, rows: range, must_collate: bool = False) -> Reloaded | None:
        """Returns the same samples on every rank, or None."""
        reloaded = None
        facts: Any = None
        try:
            with rehearsal(self.program, []):
                reloaded = feed.reload(part, rows)
            if reloaded:
                facts = reloaded.has_drawn, reloaded.repeats_draws, [digest_of([own]) for own in reloaded.samples]
        except Exception as error:
            facts = "".join(traceback.format_exception_only(error)).splitlines()[-1]
        everyones: list[Any] = gather_objects("the reloaded samples", facts)
        if problem := next((own for own in everyones if isinstance(own, str)), None):
            self.doubts.append(f"whether {feed.name} depends on the rank: a copy of its dataset failed ({problem})")
        if problem and must_collate:
            message = (
                f"{feed.name}: its collate_fn may mix the samples of a batch, and cannot be checked, since a copy of "
                f"the dataset failed ({problem}). With whole_batch=True it gets whole batches."
            )
            self.findings.append(Dependence("loader", feed.name, None, message))
        if problem or None in everyones:
            return None
        have_drawn, repeat_draws, digests = zip(*everyones, strict=True)
        differing = sum(len(set(own)) > 1 for own in zip(*digests, strict=False))
        if any(repeat_draws) and not differing and world.size() > 1:
            message = (
                f"{feed.name}: its dataset draws from a generator of its own, which starts alike on every rank. So the "
                f"{world.size()} ranks repeat each other's draws, where one process makes new ones. Draw from a global "
                "generator, which safedist seeds for each sample: `torch.rand(...)` or `np.random.rand(...)`."
            )
            self.findings.append(Dependence("loader", feed.name, None, message))
        elif differing and not any(have_drawn):
            others = name_ranks(rank for rank, own in enumerate(digests) if own != digests[0])
            message = (
                f"{feed.name}: {differing} of {counted(len(rows), 'sample')} are not the same on {others} as on rank "
                "0. Every rank must build the same dataset. Number classes with `sorted(set(names))`, sort lists "
                "of files, and seed a split: `torch.randperm(n, generator=torch.Generator().manual_seed(0))`."
            )
            self.findings.append(Dependence("loader", feed.name, differing / len(rows), message))
        return None if differing else reloaded


def _part(like: Part, reloaded: Reloaded, rows: range, samples: int, total: int, largest: int) -> Part:
    return Part(reloaded.cut(rows), samples, total, largest=largest, layout=like.layout)


def _batches(makers: Sequence[Callable[[], Part]], roots: list[Any], samples: int = 0) -> Batches:
    return Batches(lambda: [maker() for maker in makers], roots, samples)
