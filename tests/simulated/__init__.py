"""A simulated accelerator, `sim`, and its back end, `simccl`. The fixture `simulated_pools` gives ranks that have them.

`torch.accelerator.current_accelerator()` finds the device, and `get_default_backend_for_device` its back end.
`device.counting()` counts waits, operators and collectives, and `device.memory.limit` makes memory run out.

It cannot show:
- time, overlap, races between streams or a forgotten `wait()`, since everything finishes at once;
- CUDA's numerics, random generator, workspaces and fragmentation;
- autocast beyond linear layers, 2-D convolutions and `matmul`;
- `torch.compile`, pinned memory, or branches on `device.type == "cuda"`;
- `torch.accelerator`'s `synchronize` and memory statistics, which raise;
- collectives beyond all-reduce, all-gather, reduce-scatter, broadcast and barrier.

Its rules model CUDA and NCCL, and have not been checked on a GPU. It uses private interfaces of torch 2.14.
"""
