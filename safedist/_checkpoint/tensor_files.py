"""Files of named tensors, in the format of safetensors."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import deserialize, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from safedist._compat import is_sharded
from safedist._runtime.communication import bytes_of
from safedist._runtime.drafts import draft_of

_COMPLEX, _CLASSES = "safedist.complex", "safedist.classes"
Classes = dict[str, list[str]]
"""The names of the classes, by the module that has them."""
FileFacts = dict[str, int | str]


def write_weights(weights: dict[str, Tensor], path: Path, classes: Classes | None = None) -> None:
    weights = in_file_order(weights)
    stream_weights(weights, weights.values(), path, classes)


def whole_of(tensor: Tensor) -> Tensor:
    """Every rank calls this for a sharded tensor."""
    return tensor.detach().clone() if is_sharded(tensor) else tensor


def in_file_order(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the widest types first, every tensor in a file is aligned."""
    return dict(sorted(weights.items(), key=lambda entry: -entry[1].element_size()))


def stream_weights(
    weights: dict[str, Tensor], wholes: Iterable[Tensor], path: Path, classes: Classes | None = None
) -> None:
    """Writes values that come one at a time, always to the same bytes.

    safetensors' own writer needs them all at once, and puts the metadata in a random order.
    """
    # The format has no type for wide or narrow complex numbers, so those become pairs.
    paired = [name for name, value in weights.items() if value.is_complex() and value.dtype != torch.complex64]
    notes = {key: json.dumps(value) for key, value in {_COMPLEX: paired, _CLASSES: classes}.items() if value}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **notes}}
    end = 0
    for name, value in weights.items():
        dtype, shape = (
            (value.dtype.to_real(), [*value.shape, 2]) if name in paired else (value.dtype, list(value.shape))
        )
        start, end = end, end + value.numel() * value.element_size()
        header[name] = {"dtype": _name_in_a_file(dtype), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with draft_of(path) as draft:
        with draft.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for whole in wholes:
                file.write(_raw(whole))
        flush(draft)


@cache
def _name_in_a_file(dtype: torch.dtype) -> str:
    ((_, facts),) = deserialize(save({"": torch.zeros(1, dtype=dtype, device="cpu")}))
    return facts["dtype"]


def load_tensors(path: Path) -> dict[str, Tensor]:
    weights = load_file(path)
    # The file aligns tensors to 8 bytes, and torch's kernels crash on a complex128 that is not aligned to 16.
    return weights | {name: torch.view_as_complex(weights[name].clone()) for name in _note(path, _COMPLEX)}


def load_classes(path: Path) -> Classes:
    return _note(path, _CLASSES)


def _note(path: Path, key: str) -> Any:
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(key, "{}"))


def digest_of(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(_raw(tensor))
    return digest.hexdigest()[:32]


def _raw(tensor: Tensor) -> memoryview:
    return bytes_of(tensor.detach().cpu().resolve_conj().resolve_neg()).numpy().data


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def describe(path: Path) -> FileFacts:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
