"""A model may install hooks on its first call, and note that anywhere: they end up installed once."""

import builtins
import weakref

import pytest
import torch
from torch import nn

from safedist import all_gather
from tests.training.cases import Case, assert_same, error_of

IS_INSTALLED = False
HOOKED = weakref.WeakSet()
INSTALLERS = {
    "forward": lambda layer: layer.register_forward_hook(lambda _, args, output: 2 * output),
    "prepended": lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0] + 1, prepend=True),
    "backward": lambda layer: layer.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],)),
    "parameter": lambda layer: layer.weight.register_hook(lambda gradient: 2 * gradient),
}


class Hooking(nn.Sequential):
    def __init__(self, hook, flag):
        super().__init__(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        global IS_INSTALLED
        IS_INSTALLED = Hooking.in_class = False
        self.hook, self.flag, self.calls = hook, flag, 0
        self[2].register_forward_pre_hook(lambda _, args: 3 * args[0])

    def forward(self, x):
        global IS_INSTALLED
        flags = {"attribute": self.calls, "global": IS_INSTALLED, "class": Hooking.in_class, "set": self in HOOKED}
        if not flags[self.flag]:
            INSTALLERS[self.hook](self[2])
        self.calls += 1
        IS_INSTALLED = Hooking.in_class = True
        HOOKED.add(self)
        return super().forward(x)


class FirstUse(Case):
    steps, hook, flag = 3, "forward", "attribute"

    def model(self):
        return Hooking(self.hook, self.flag)


@pytest.mark.parametrize("hook", INSTALLERS)
def test_a_hook_of_any_kind_is_installed_once(pools, hook):
    assert_same(pools[2], FirstUse(hook=hook))


@pytest.mark.parametrize("flag", ["global", "class", "set"])
def test_the_flag_may_lie_outside_the_model(pools, flag):
    assert_same(pools[2], FirstUse(flag=flag))


class OutOfReach(nn.Sequential):
    """Its flag lies in another module, as a library's would."""

    def __init__(self, hook):
        super().__init__(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        builtins.is_hooked, self.hook, self.seen = False, hook, []

    def forward(self, x):
        if not builtins.is_hooked:
            builtins.is_hooked = True
            if self.hook == "needed":
                self[2].register_forward_hook(lambda _, args, output: self.seen.append(output))
            else:
                INSTALLERS[self.hook](self[2])
        output = super().forward(x)
        return self.seen.pop() if self.hook == "needed" else output


class OncePerProcess(FirstUse):
    is_warm = False

    def model(self):
        model = OutOfReach(self.hook)
        if self.is_warm:
            model(torch.zeros(1, 4))
        return model


@pytest.mark.parametrize("settings", [{"hook": hook} for hook in (*INSTALLERS, "needed")] + [{"micro_batch_size": 2}])
def test_a_hook_that_would_not_come_back_is_refused_and_the_cure_works(pools, settings):
    message = error_of(pools[2], OncePerProcess(**settings))
    assert "installs hooks on 2," in message and "Run one batch through the model" in message
    assert_same(pools[2], OncePerProcess(is_warm=True, **settings))


class Gathering(FirstUse):
    def loss(self, model, batch, step):
        return all_gather(model(batch[0])).logsumexp(0).mean()


@pytest.mark.parametrize("hook, flag", [("forward", "attribute"), ("forward", "global")])
def test_the_passes_of_the_gradient_cache_install_it_once(pools, hook, flag):
    assert_same(pools[1], Gathering(hook=hook, flag=flag, micro_batch_size=4))


class Bert(Case):
    steps = 2

    def model(self):
        from transformers import BertConfig, BertModel

        sizes = {"vocab_size": 4, "hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
        return BertModel(
            BertConfig(num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        )

    def loss(self, model, batch, step):
        output = model(inputs_embeds=batch[0][:, None], output_hidden_states=True)
        assert len(output.hidden_states) == 3
        return (torch.stack(output.hidden_states).sum(0)[:, 0] + output.pooler_output - batch[1]).square().mean()


@pytest.mark.long
def test_bert_gives_a_hidden_state_for_each_layer(pools):
    pytest.importorskip("transformers")
    assert_same(pools[1], Bert())
