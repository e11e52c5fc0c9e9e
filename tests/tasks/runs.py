"""Training a task: from its recipe, or beside a plain loop."""

import copy
import warnings

import torch
from torch.utils.data import DataLoader

from safedist import TrainerConfig
from safedist._cli.recipe.loading import load_recipe
from safedist.errors import SafedistWarning
from tests.commands import build_trainer
from tests.training.cases import collected_warnings


def build(recipe, root, *overrides):
    return build_trainer(load_recipe(recipe, [f"data.root={root}", "data.workers=0", "run.device=cpu", *overrides]))


def fit_and_predict(recipe, root, out, *overrides, inputs="rgb/val*"):
    """Trains without a warning, and has rank 0 predict the validation images. Gives the scores."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafedistWarning)
        trainer = build(recipe, root, f"run.output_dir={out / 'run'}", *overrides)
        scores = trainer.fit()
    if trainer.rank == 0:
        trainer.model.eval()
        with torch.no_grad():
            trainer.predict(sorted(root.glob(inputs)), out)
    return scores


def beside_plain_loop(trainer_class, model, samples, batch_size, plain_loss, out, **options):
    """One epoch in float64 by the trainer and by a plain loop: the largest difference, and the trainer's warnings."""
    model = model.double()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    plain = copy.deepcopy(model)
    loader = DataLoader(samples, batch_size)

    def sgd(network):
        return torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9, weight_decay=0.01)

    with collected_warnings() as heard:
        config = TrainerConfig(max_epochs=1, device="cpu", output_dir=out)
        trainer_class(model, sgd(model), loader, config, **options).fit()

    optimizer = sgd(plain)
    for batch in loader:
        optimizer.zero_grad()
        plain_loss(plain, *batch).backward()
        optimizer.step()
    differences = [(value - plain.state_dict()[key]).abs().max() for key, value in model.state_dict().items()]
    return torch.stack(differences).max().item(), heard
