"""Telling ranks that wait for each other in a cycle from ranks that wait for a slow one."""

import json
import linecache
import time
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from safedist._compat import all_groups, operations_entered
from safedist._runtime.activity import now

_SECONDS_TO_TELL = 3.0
_SECONDS_BETWEEN_LOOKS = 0.5
_COLLECTIVES = str(Path(dist.__file__).with_name("distributed_c10d.py"))
_PAIRS = {"send": "recv", "recv": "send"}


class Wait(NamedTuple):
    """What one rank is blocked in."""

    entered: dict[str, int]
    """How many collectives it has entered on each of its groups."""
    group: str | None
    """None for a handle's `wait()`, which does not show its group."""
    number: int
    operation: str
    is_own: bool = False
    peer: int | None = None
    """Of a send or a receive."""
    members: dict[str, list[int]] = {}  # noqa: RUF012
    """Of each group that has only some of the ranks."""


def current_wait(frame: FrameType | None) -> Wait | None:
    if own := now.unfinished(is_awaited=True):
        return _wait_in(own.group, own.operation)._replace(number=own.number, is_own=True)
    if frame is None or "wait" not in frame.f_code.co_names:
        return None
    code = frame.f_code
    # A wait with a timeout of its own ends by itself.
    if ".wait()" not in linecache.getline(code.co_filename, frame.f_lineno or 0):
        return None
    arguments = frame.f_locals if code.co_filename == _COLLECTIVES else {}
    if "group" not in arguments:
        return _wait_in(None, "wait")
    group: Any = arguments["group"] or dist.group.WORLD
    # The forms of all_gather, and those of reduce_scatter, are one operation to a back end.
    wait = _wait_in(group.group_name, "_".join(code.co_name.strip("_").split("_")[:2]))
    if code.co_name not in _PAIRS:
        return wait
    side = "dst" if code.co_name == "send" else "src"
    in_group = arguments.get(f"group_{side}")
    return wait._replace(peer=arguments.get(side) if in_group is None else dist.get_global_rank(group, in_group))


def _wait_in(name: str | None, operation: str) -> Wait:
    groups = all_groups()
    entered = {group.group_name: operations_entered(group) for group in groups} | now.collectives_entered
    partial = [group for group in groups if group.size() < dist.get_world_size()]
    members = {str(group.group_name): dist.get_process_group_ranks(group) for group in partial}
    return Wait(entered, name, entered.get(name or "", 0), operation, members=members)


def deadlocked(waits: Mapping[int, Wait], size: int) -> set[int]:
    """The ranks that can never go on: each awaits something that another of them has not entered."""
    needs = {rank: _needs(rank, waits, size) for rank in waits}
    stuck = set(waits)
    while free := {rank for rank in stuck if not needs[rank] or not all(ranks & stuck for ranks in needs[rank])}:
        stuck -= free
    return stuck


def _needs(rank: int, waits: Mapping[int, Wait], size: int) -> list[set[int]]:
    """For each collective that the rank may be waiting for, the ranks that have not entered it."""
    wait = waits[rank]
    if wait.operation in _PAIRS:
        other = None if wait.peer is None else waits.get(wait.peer)
        if wait.peer is None or other is None or other.group is None:
            return []
        return [] if other.operation == _PAIRS[wait.operation] and other.peer in (rank, None) else [{wait.peer}]
    needs = []
    for group in wait.entered if wait.group is None else [wait.group]:
        members = wait.members.get(group, range(size))
        if not wait.is_own and any(member not in waits for member in members):
            # gloo counts sends and receives too, so the counts are no proof while a member may only be slow.
            return []
        if absent := {member for member in members if member in waits and _is_absent(waits[member], wait, group)}:
            needs.append(absent)
    return needs


def _is_absent(other: Wait, wait: Wait, group: str) -> bool:
    number = wait.number if group == wait.group else wait.entered[group]
    is_in_its_place = group == wait.group == other.group and other.number == number
    return other.entered.get(group, 0) < number or (is_in_its_place and other.operation != wait.operation)


class DeadlockFinder:
    """A rank that has been blocked for some seconds tells the store. The last one to do so reads what all have told."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank = store, rank
        self._keys = [f"wait/{number}" for number in range(size)]
        self._wait: Wait | None = None
        self._next_look = 0.0
        self._turn: int | None = None
        self._seen: list[bytes] | None = None
        store.set(self._keys[rank], "")

    @property
    def is_waiting(self) -> bool:
        return self._turn is not None

    def look(self, frame: FrameType | None) -> set[int]:
        """The ranks that are known to be deadlocked. It is called several times a second, and never blocks."""
        try:
            wait = current_wait(frame)
        except (RuntimeError, ValueError, KeyError, AttributeError):  # The main thread is making or ending a group.
            wait = None
        if wait != self._wait:
            if self._turn is not None:
                self._store.set(self._keys[self._rank], "")
            self._wait, self._turn, self._seen = wait, None, None
            self._next_look = time.monotonic() + _SECONDS_TO_TELL
        if wait is None or time.monotonic() < self._next_look:
            return set()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if self._turn is None:
            self._store.set(self._keys[self._rank], json.dumps(wait))
            self._turn = self._store.add("waits", 1)
            return set()
        if self._store.add("waits", 0) != self._turn or not self._store.check(self._keys):
            self._next_look = float("inf")
            return set()
        before, self._seen = self._seen, self._store.multi_get(self._keys)
        if before is None:
            return set()
        self._next_look = float("inf")
        # What a rank has told may be out of date by a moment, so only what stands twice counts.
        lasting = {rank: told for rank, told in enumerate(self._seen) if told and told == before[rank]}
        return deadlocked({rank: Wait(*json.loads(told)) for rank, told in lasting.items()}, len(self._keys))
