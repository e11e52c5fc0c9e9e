"""Noticing that the ranks' weights have come apart."""

import torch
from torch import nn

from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.communication import require_agreement
from safedist._runtime.fingerprints import tensor_fingerprint

STEPS_BETWEEN_CHECKS = 100


def refuse_drift(model: nn.Module) -> None:
    parameters = dict(model.named_parameters())
    if world.size() == 1 or not parameters:
        return
    with phase("comparing the ranks' weights"):
        prints = torch.stack([tensor_fingerprint(parameter) for parameter in parameters.values()]).tolist()
        require_agreement(
            f"the weights at step {now.step}: they have drifted apart",
            {name: f"fingerprint {value % 2**64:016x}" for name, value in zip(parameters, prints, strict=True)},
            "Something changed them on some ranks only, or from a rank's own samples. Change weights only through "
            "optimize, or alike on every rank. An Embedding with max_norm does this too.",
        )
