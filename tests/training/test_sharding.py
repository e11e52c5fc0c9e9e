"""`shard` changes what a rank holds, and never the result."""

import copy
from collections import Counter
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import timm.optim
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from safedist import Mean, TrainerConfig
from safedist._parallel.blocks import repeated_blocks
from safedist._runtime import world
from tests.ranks import own_rank
from tests.training.blocks import SHARDS, Block, Stacked
from tests.training.cases import Case, CaseTrainer, assert_close, assert_same, error_of, fit, layers, rows

FEATURES = {
    "clipping and accumulation": {"max_grad_norm": 0.1, "accumulation": 2},
    "batch norm, recomputed": {"norm": True, "samples": 23, "recompute": "Block", "gathers": True},
    "gathering in pieces": {"gathers": True, "micro_batch_size": 3},
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("shard", SHARDS)
def test_it_equals_the_plain_loop(ranks, shard, feature):
    assert assert_same(ranks, Stacked(shard=shard, split_check="error", **FEATURES[feature])) == []


class Large(Case):
    """Its blocks differ in size, and their rows do not divide evenly."""

    steps, samples = 3, 15

    def model(self):
        widths = [4, 1400, 1301, *[400] * 4, 1400, 1301, 4]
        return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.Tanh()) for pair in pairwise(widths)))


def test_large_blocks_equal_the_plain_loop(pools):
    assert assert_same(pools[3], Large(shard="model", accumulation=2)) == []


def holdings(case):
    trainer = case.trainer()
    trainer.fit()
    state = [own["exp_avg"] for own in trainer.optimizers["default"].state.values()]
    return [sum(getattr(t, "_local_tensor", t).numel() for t in own) for own in (trainer.model.parameters(), state)]


class Even(Stacked):
    steps = 1

    def model(self):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))

    loss = plain_loss = Case.loss


@pytest.mark.parametrize(("shard", "expected"), [("none", [80, 80]), ("optimizer", [80, 40]), ("model", [40, 40])])
def test_a_rank_holds_its_share(pools, shard, expected):
    assert pools[2].run(holdings, Even(shard=shard)) == [expected] * 2


# Blocks.


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = nn.Linear(4, 4), nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4)), ["0", "2"]),
        (layers(a=None, b=None, c=nn.Sequential(nn.Linear(4, 4))), []),
        (layers(first=Block(False), then=nn.Sequential(Block(False)), head=nn.Linear(4, 4)), ["first", "then.0"]),
        (layers(a=nn.Linear(256, 256), b=nn.Linear(256, 256), head=nn.Linear(256, 4)), ["a", "b"]),
        (nn.ModuleList([Stage(), Stage()]), ["0.attention", "0.mlp", "1.attention", "1.mlp"]),
        (
            layers(body=nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in "ab"])),
            ["body.0", "body.1"],
        ),
    ],
)
def test_repeated_blocks_are_found(model, expected):
    assert list(repeated_blocks(model)) == expected


def sharded_names(case):
    trainer = case.trainer()
    trainer.fit()
    return [name for name, weight in trainer.model.named_parameters() if hasattr(weight, "placements")]


def test_blocks_can_be_named(pools):
    assert pools[2].run(sharded_names, Even(shard="model", shard_blocks=["[13]"]))[0] == [
        "1.weight",
        "1.bias",
        "3.weight",
        "3.bias",
    ]
    message = error_of(pools[2], Even(shard="model", shard_blocks=["layer*"]))
    assert "shard_blocks: no module matches 'layer*'" in message


class Routed(Case):
    """Each sample takes one of three experts of one shape, and a rank calls only those that its samples need."""

    def model(self):
        return nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def loss(self, model, batch, step):
        x, y, index = batch
        output = torch.zeros_like(y)
        for number, expert in enumerate(model):
            if (chosen := index // 3 % 3 == number).any():
                output = torch.where(chosen[:, None], expert(x), output)
        return F.mse_loss(output, y)


def test_ranks_that_call_different_blocks_are_refused(ranks):
    message = error_of(ranks, Routed(shard="model"))
    assert "the ranks call different sharded blocks" in message
    assert "rank 0: is about to gather 0 " in message and ": is about to gather 1 " in message
    assert "Give shard_blocks only blocks that every rank calls" in message
    assert_same(ranks, Routed(shard="optimizer", steps=3))


class Dropping(Case):
    """All ranks leave out the same blocks, and other ones in each step."""

    def model(self):
        return nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def loss(self, model, batch, step):
        hidden = batch[0]
        for number, block in enumerate(model):
            hidden = block(hidden).tanh() if (step % 7 + 1) >> number & 1 else hidden
        return F.mse_loss(hidden, batch[1])


def test_all_ranks_may_change_the_blocks_that_they_call(pools):
    assert_same(pools[2], Dropping(shard="model", unused_parameters="ignore"))


class PartlyReached(Case):
    """Every rank calls the last block, but only the losses of some use its result."""

    def model(self):
        return nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def loss(self, model, batch, step):
        hidden = model[1](model[0](batch[0]))
        errors = (model[2](hidden) - batch[1]).square().sum(1)[batch[2] % 7 == 5]
        return {"all": F.mse_loss(hidden, batch[1])} | ({"rare": Mean(errors.sum(), 1)} if len(errors) else {})

    def plain_loss(self, model, batch, step):
        terms = self.loss(model, batch, step)
        return terms["all"] + (terms["rare"].total if "rare" in terms else 0)


def test_a_block_may_get_a_gradient_on_some_ranks_only(ranks):
    assert_same(ranks, PartlyReached(shard="model", steps=5))


class Keeping(nn.Linear):
    def forward(self, x):
        output = super().forward(x.tanh()[:, None])
        self.kept = (x @ self.weight).square().mean()
        return output


class Written(Case):
    """Ways of using blocks that FSDP2 by itself gets wrong, or refuses."""

    steps, way = 3, None

    def model(self):
        return nn.Sequential(*(Keeping(4, 4) for _ in range(3)))

    def loss(self, model, batch, step):
        x = batch[0].clone().requires_grad_()
        hidden = model[0](x).relu_()[:, 0]
        if self.way == "a loss that a block keeps":
            model[2](model[1](hidden)[:, 0])
            return model[1].kept + model[2].kept
        if self.way == "a weight outside its block":
            return F.mse_loss(F.linear(hidden, model[1].weight) @ model[2].weight.detach().T + model[2].bias, batch[1])
        if self.way == "a checkpoint around several blocks":
            output = checkpoint(lambda own: model[2](model[1](own)[:, 0])[:, 0].sin(), hidden, use_reentrant=False)
            return F.mse_loss(output, batch[1])
        twice = partial(checkpoint, model[1], use_reentrant=self.way == "a reentrant checkpoint")
        hidden = twice(twice(hidden)[:, 0]) if "checkpoint" in self.way else model[1](hidden)
        output = model[2](hidden[:, 0])[:, 0]
        loss = F.mse_loss(output, batch[1])
        if self.way == "a weight's own gradient":
            mean = output.mean()
            return loss + 0 * torch.autograd.grad(mean, model[2].weight, retain_graph=True)[0].sum()
        if self.way == "a gradient penalty":
            return loss + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()
        if self.way == "a weight penalty":
            return loss + 0.1 * sum(weight.square().sum() for weight in model.parameters())
        return loss


WAYS = ["a loss that a block keeps", "a gradient penalty", "a checkpoint around several blocks"]


@pytest.mark.parametrize("way", [*WAYS, "a checkpoint", "a reentrant checkpoint"])
def test_blocks_work_as_people_use_them(pools, way):
    assert assert_same(pools[2], Written(way=way, shard="model", unused_parameters="ignore", samples=15)) == []


@pytest.mark.parametrize(
    ("way", "name"),
    [
        ("a weight outside its block", "1.weight"),
        ("a weight penalty", "0.weight"),
        ("a weight's own gradient", "2.weight"),
    ],
)
def test_a_loss_that_uses_a_sharded_weight_as_if_whole_is_refused(pools, way, name):
    message = error_of(pools[2], Written(way=way, shard="model", unused_parameters="ignore"))
    assert message.startswith(f"{name} is sharded")
    assert "Leave the block out of shard_blocks, or set shard='optimizer'" in message


class Preactivated(Case):
    """Each block writes to its input, which the skip connection then reads."""

    steps = 3

    def model(self):
        return nn.Sequential(*(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)) for _ in range(3)))

    def loss(self, model, batch, step):
        hidden = batch[0].clone()
        for block in model:
            hidden = block(hidden) + hidden
        return F.mse_loss(hidden, batch[1])


def test_a_block_may_write_to_its_input(pools):
    assert assert_same(pools[2], Preactivated(shard="model")) == []


# The weights, outside the loss.


class Touched(Case):
    """Between steps it reads and writes weights, some through references from before the trainer."""

    steps = 4

    def optimizer(self, model):
        self.kept = list(model.parameters())
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        model[0].weight.register_hook(lambda gradient: gradient / gradient.norm())
        optimizer = super().optimizer(model)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(self.kept, 0.5) and None)
        optimizer.register_step_post_hook(lambda *_: self.kept[2].data.renorm_(2, 1, 0.7))
        return optimizer

    def before_step(self, model, step):
        for ours, theirs in zip(self.teacher.parameters(), self.kept, strict=True):
            ours.data = 0.5 * ours.data + 0.5 * theirs.data
        self.kept[1].requires_grad_(step != 1)
        model[0].weight.data = model[0].weight.data / model[0].weight.norm().item()
        with torch.no_grad():
            model[2].weight[3] = self.teacher[2].weight[0]
            model[2].weight.data[1:, 2].mul_(0.9)
            model[0].bias[step] += 0.1
            model[2].bias.clamp_(-0.2, 0.2).add_(self.teacher[2].bias)


def test_the_program_sees_whole_weights_and_gradients(pools):
    assert_same(pools[3], Touched(shard="optimizer"))
    assert error_of(pools[3], Touched(shard="model")).startswith("0.weight is sharded")


class Copied(Case):
    """Between steps it changes a weight as the refusal says to, through a reference from before the trainer."""

    steps = 4

    def optimizer(self, model):
        self.kept = model[2].weight
        return super().optimizer(model)

    def before_step(self, model, step):
        weight = self.kept.detach()
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        weight.copy_(whole / weight.norm())


def saved_with_safetensors(case):
    trainer = case.trainer()
    trainer.fit()
    save_file(trainer.model.state_dict(), f"{own_rank()}.safetensors")


def test_a_sharded_weight_can_be_copied_and_overwritten_but_not_saved_as_it_is(pools):
    assert_same(pools[3], Copied(shard="model"))
    assert "weight is sharded" in error_of(pools[2], Even(shard="model"), saved_with_safetensors).replace(
        "bias", "weight"
    )


def generated(case):
    """Rank 0 alone uses the model in a hook, and each sample is put through it as often as its number says."""
    trainer, seen = case.trainer(), []
    x = rows(5).tensors[0]
    trainer.after_step(lambda: trainer.rank or seen.append(trainer.model(x).detach()))
    trainer.fit()
    return seen[-1:], trainer.collect(partial(repeated, trainer.model), DataLoader(rows(7), 5))


def repeated(model, batch):
    results = []
    for x, _, count in zip(*batch, strict=True):
        for _ in range(count):
            x = model(x)
        results.append(x)
    return torch.stack(results)


def test_ranks_may_call_the_model_different_numbers_of_times(pools):
    case = Case(shard="model", steps=2)
    (model := case.build_model()).load_state_dict(case.expected())
    (output,), collected = pools[3].run(generated, case, time_limit=30)[0]
    torch.testing.assert_close(output, model(rows(5).tensors[0]), rtol=0, atol=1e-9)
    torch.testing.assert_close(collected, repeated(model, rows(7).tensors), rtol=0, atol=1e-9)


class Meddling(Case):
    steps, way = 4, None

    def before_step(self, model, step):
        if step != 2:
            return
        if self.way == "on one rank" and own_rank() == 1:
            model[2].weight.data.mul_(2)
        elif self.way == "a copy on one rank" and own_rank() == 1:
            model[2].weight.data = torch.ones(4, 6)
        elif self.way == "a cast":
            model.float()
        elif self.way == "a new weight":
            model[2].weight = nn.Parameter(torch.zeros(4, 6))


@pytest.mark.parametrize(
    ("shard", "way", "words"),
    [
        ("optimizer", "on one rank", "drifted apart.\n  2.weight"),
        ("model", "a copy on one rank", "drifted apart.\n  2.weight"),
        ("model", "a cast", "0 is sharded, so it cannot be cast or moved"),
        ("model", "a new weight", "No optimizer holds 2.weight"),
    ],
)
def test_a_change_that_sharding_would_lose_is_named(pools, shard, way, words):
    assert words in error_of(pools[2], Meddling(shard=shard, way=way))


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Clamped(Case):
    def model(self):
        return nn.Sequential(Clamping(4, 4), Clamping(4, 4))


def test_a_forward_that_writes_to_its_weights_is_refused(pools):
    assert "forward writes to 0.weight and 1.weight" in error_of(pools[2], Clamped(shard="model"))
    assert_same(pools[2], Clamped(shard="optimizer", steps=3))


class Poisoned(Stacked):
    """In one step, only the last row of one weight gets a gradient that is not finite."""

    def loss(self, model, batch, step):
        loss = super().plain_loss(model, batch, step)
        return loss + self.poison if step == 1 else loss

    def model(self):
        model = super().model()
        model.blocks[2].up.register_forward_hook(lambda up, *_: setattr(self, "poison", (up.weight[-1, 0] * 0).sqrt()))
        return model

    def plain_loss(self, model, batch, step):
        return None if step == 1 else super().plain_loss(model, batch, step)

    def terms(self, model, batch, gather):
        return {"all": F.mse_loss(model(batch[0], batch[2]), batch[1])}, batch[0][:0, 0]


@pytest.mark.parametrize("shard", SHARDS)
def test_every_rank_skips_a_step_whose_fault_lies_in_one_ranks_rows(pools, shard):
    assert_same(pools[2], Poisoned(shard=shard))


# Mixed precision.


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.router = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            gate = self.router(x.float()).sigmoid()
        return gate * self.inner(x)


def gathered_dtypes():
    """Those that the layers see in the last step, and the model's answer afterwards, without autocast."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), Routing())
    seen, case = {}, Case(steps=2, shard="model", shard_blocks=["0", "1"], precision="bf16", split_check="error")
    for name in ("0.0", "0.1", "1.router"):
        model.get_submodule(name).register_forward_hook(
            lambda own, *_, name=name: seen.update({name: own.weight.dtype})
        )
    case.build_model, case.loss = lambda: model, lambda _, batch, step: model(batch[0].float()).square().mean()
    plain = copy.deepcopy(model)
    case.trainer().fit()
    in_training = dict(seen)
    plain.load_state_dict(model.state_dict())
    return in_training, [own(torch.ones(1, 4).cumsum(1)).detach() for own in (model, plain)]


def test_only_weights_that_autocast_would_round_are_gathered_in_16_bits(pools):
    dtypes, (output, expected) = pools[2].run(gathered_dtypes)[0]
    assert dtypes == {"0.0": torch.float32, "0.1": torch.bfloat16, "1.router": torch.float32}
    assert torch.equal(output, expected)


def collectives_of_a_step(case):
    """By the group that carries them."""
    trainer, counts = case.trainer(), []
    trainer.train_step = partial(counted_step, trainer.train_step, counts)
    trainer.fit()
    return counts[-1]


def counted_step(train_step, counts, batches):
    with mock.patch.object(world, "own_group", wraps=world.own_group) as own_group:
        train_step(batches)
    counts.append(Counter(call.args[0] for call in own_group.call_args_list))


def test_no_message_between_the_hosts_comes_before_a_collective(pools):
    counts = pools[2].run(collectives_of_a_step, Even(shard="model", steps=3))[0]
    # Each of the four blocks is gathered twice and summed once. Then come the small sums and the gradient's norm.
    assert counts == {"gradients": 4 * 3 + 1, "hosts": 1}


# Optimizers.


class Rebinding(torch.optim.Optimizer):
    """It assigns to `.data`, and keeps a table by parameter."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {"lr": 0.05})
        self.gains = {parameter: 1 + parameter.ndim for parameter in parameters}

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - self.param_groups[0]["lr"] * self.gains[parameter] * parameter.grad


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


def matrices(parameters):
    return [parameter for parameter in parameters if parameter.ndim == 2]


# Each with the most that it allows.
OPTIMIZERS = {
    "Adam, fused": ("model", partial(torch.optim.Adam, fused=True)),
    "Adagrad": ("model", partial(torch.optim.Adagrad, initial_accumulator_value=0.1)),
    "Rebinding": ("model", Rebinding),
    "Lookahead": ("model", lambda parameters: timm.optim.Lookahead(torch.optim.SGD(parameters, 0.05, 0.9), k=2)),
    "Adafactor": ("optimizer", torch.optim.Adafactor),
    "Muon": ("optimizer", lambda parameters: torch.optim.Muon(matrices(parameters))),
    "Lars": ("optimizer", partial(timm.optim.Lars, weight_decay=0.1)),
    "Lamb": ("none", timm.optim.Lamb),
    "LBFGS": ("none", torch.optim.LBFGS),
    "Noisy": ("none", Noisy),
}


class Optimized(Case):
    steps, kind = 4, None

    def optimizer(self, model):
        return OPTIMIZERS[self.kind][1](model.parameters())

    def scheduler(self, optimizer):
        # It starts at zero, where every optimizer would seem sound.
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("shard", SHARDS)
def test_an_optimizer_works_or_is_refused_with_the_setting_that_would(pools, shard, kind):
    most, case = OPTIMIZERS[kind][0], Optimized(kind=kind, shard=shard, unused_parameters="ignore")
    if most in (shard, "model"):
        assert_same(pools[2], case)
    else:
        message = error_of(pools[2], case, Case.trainer)
        assert f"shard='{shard}' cannot work with {kind}" in message
        assert message.endswith(f"Set shard='{most}'.")


class Combining(CaseTrainer):
    def train_step(self, batches):
        self.optimize(self.compute_loss, batches, combine=lambda matrix: matrix.sum(0))


def fit_combining(case):
    trainer = case.trainer(Combining)
    trainer.fit()
    return trainer.model.state_dict()


def test_combine_needs_whole_gradients(pools):
    assert "Set shard='optimizer'" in error_of(pools[2], Stacked(shard="model"), fit_combining)
    assert_close(pools[2].run(fit_combining, Stacked(shard="optimizer"))[1], Stacked().expected())


class Adversarial(CaseTrainer):
    def train_step(self, batches):
        for name, loss in adversarial_losses(self.model).items():
            self.optimize(loss, batches, optimizer=name)


def adversarial_losses(model):
    return {
        "critic": lambda batch: (model.critic(model.maker(batch[0]).detach()) - model.critic(batch[1])).mean(),
        "maker": lambda batch: -model.critic(model.maker(batch[0])).mean(),
    }


def adversarial_parts():
    torch.manual_seed(0)
    model = layers(maker=Case().model(), critic=Case().model()).double()
    return model, {name: torch.optim.RMSprop(part.parameters(), eps=0.1) for name, part in model.items()}


def fit_adversarial(shard):
    config = TrainerConfig(max_steps=3, device="cpu", shard=shard, unused_parameters="ignore")
    trainer = Adversarial(*adversarial_parts(), DataLoader(rows(21), 7), config)
    trainer.fit()
    return trainer.model.state_dict()


@pytest.mark.parametrize("shard", SHARDS)
def test_several_optimizers(pools, shard):
    model, optimizers = adversarial_parts()
    for batch in DataLoader(rows(21), 7):
        for name, loss in adversarial_losses(model).items():
            model.zero_grad()
            loss(batch).backward()
            optimizers[name].step()
    assert_close(pools[3].run(fit_adversarial, shard)[2], model.state_dict())


# The checks.


class Summed(Stacked):
    def loss(self, model, batch, step):
        output = model(batch[0], batch[2])
        return {
            "spread": output.std(0).mean(),
            "slope": (output * (output - output.detach()).mean(0)).mean() + output.mean(),
        }


def test_the_split_check_sees_values_and_gradients(pools):
    message = error_of(pools[2], Summed(shard="model", split_check="error"))
    assert "the term spread is" in message
    assert "the term slope has another gradient" in message


class Single(Case):
    """In float32, where a tiny dependence on the split looks like rounding, and much rounding like a dependence."""

    steps, is_sound = 1, False

    def build_model(self):
        return super().build_model().float()

    def loss(self, model, batch, step):
        output = model(batch[0].to(torch.get_default_dtype()))
        if self.is_sound:
            return (output + 1e4).mean() - 1e4
        return output.square().mean() + 1 + 2e-3 * output.std(0).mean()


def test_the_split_check_tells_rounding_from_a_dependence(pools):
    assert pools[2].run(fit, Single(shard="model", is_sound=True))[0][1] == []
    assert "the term loss is" in error_of(pools[2], Single(shard="model", split_check="error"))


def test_the_dry_run_names_the_same_idle_modules(pools):
    warnings = [
        pools[2].run(fit, Stacked(shard=shard, steps=1, unused_parameters="warn"))[0][1] for shard in ("none", "model")
    ]
    assert warnings[0] == warnings[1]
    assert "blocks.0.idle" in warnings[0][0]
