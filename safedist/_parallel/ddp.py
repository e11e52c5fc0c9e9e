"""Every rank holds the whole model, which is never wrapped, and the ranks sum their gradients."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from safedist._compat import Inventory
from safedist._parallel.buckets import BucketReducer
from safedist._parallel.sparse import SparseReducer, sparse_weights
from safedist._parallel.strategy import Reducer, Strategy
from safedist._parallel.sync_batch_norm import GlobalBatchNorm
from safedist._runtime.communication import copy_from_first_rank, require_agreement
from safedist._wording import listing
from safedist.errors import SafedistError


class Replicated(Strategy):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._batch_norm = GlobalBatchNorm(self._model)

    def prepare(self) -> None:
        super().prepare()
        model = self._model
        tensors = dict(sorted((*model.named_parameters(), *model.named_buffers()), key=lambda entry: entry[0]))
        # A lazy module gets its weights, and rank 0's values, before the first update.
        tensors = {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}
        require_agreement(
            "the model's shape",
            {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()},
            "Every rank must build the same model. Look for a size that depends on the rank, or on its own data.",
        )
        if synced := [name for name, module in model.named_modules() if isinstance(module, nn.SyncBatchNorm)]:
            raise SafedistError(
                f"the model has nn.SyncBatchNorm in {listing(synced, most=3)}.\n"
                "Remove convert_sync_batchnorm: safedist takes ordinary batch norm over the global batch."
            )
        copy_from_first_rank([tensor for tensor in tensors.values() if tensor.layout == torch.strided], self._device)

    @contextmanager
    def stepping(self, inventory: Inventory) -> Iterator[None]:
        batch_norm = self._batch_norm.installed(inventory) if self._config.batch_norm == "sync" else nullcontext()
        with batch_norm, super().stepping(inventory):
            yield

    def reducer(self, parameters: list[nn.Parameter], idle: frozenset[Tensor]) -> Reducer:
        tables = sparse_weights(self._model)
        dense, sparse = [p for p in parameters if p not in tables], [p for p in parameters if p in tables]
        reducer = BucketReducer(dense, idle, self.surprises) if dense else Reducer([])
        return SparseReducer(reducer, sparse) if sparse else reducer
