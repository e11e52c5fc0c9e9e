"""The order of collectives that features lead to in combination."""

import json

import pytest
import torch
from torch import nn

from safedist import Mean, all_gather
from tests.training.cases import Case, fit, layers


class Drawn(Case):
    threshold, routed, idle_steps, scalar, meeting, norm = 0.0, (), (), True, False, False

    def model(self):
        norm = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten()) if self.norm else nn.Identity()
        return layers(body=None, norm=norm, expert=None, head=None, auxiliary=None)

    def terms(self, model, batch, step, gather):
        x, y, index = batch
        hidden = model.norm(model.body(x)).tanh()
        routed = torch.isin(index, torch.tensor(self.routed, dtype=torch.long))
        if routed.any():
            hidden = torch.where(routed[:, None], model.expert(hidden), hidden)
        scalars = {"all": (model.head(hidden) - y).square().mean()} if self.scalar else {}
        if self.meeting:
            scalars["meeting"] = gather(hidden).logsumexp(0).mean()
        errors = None if step in self.idle_steps else (model.auxiliary(hidden) - y).abs()[y > self.threshold]
        return scalars, errors

    def loss(self, model, batch, step):
        scalars, errors = self.terms(model, batch, step, all_gather)
        return scalars | ({} if errors is None else {"masked": Mean(errors.sum(), len(errors))})

    def plain_loss(self, model, batch, step):
        scalars, errors = self.terms(model, batch, step, lambda value: value)
        values = [*scalars.values(), *([] if errors is None else [errors.sum() / max(len(errors), 1)])]
        return sum(values) if values else None


class Wide(Drawn):
    """Large enough for several buckets, with the branch in a bucket of its own."""

    def model(self):
        model = super().model()
        for name in ("expert", "head"):
            model[name] = nn.Sequential(nn.Linear(4, 2**15), nn.Linear(2**15, 4))
        return model


def flight_record():
    return json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])


def issued_collectives(case):
    """As the back end recorded them, so those from inside DDP are there too."""
    last = max((entry["record_id"] for entry in flight_record()), default=-1)
    fit(case)
    entries = [entry for entry in flight_record() if entry["record_id"] > last]
    return [(entry["profiling_name"], entry["process_group"][0], entry["input_sizes"]) for entry in entries]


@pytest.mark.parametrize(
    "features", [{}, {"norm": True}, {"meeting": True, "norm": True}, {"accumulation": 2}], ids=str
)
@pytest.mark.parametrize("routed", [(0,), (13, 21)], ids=["in-the-dry-run", "later"])
def test_every_rank_issues_the_same_collectives_in_the_same_order(ranks, routed, features):
    first, *others = ranks.run(issued_collectives, Wide(routed=routed, idle_steps=(2,), steps=5, **features))
    assert len({group for _, group, _ in first}) >= 2
    assert all(other == first for other in others)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_an_update_is_one_reduction_and_one_small_message(pools, accumulation):
    short, long = (
        pools[2].run(issued_collectives, Case(steps=steps, accumulation=accumulation, samples=99))[0]
        for steps in (2, 3)
    )
    assert len(long) - len(short) == 2
    assert [size for name, _, size in long if name == "gloo:all_reduce"].count([[58]]) == 3
