"""Making every rank's copy of the model the same."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from safedist._runtime import world
from safedist._runtime.agreement import require_agreement
from safedist._runtime.communication import copy_from_first_rank
from safedist._wording import listing
from safedist.errors import SafedistError


def refuse_unsupported(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise SafedistError(f"model is a {type(model).__name__}. Give a torch.nn.Module; put several in a ModuleDict.")
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise SafedistError("the model is already wrapped for data parallelism. Give the bare module, model.module.")
    if lazy := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_lazy(tensor)]:
        raise SafedistError(
            f"the model has lazy modules, so {listing(lazy, most=4)} cannot be copied between ranks.\n"
            "Run one batch through the model before you build the optimizer and the trainer."
        )
    if world.size() == 1:
        return
    if synced := [name for name, module in model.named_modules() if isinstance(module, nn.SyncBatchNorm)]:
        raise SafedistError(
            f"the model has nn.SyncBatchNorm in {listing(synced, most=3)}.\n"
            "Remove convert_sync_batchnorm: safedist takes ordinary batch norm over the global batch."
        )
    embeddings = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    if sparse := [name or "the model" for name, module in embeddings if module.sparse and module.weight.requires_grad]:
        raise SafedistError(
            f"sparse gradients, as in {listing(sparse)}, cannot be summed between ranks.\n"
            "Build the embedding with sparse=False, and use Adam in place of SparseAdam."
        )


def replicate(model: nn.Module, device: torch.device) -> None:
    tensors = dict(sorted((*model.named_parameters(), *model.named_buffers()), key=lambda entry: entry[0]))
    require_agreement(
        "the model's shape",
        {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()},
        "Every rank must build the same model. Look for a size that depends on the rank, or on its own data.",
    )
    copy_from_first_rank([tensor for tensor in tensors.values() if tensor.layout == torch.strided], device)
