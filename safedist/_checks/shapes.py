"""Noting in every step what the ranks give their outermost modules, so that a new kind of difference gets a check."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safedist._checks.modules import modules_that_take_hooks
from safedist._compat import set_pre_hook
from safedist._data.parts import Part
from safedist._data.walking import count_samples
from safedist._parallel.forward_pass import current_pass
from safedist._runtime import world
from safedist._runtime.communication import gather_objects
from safedist._step.window import GRAPH_SLOT, SHAPE_SLOTS, Window

_MOST_MODULES, _MOST_OWNERS_OF_BUFFERS = 5, 4
_MOST_CHANGES_OF_GRAPH = 8
_LOST_ROWS = GRAPH_SLOT - 1
# torch numbers its hooks from zero.
_HOOK_KEY = -1


class ShapeWatch:
    """Each slot of `Window.shapes` stands for one argument of one module, or for its being called at all."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._slots: dict[tuple[str, int | str | None], int] = {}
        self._hooks: dict[nn.Module, Any] = {}
        self._shapes, self._latest = [0] * SHAPE_SLOTS, [0] * SHAPE_SLOTS
        self._samples, self._rows_are_samples = 1, False

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Surrounds a check, and picks the outermost modules that get a tensor which no outer one got."""
        seen, depths, depth = WeakIdKeyDictionary(), dict[tuple[str, int | str], int](), [0]

        def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            for key, value in (*enumerate(args), *kwargs.items()):
                if isinstance(value, Tensor) and value.ndim > 1 and value not in seen:
                    seen[value] = True
                    depths.setdefault((name, key), depth[0])
            depth[0] += 1

        def leave(*_: Any) -> None:
            depth[0] -= 1

        with ExitStack() as hooks:
            for name, module in modules_that_take_hooks(self._model):
                if next(module.parameters(), None) is not None:
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield
        merged = {key: value for own in gather_objects("the outermost modules", depths) for key, value in own.items()}
        for name, key in sorted(merged, key=merged.__getitem__):
            if len({name, *(own for own, kind in self._slots if kind is not None)}) <= _MOST_MODULES:
                self._watch(name, key)

    def watch_calls_of(self, names: list[str]) -> None:
        """A module that changes its buffers must run on every rank."""
        present = dict(modules_that_take_hooks(self._model))
        for name in (name for name in names if name in present):
            if sum(key is None for _, key in self._slots) < _MOST_OWNERS_OF_BUFFERS:
                self._watch(name, None)

    def _watch(self, name: str, key: int | str | None) -> None:
        if (name, key) not in self._slots and len(self._slots) < _LOST_ROWS:
            self._slots[name, key] = len(self._slots)
            places = [(kind, slot) for (own, kind), slot in self._slots.items() if own == name]
            self._hooks[self._model.get_submodule(name)] = partial(self._note, places)

    def begin(self, window: Window, *, may_lose_rows: bool) -> None:
        self._shapes, self._latest = window.shapes, [0] * SHAPE_SLOTS
        window.shapes[:], window.around_pass = self._latest, self._around_pass
        for part in window.parts if may_lose_rows else ():
            if part.samples and part.origin is not None:
                rows = count_samples(part.batch) or 0
                if self._rows_are_samples and rows < part.samples:
                    window.shapes[_LOST_ROWS] = world.rank() + 1
                self._rows_are_samples |= rows == part.samples

    @contextmanager
    def _around_pass(self, window: Window, part: Part) -> Iterator[None]:
        # A placeholder's shapes say nothing.
        hooks = dict(self._hooks) if part.total >= world.size() and current_pass().mode == "real" else {}
        self._samples = part.samples or 1
        for module, hook in hooks.items():
            set_pre_hook(module, _HOOK_KEY, hook)
        try:
            yield
        finally:
            for module in hooks:
                set_pre_hook(module, _HOOK_KEY, None)

    def _note(self, places: list[tuple[Any, int]], module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for key, slot in places:
            value = args[key] if type(key) is int and key < len(args) else kwargs.get(key)
            rows, *rest = value.shape if isinstance(value, Tensor) and value.ndim and not value.is_nested else (0,)
            # Parts of unequal sizes, and unequal numbers of micro-batches, are no difference.
            digest = hash((-rows if rows % self._samples else rows // self._samples, *rest))
            if digest != self._latest[slot]:
                self._latest[slot], self._shapes[slot] = digest, hash((self._shapes[slot], digest)) % 2**63


class GraphWatch:
    """Notices that a loss has begun to compute something else, although it has no new term."""

    def __init__(self) -> None:
        self._sizes: set[int] = set()
        self._was_steady, self._changes = True, 0

    def changed_ranks(self, shapes: list[tuple[int, ...]]) -> list[int]:
        """A graph whose size follows the data changes all the time, and that is no news."""
        ranks = [rank for rank, own in enumerate(shapes) if own[GRAPH_SLOT] not in self._sizes]
        is_first = not self._sizes
        is_news = bool(ranks) and not is_first and self._was_steady and self._changes < _MOST_CHANGES_OF_GRAPH
        for rank in ranks:
            self._sizes.add(shapes[rank][GRAPH_SLOT])
        self._was_steady = not ranks or is_first
        self._changes += is_news
        return ranks if is_news else []


def differing_slots(shapes: list[tuple[int, ...]]) -> dict[int, int]:
    """Returns the slots that differ between the ranks, each with a rank that differs from the next one."""
    if len({own[:GRAPH_SLOT] for own in shapes}) == 1:
        return {}
    pairs = enumerate(pairwise(shapes))
    return {slot: rank for rank, pair in pairs for slot in range(GRAPH_SLOT) if pair[0][slot] != pair[1][slot]}
