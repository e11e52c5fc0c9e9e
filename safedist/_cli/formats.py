"""The kinds of file that `export` writes. The command checks this before torch is imported."""

import os
from importlib.util import find_spec
from pathlib import Path

from safedist._wording import listing
from safedist.errors import SafedistError

_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def require_format(out: Path) -> None:
    if out.suffix not in (".pt2", ".onnx") or os.path.isdir(out):
        raise SafedistError(f"cannot export to {out}. Give the name of a file that ends in .pt2 or .onnx.")
    if out.suffix == ".onnx" and (absent := [name for name in _ONNX_PACKAGES if not find_spec(name)]):
        raise SafedistError(f"ONNX needs {listing(absent)}. Run: pip install 'safedist[onnx]'")
