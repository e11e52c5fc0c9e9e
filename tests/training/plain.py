"""The loop that a PyTorch user would write for one process. It imports nothing from safedist."""

import torch
from torch.utils.data import default_collate


def windows(dataset, batch_size, accumulation=1):
    samples = list(dataset) if isinstance(dataset, torch.utils.data.IterableDataset) else dataset
    indices = range(len(samples))
    batches = [[samples[i] for i in indices[start : start + batch_size]] for start in indices[::batch_size]]
    return [batches[start : start + accumulation] for start in range(0, len(batches), accumulation)]


def train(
    model, optimizer, dataset, loss_fn, *, batch_size, steps, accumulation=1, scheduler=None, clip=None, before=None
):
    """Each update is that of one batch that holds its whole window. `loss_fn` returns a scalar, or None."""
    epoch = windows(dataset, batch_size, accumulation)
    for step in range(steps):
        if before:
            before(model, step)
        batch = default_collate([sample for batch in epoch[step % len(epoch)] for sample in batch])
        optimizer.zero_grad()
        loss = loss_fn(model, batch, step)
        if loss is None:
            continue
        if loss.requires_grad:
            loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()
