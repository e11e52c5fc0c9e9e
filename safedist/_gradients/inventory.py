"""One quick walk over a model. Freezing, replacing and adding are all allowed, so every step takes a fresh one."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.parameters: list[nn.Parameter] = []
        self.buffers: list[tuple[dict[str, Any], str, Tensor]] = []
        self.batch_norms: list[_BatchNorm] = []
        # Module.parameters() and its like build names on the way, and take several times as long.
        modules: list[Any] = [model]
        seen = {id(model), id(None)}
        for module in modules:
            for child in module._modules.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
            if module._parameters:
                self.parameters += [value for value in module._parameters.values() if value is not None]
            if buffers := module._buffers:
                self.buffers += [(buffers, name, value) for name, value in buffers.items() if value is not None]
                if isinstance(module, _BatchNorm):
                    self.batch_norms.append(module)
