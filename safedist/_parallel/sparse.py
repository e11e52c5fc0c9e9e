"""Summing the gradients of sparse embeddings, which stay sparse."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from safedist._compat import gradient_hooks_held
from safedist._data.whole import gather_along
from safedist._parallel.forward_pass import current_pass
from safedist._parallel.strategy import Reducer, put_gradients, take_gradients
from safedist._runtime.communication import gather_numbers, sum_in_place


def sparse_weights(model: nn.Module) -> set[Tensor]:
    return {
        table.weight for table in model.modules() if isinstance(table, nn.Embedding | nn.EmbeddingBag) and table.sparse
    }


class SparseReducer(Reducer):
    """Another reducer takes the dense parameters."""

    def __init__(self, dense: Reducer, sparse: list[nn.Parameter]) -> None:
        super().__init__(dense.parameters + sparse)
        self._dense, self._sparse = dense, sparse

    def begin(self) -> None:
        take_gradients(self._sparse)
        self._dense.begin()

    def backward(self, terms: Iterable[Tensor], *, is_last: bool = False, retain_graph: bool = False) -> None:
        kept = take_gradients(self._sparse) if current_pass().is_placeholder else None
        with gradient_hooks_held(self._sparse):
            self._dense.backward(terms, is_last=is_last, retain_graph=retain_graph)
        if kept:
            put_gradients(self._sparse, kept)

    def start_sum(self) -> list[bool]:
        idle = self._dense.start_sum() + [parameter.grad is None for parameter in self._sparse]
        for parameter in self._sparse:
            parameter.grad = _summed(parameter)
        return idle

    def wait(self) -> list[Tensor]:
        return self._dense.wait() + [parameter.grad for parameter in self._sparse if parameter.grad is not None]

    def hand_over(self, unused: list[bool]) -> None:
        self._dense.hand_over(unused[: len(self._dense.parameters)])


def _summed(parameter: nn.Parameter) -> Tensor | None:
    gradient = parameter.grad
    own = gradient.coalesce() if gradient is not None and gradient.is_sparse else None
    facts = -1 if gradient is None else 0 if own is None else len(own.values()), gradient is not None and own is None
    lengths, are_dense = zip(*gather_numbers("a sparse gradient", *facts), strict=True)
    if any(are_dense):
        # The weight is also used as a whole, as a tied head is.
        return sum_in_place(torch.zeros_like(parameter) if gradient is None else gradient.to_dense(), "gradients")
    if max(lengths) < 0:
        return None
    rows = parameter.new_zeros(0, dtype=torch.int64) if own is None else own.indices()[0]
    values = parameter.new_zeros(0, *parameter.shape[1:]) if own is None else own.values()
    rows, values = (gather_along(part, 0, [max(length, 0) for length in lengths]) for part in (rows, values))
    return torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False).coalesce()
