"""Refusing tensors that an optimizer holds and the model does not, since they would get no gradient."""

from torch import Tensor, nn

from safedist._gradients.optimizers import Optimizers
from safedist._wording import counted, listing
from safedist.errors import SafedistError


def refuse_strangers(optimizers: Optimizers, model: nn.Module) -> None:
    own = {id(parameter) for parameter in model.parameters()}
    for name, optimizer in optimizers.by_name.items():
        strangers = [
            (index, tensor)
            for index, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
            if id(tensor) not in own
        ]
        if strangers:
            who = "the optimizer" if len(optimizers.by_name) == 1 else f"the optimizer {name}"
            places = listing((f"group {index}, shape {list(tensor.shape)}" for index, tensor in strangers), most=3)
            verb = "is not a parameter" if len(strangers) == 1 else "are not parameters"
            raise SafedistError(
                f"{who} holds {counted(len(strangers), 'tensor')} that {verb} of the model ({places}).\n"
                + _explain(optimizers, strangers[0][1], model)
            )


def _explain(optimizers: Optimizers, tensor: Tensor, model: nn.Module) -> str:
    memory = tensor.untyped_storage().data_ptr()
    sharing = [name for name, value in model.named_parameters() if value.untyped_storage().data_ptr() == memory]
    if sharing:
        return (
            f"It shares memory with {listing(sharing, most=1)}, so it is a flattened copy and will get no gradient."
            "\nBuild the optimizer from model.parameters(); pass fused=True for the same speed."
        )
    held = {id(value) for value in optimizers.tensors()}
    orphans = [name for name, value in model.named_parameters() if value.requires_grad and id(value) not in held]
    if orphans:
        return (
            f"No optimizer holds {listing(orphans, most=4)}, so it is a copy, or a parameter that was replaced.\n"
            "Build the optimizer from model.parameters(), after the model has its last layer."
        )
    return "Make it a parameter of the model, so that it is synchronised and saved: model.name = parameter."
