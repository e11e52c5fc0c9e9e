"""Seeding, saving and restoring the global random streams of torch, NumPy and `random`."""

import hashlib
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
RandomState = dict[str, Any]
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def derive_seed(*sources: int | str) -> int:
    """A 32-bit seed. Hashing keeps seed 0 on rank 1 apart from seed 1 on rank 0."""
    return int.from_bytes(hashlib.blake2b(repr(sources).encode(), digest_size=4).digest())


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def seed_streams(seed: int, device: torch.device = CPU) -> None:
    # torch.manual_seed visits every back end, which is too slow to do for each sample.
    torch.default_generator.manual_seed(seed)
    # NumPy has the same generator as torch, and would repeat its draws from the same seed.
    np.random.seed(seed ^ 0x5BD1E995)
    random.seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def capture_streams(device: torch.device = CPU) -> RandomState:
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    return (
        state if device.type == "cpu" else state | {device.type: torch.get_device_module(device).get_rng_state(device)}
    )


def restore_streams(state: RandomState, device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["random"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def stream_marks(device: torch.device = CPU) -> dict[str, int]:
    """For each stream, a number that any draw changes."""
    state = capture_streams(device)
    _, words, *position = state.pop("numpy")
    marks = {"numpy": zlib.crc32(words) ^ hash(tuple(position)), "random": hash(state.pop("random")[1])}
    return marks | {name: zlib.crc32(value.numpy().data) for name, value in state.items()}


@contextmanager
def streams_preserved(device: torch.device = CPU) -> Iterator[None]:
    state = capture_streams(device)
    try:
        yield
    finally:
        restore_streams(state, device)


@contextmanager
def shared_stream(device: torch.device, *sources: int | str) -> Iterator[None]:
    """Every rank makes the same draws in here, and its own stream stays where it was."""
    with streams_preserved(device):
        seed_streams(derive_seed(*sources), device)
        yield


class RunStreams:
    """A rank's streams in one run. They are the global ones, which the program gets back when `fit` ends."""

    _last_seeded: tuple[object, int] = None, 0
    """Whose streams safedist last put in place, and their seed."""

    def __init__(self, seed: int, device: torch.device, rank: int, step: Callable[[], int]) -> None:
        self._seed, self._device, self._rank, self._step = seed, device, rank, step
        self._mark = object()

    def start(self) -> None:
        self._programs = stream_marks()
        seed_streams(derive_seed(self._seed, "rank", self._rank), self._device)
        self._own = capture_streams(self._device)
        RunStreams._last_seeded = self._mark, torch.initial_seed()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        programs, (owner, seed) = stream_marks(), RunStreams._last_seeded
        # A seed that the program has set since is its wish for this run.
        if owner is not self._mark and seed == torch.initial_seed():
            restore_streams(self._own, self._device)
        try:
            yield
        finally:
            self._own = capture_streams(self._device)
            # Left as they are, the streams would give every later model of the program the same weights.
            # Each follows only its own past: a program that seeds torch alone must repeat itself.
            seeds = {name: derive_seed(self._programs[name], mark, self._rank) for name, mark in programs.items()}
            seed_streams(seeds["torch"], self._device)
            np.random.seed(seeds["numpy"])
            random.seed(seeds["random"])
            RunStreams._last_seeded = None, torch.initial_seed()

    def state_dict(self) -> RandomState:
        return capture_streams(self._device)

    def load_state_dict(self, state: RandomState | None) -> None:
        """A checkpoint of another number of ranks has none for this one."""
        if state:
            restore_streams(state, self._device)
        else:
            seed_streams(derive_seed(self._seed, "rank", self._rank, self._step()), self._device)
