"""`compile=True` on a GPU, where it replays CUDA graphs."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from safedist import all_gather
from tests.training.cases import Case, assert_close, collected_warnings, fit
from tests.training.compiling import counting_graphs
from tests.training.losses import same

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.timeout(600),
    pytest.mark.parametrize("accelerator", ["cuda"], indirect=True),
]


class Everything(Case):
    """Batch norm, an idle layer, ignored labels, a short last batch and clipping. One sample may be NaN."""

    gathers, dropout, norm = False, 0.0, True

    def model(self):
        norm = nn.BatchNorm1d(8) if self.norm else nn.Identity()
        body = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(8, 4))
        return nn.ModuleDict({"body": body, "idle": nn.Linear(4, 4)})

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, weight_decay=0.1, fused=True)

    def formula(self, model, batch, gather):
        logits = model.body(batch[0])
        if self.gathers:
            return (gather(logits) * gather(batch[1])).logsumexp(0).mean()
        return F.cross_entropy(logits, batch[1].argmax(1).masked_fill(batch[2] % 5 == 3, -100))

    def loss(self, model, batch, step):
        return self.formula(model, batch, all_gather)

    def plain_loss(self, model, batch, step):
        return self.formula(model, batch, same)


everything = partial(Everything, device="cuda", samples=38, steps=12, max_grad_norm=0.5, unused_parameters="ignore")


def fit_and_count_replays(case):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    try:
        with collected_warnings() as messages, counting_graphs() as runs:
            state, heard = fit(case)
    finally:
        torch.cuda.CUDAGraph.replay = replay
    return state, heard + messages, len(runs), len(replays)


@pytest.mark.parametrize(
    "ranks, settings",
    [(1, {}), (2, {}), (2, {"gathers": True}), (2, {"accumulation": 2, "norm": False, "samples": 42})],
)
def test_one_graph_is_replayed_and_equals_the_plain_loop(accelerator, ranks, settings):
    case = everything(compile=True, **settings)
    for state, warnings, graphs, replays in accelerator.run(fit_and_count_replays, case, ranks=ranks):
        assert_close(state, case.expected())
        assert (warnings, graphs) == ([], 1)
        assert replays >= 16


def test_dropout_draws_what_it_draws_eagerly(accelerator):
    [(eager, _)] = accelerator.run(fit, everything(dropout=0.3), ranks=1)
    [(state, warnings, _, replays)] = accelerator.run(
        fit_and_count_replays, everything(dropout=0.3, compile=True), ranks=1
    )
    assert (warnings, replays >= 16) == ([], True)
    assert_close(state, eager)
