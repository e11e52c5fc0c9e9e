"""Batches with several images of each of several identities, as triplet mining needs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch.utils.data import Sampler


class IdentityBatches(Sampler[list[int]]):
    """Every identity is drawn equally often, however many images it has. An epoch has as many images as the set."""

    def __init__(self, identities: Sequence[int], identities_per_batch: int, images_per_identity: int) -> None:
        self.indices: dict[int, list[int]] = defaultdict(list)
        for index, identity in enumerate(identities):
            self.indices[identity].append(index)
        self.identities_per_batch = identities_per_batch
        self.images_per_identity = images_per_identity
        self.length = max(len(identities) // (identities_per_batch * images_per_identity), 1)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[int]]:
        identities = _deal(list(self.indices), self.identities_per_batch)
        images = {identity: _deal(indices, self.images_per_identity) for identity, indices in self.indices.items()}
        # Drawn at once, so that the order does not depend on what else uses the generator during the epoch.
        return iter([[i for identity in next(identities) for i in next(images[identity])] for _ in range(self.length)])


def _deal(items: list[int], count: int) -> Iterator[list[int]]:
    """Endless hands of `count` shuffled items. A hand repeats an item only if there are too few."""
    while True:
        deck = [items[i] for i in torch.randperm(len(items)).tolist()]
        deck *= -(-count // len(deck))
        for start in range(0, len(deck) - count + 1, count):
            yield deck[start : start + count]
