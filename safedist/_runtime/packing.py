"""Objects as tensors of bytes, to travel between ranks."""

import io
import pickle
from typing import Any

import torch


def pack(value: Any) -> torch.Tensor:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def unpack(packed: torch.Tensor) -> Any:
    return pickle.loads(packed.numpy().data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return NotImplemented
        # A tensor's own pickle holds the whole storage behind a view, and names the sender's device.
        # The strides must survive: a fused optimizer assumes that its state has those of the parameter.
        dense = value.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _rebuild_tensor, (raw, value.dtype, tuple(value.shape), dense.stride())


def _rebuild_tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).as_strided(shape, strides) if raw.size else torch.empty(shape, dtype=dtype)
