"""What the server that forks every rank imports, once. Each rank would otherwise spend seconds on the same."""

import gc
import importlib
import pkgutil

_LIBRARIES = ["torch._dynamo", "torch.distributed.run", "hypothesis.strategies", "pytest", "timm", "torchmetrics"]

gc.disable()
try:
    for name in _LIBRARIES:
        importlib.import_module(name)
    for module in pkgutil.walk_packages(importlib.import_module("safedist").__path__, "safedist."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
finally:
    # A collection in a rank would write to each of these objects, and so copy all the memory that it shares.
    gc.freeze()
    gc.enable()
