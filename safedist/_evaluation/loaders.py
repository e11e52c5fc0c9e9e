"""The user's loader, changed so that it loses no sample."""

import copy
from collections.abc import Sized
from typing import Any, cast

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from safedist.errors import SafedistError


def with_every_sample(loader: Any, name: str, *, in_order: bool) -> Any:
    """Returns a copy that drops no batch and, if it is to be in order, does not shuffle. A user's own sampler stays."""
    if not isinstance(loader, DataLoader):
        return loader
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    drops = loader.drop_last or getattr(batches, "drop_last", False) is True
    shuffles = in_order and RandomSampler in (type(sampler), type(loader.sampler))
    if not (drops or shuffles):
        return loader
    has_own_iterator = type(loader).__iter__ is not DataLoader.__iter__
    if has_own_iterator and type(batches) not in (BatchSampler, type(None)):
        raise SafedistError(
            f"{name} is a {type(loader).__name__} that {'drops its last batch' if drops else 'shuffles'}, and makes "
            f"its batches in a way of its own.\nBuild it with {'drop_last' if drops else 'shuffle'}=False."
        )
    if shuffles and not isinstance(loader.dataset, IterableDataset):
        sampler = SequentialSampler(cast(Sized, loader.dataset))
    if batches is not None:
        batches = copy.copy(batches)
        vars(batches).update(drop_last=False, **{"sampler": sampler} if shuffles else {})
    # A DataLoader forbids setting these, and a subclass's constructor may take any arguments.
    twin = copy.copy(loader)
    vars(twin).update(sampler=sampler, batch_sampler=batches, drop_last=False)
    if has_own_iterator:
        # Its living workers would go on in the old order.
        vars(twin).update(persistent_workers=False)
    return twin
